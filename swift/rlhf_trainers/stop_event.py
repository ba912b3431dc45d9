"""A student and a teacher may end a reply with different tokens. Each side's stop tokens then count as one event."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from swift.model.loading import ModelSource, end_of_sequence_ids
from swift.model.probe import usable_vocab_size
from swift.rl_core.data import IGNORED, OnPolicySample
from swift.template import Template


def select_merged_stop_ids(student: ModelSource, teacher_eos_ids: set[int] | None, template: Template) -> list[int]:
    """Return the ids to merge, or none if both sides stop alike. `teacher_eos_ids` is None if they are not known."""
    student_eos_ids = end_of_sequence_ids(student) | {template.tokenizer.eos_token_id} - {None}
    if teacher_eos_ids is not None:
        # A teacher has no other way to write a text token at which only the student stops.
        special_ids = student_eos_ids.intersection(template.tokenizer.added_tokens_decoder)
        if special_ids <= teacher_eos_ids <= student_eos_ids:
            return []
    vocab_size = usable_vocab_size(template.tokenizer, student.config)
    stop_ids = [
        index for index in template.stop_ids.union(student_eos_ids, teacher_eos_ids or ()) if index < vocab_size
    ]
    return sorted(stop_ids) if len(stop_ids) > 1 else []


def score_stop_events(
    samples: Sequence[OnPolicySample], stop_ids: Collection[int], score: Callable[[list[OnPolicySample]], list[Tensor]]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return each sample's log-probs, and a copy in which a stop token has the log-prob of any of `stop_ids`."""
    stops, alternatives = [], []
    for sample_index, sample in enumerate(samples if stop_ids else ()):
        trained = [(sequence, position) for sequence in sample.sequences for position in sequence.trained_positions]
        for token_index, (sequence, position) in enumerate(trained):
            if sequence.input_ids[position] in stop_ids:
                stops.append((sample_index, token_index))
                context = sequence.input_ids[:position].tolist()
                alternatives += [_build_alternative(sample, sequence, context, stop_id) for stop_id in stop_ids]
    logprobs = score([*samples, *alternatives])  # together, so that the prefix tree shares their contexts
    token_logprobs, alternative_logprobs = logprobs[: len(samples)], logprobs[len(samples) :]
    event_logprobs = [values.clone() for values in token_logprobs]
    totals = torch.cat(alternative_logprobs).view(len(stops), -1).logsumexp(-1) if stops else ()
    for (sample_index, token_index), total in zip(stops, totals, strict=True):
        event_logprobs[sample_index][token_index] = total
    return token_logprobs, event_logprobs


def _build_alternative(
    sample: OnPolicySample, sequence: OnPolicySample, context: list[int], stop_id: int
) -> OnPolicySample:
    encoded = {"input_ids": [*context, stop_id], "labels": [*[IGNORED] * len(context), stop_id]}
    return OnPolicySample(
        [], prompt_id=sample.prompt_id, encoded=encoded, pictures=sequence.pictures, teacher_name=sample.teacher_name
    )
