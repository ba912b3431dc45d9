"""Collation: samples to the model's inputs (a prefix tree), and to a batch of everything else."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift.rl_core.data import IGNORED, DataSource, Encoded, GKDBatch, GRPOBatch, GRPOSample, Logprobs, OnPolicySample
from swift.rl_core.pictures import by_key, keyed
from swift.rl_core.tree import Indices, PrefixTree, common_prefix_length
from swift.rl_core.turns import adopt_turns, list_trained_replies
from swift.template import Template

ModelInputs = dict[str, Any]  # the arguments of Policy.forward, and nothing else


def identity_data_collator(features: list[Any]) -> list[Any]:
    """For a DataLoader that should yield raw rows."""
    return features


def encode_sample(sample: OnPolicySample, template: Template) -> dict[str, list[int]]:
    """`input_ids` and `labels`. Ids that were sampled are used as they are, never tokenised again from text."""
    if not (prompt := sample.prompt_token_ids):
        was_sampled = bool(sample.response_token_ids)
        prompt, sample.pictures = template.encode_with_images(sample.to_template_dict(), was_sampled)
    response: list[Any] = sample.response_token_ids or template.encode_reply(sample.to_template_dict())
    if isinstance(response[0], list):
        (response,) = response  # several turns would need the ids between them
    encoded = Encoded(input_ids=[*prompt, *response], labels=[IGNORED] * len(prompt))
    if sample.response_loss_mask:
        pairs = zip(response, sample.response_loss_mask[0], strict=True)
        encoded["labels"] += [token if is_trained else IGNORED for token, is_trained in pairs]
    else:
        encoded["labels"] += response
        encoded.trained_positions = np.arange(len(prompt), len(prompt) + len(response))
    return encoded


def encode_response(sample: OnPolicySample, template: Template, loss_scale: str, first_trained: int = 0) -> None:
    """A dataset's own. `default` trains the earlier assistant turns too."""
    row, last = sample.to_template_dict(), len(sample.messages)
    ends = list_trained_replies(sample.messages)
    if last not in ends:
        sample.response_loss_mask = [[0] * len(sample.response_token_ids)]
    sample.encoded = encode_sample(sample, template)
    if loss_scale == "default" and any(first_trained < end < last for end in ends):
        adopt_turns(sample, [template.encode_turn(row, end) for end in ends if end > first_trained])


def model_sequence(sample: OnPolicySample) -> Indices:
    """The tokens that the model reads. The last one is only ever predicted."""
    ids = sample.input_ids[:-1]
    return np.array(keyed(ids.tolist(), sample.pictures)) if sample.pictures else ids


def as_one_sequence(sample: OnPolicySample, shares_prefixes: bool) -> Indices:
    """For packing: as many tokens as all of the sample's branches take."""
    *earlier, last = map(model_sequence, sample.sequences)
    return np.concatenate([last, *(one[shares_prefixes * common_prefix_length(one, last) :] for one in earlier)])


def collate(samples: Sequence[OnPolicySample], template: Template, device: torch.device | str) -> ModelInputs:
    """The one collator. `read_at` and `targets` list the trained tokens, sample after sample."""
    for sample in samples:
        sample.encoded = sample.encoded or encode_sample(sample, template)
    sequences = [one for sample in samples for one in sample.sequences]
    targets = np.concatenate([one.input_ids[one.trained_positions] for one in sequences])
    tree = PrefixTree.build(list(map(model_sequence, sequences)))
    read_at = np.concatenate([path[one.trained_positions - 1] for path, one in zip(tree.paths, sequences, strict=True)])
    return {
        "tree": tree,
        "pictures": by_key([one.pictures for one in sequences]),
        "read_at": torch.as_tensor(read_at, device=device),
        "targets": torch.as_tensor(targets, device=device),
    }


def teacher_view(sample: OnPolicySample) -> OnPolicySample:
    """The very same response ids, after the teacher's own prompt if there is one."""
    view = replace(sample, branches=list(map(teacher_view, sample.branches))) if sample.branches else sample
    if not (prompt := sample.teacher_prompt_ids):
        return view
    assert sample.encoded
    start, (ids, labels) = sample.trained_positions[0], (sample.encoded[key] for key in ("input_ids", "labels"))
    return replace(
        view, encoded={"input_ids": prompt + ids[start:], "labels": [IGNORED] * len(prompt) + labels[start:]}
    )


def grpo_batch(samples: Sequence[GRPOSample], width: int = 0) -> GRPOBatch:
    """Of encoded samples. T is at least `width`."""
    counts = [sample.trained_count for sample in samples]
    mask = torch.arange(max(*counts, width)) < torch.tensor(counts)[:, None]

    def per_token(rows: Sequence[Logprobs | float | None]) -> Tensor | None:
        if all(row is None for row in rows):
            return None
        values_BT = np.zeros(mask.shape, dtype=np.float32)
        for values_T, row, count in zip(values_BT, rows, counts, strict=True):
            values_T[:count] = np.nan if row is None else row
        return torch.from_numpy(values_BT)

    groups = {name: index for index, name in enumerate(dict.fromkeys(sample.prompt_id for sample in samples))}
    return GRPOBatch(
        completion_mask=mask,
        truncated_mask=torch.tensor([sample.is_truncated for sample in samples]),
        seq_lengths=torch.tensor([len(sample.input_ids) for sample in samples]),
        old_per_token_logps=per_token([sample.old_logprobs for sample in samples]),
        ref_per_token_logps=per_token([sample.ref_logprobs for sample in samples]),
        rollout_per_token_logps=per_token([sample.sampler_logprobs for sample in samples]),
        teacher_per_token_logps=per_token([sample.teacher_logprobs for sample in samples]),
        advantages=per_token([sample.advantages for sample in samples]),
        num_items_in_batch=sum(counts),
        group_index=torch.tensor([groups[sample.prompt_id] for sample in samples]),
        scored_mask=torch.tensor([not s.rewards or any(r is not None for r in s.rewards) for s in samples]),
    )


def collate_to_grpo_micro_batch(
    samples: Sequence[GRPOSample],
    template: Template,
    *,
    device: torch.device | str,
    padding_to: int | None = None,
    use_logits_to_keep: bool = False,
) -> tuple[ModelInputs, GRPOBatch]:
    """T is at least `padding_to`. Only trained tokens ever get logits; `use_logits_to_keep` records T as that."""
    model_inputs, batch = collate(samples, template, device), grpo_batch(samples, padding_to or 0)
    batch.logits_to_keep = batch.completion_mask.shape[1] if use_logits_to_keep else None
    return model_inputs, batch.to_device(device)


def collate_to_gkd_micro_batch(
    samples: Sequence[OnPolicySample], template: Template, *, device: torch.device | str
) -> tuple[ModelInputs, GKDBatch]:
    """The samples are all the student's, or all the dataset's."""
    return collate(samples, template, device), gkd_batch(samples).to_device(device)


def gkd_batch(samples: Sequence[OnPolicySample]) -> GKDBatch:
    logprobs = [own for sample in samples if (own := sample.sampler_logprobs) is not None]
    flat = torch.from_numpy(np.concatenate(logprobs)) if len(logprobs) == len(samples) else None
    return GKDBatch(data_source(samples[0]), rollout_logprobs=flat)


def data_source(sample: OnPolicySample) -> DataSource:
    return DataSource.STUDENT if sample.finish_reason else DataSource.DATASET
