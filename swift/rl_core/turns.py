"""A trajectory's turns, each in the context in which it was sampled, joined into as few sequences as hold them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from swift.rl_core.data import IGNORED, OnPolicySample
from swift.rl_core.pictures import Pictures
from swift.rl_core.requests import Messages, RolloutOutput
from swift.rl_core.tree import common_prefix_length
from swift.utils.errors import UserError


class Turn(NamedTuple):
    prompt_ids: list[int]
    token_ids: list[int]
    mask: list[int]
    logprobs: list[float]  # the sampler's, for each token; none if it gave none
    pictures: Pictures | None = None
    text: str = ""
    has_own_mask: bool = False  # from a scheduler

    def amended(self, ids: list[int], mask: list[int] | None) -> "Turn":
        """With the ids that a scheduler puts in its place. Unless it gives a mask, only sampled ones are trained."""
        sampled = common_prefix_length(self.token_ids, ids)
        logprobs = self.logprobs and self.logprobs[:sampled] + [math.nan] * (len(ids) - sampled)
        own_mask = list(mask or [1] * sampled + [0] * (len(ids) - sampled))
        return self._replace(token_ids=list(ids), mask=own_mask, logprobs=logprobs, has_own_mask=bool(mask))


def list_trained_replies(messages: Messages) -> list[int]:
    """The number of messages through each reply that may carry a loss."""
    # Some templates refuse a dialogue with no user in it, so a greeting before the first question is only context.
    first_user = next((index for index, message in enumerate(messages) if message["role"] == "user"), len(messages))
    numbered = enumerate(messages[first_user:], first_user + 1)
    return [end for end, message in numbered if message["role"] == "assistant" and message.get("loss") is not False]


def as_branches(turns: Sequence[Turn]) -> list[OnPolicySample]:
    """A turn goes on from the one before it if its prompt does. Otherwise history was rewritten, and it branches."""
    branches: list[OnPolicySample] = []
    before: dict[str, list[int]] = {"input_ids": [], "labels": []}
    files: tuple[bytes, ...] = ()
    for turn in turns:
        own_files, known = turn.pictures.files if turn.pictures else (), len(before["input_ids"])
        goes_on = branches and turn.prompt_ids[:known] == before["input_ids"] and own_files[: len(files)] == files
        labels = before["labels"] if goes_on else []
        labels = labels + [IGNORED] * (len(turn.prompt_ids) - len(labels))
        labels += [
            token if is_trained else IGNORED for token, is_trained in zip(turn.token_ids, turn.mask, strict=True)
        ]
        before, files = {"input_ids": turn.prompt_ids + turn.token_ids, "labels": labels}, own_files
        branches[len(branches) - bool(goes_on) :] = [OnPolicySample([], encoded=before, pictures=turn.pictures)]
    return [branch for branch in branches if len(branch.trained_positions)] or branches[-1:]


def adopt_turns(sample: OnPolicySample, turns: Sequence[Turn]) -> None:
    *sample.branches, last = branches = as_branches(turns)
    sample.encoded, sample.pictures = last.encoded, last.pictures
    own, theirs = sample.prompt_token_ids, sample.teacher_prompt_ids
    ending = common_prefix_length(own[::-1], theirs[::-1])  # which a template may write otherwise in later turns
    own, theirs = own[: len(own) - ending], theirs[: len(theirs) - ending]
    for sequence, branch in zip(sample.sequences, branches, strict=True) if sample.teacher_prompt_ids else ():
        context = (branch.encoded or {})["input_ids"][: min(branch.trained_positions, default=0)]
        sequence.teacher_prompt_ids = theirs + context[len(own) :] if context and context[: len(own)] == own else []


def reported_turns(turns: Sequence[Turn], outputs: Sequence[RolloutOutput]) -> list[Turn]:
    """The sampled turns that a scheduler's outputs hold, as they hold them. It may have sampled others on the side."""
    given = [pair for output in outputs for pair in _ids_and_masks(output) if pair[0]]
    if len(given) == len(turns):
        left = list(turns)  # in the order in which they finished, which need not be the scheduler's
        return [left.pop(_nearest(left, ids)).amended(ids, mask) for ids, mask in given]
    if not given:
        replies = [m["content"] for one in outputs for m in one.messages or () if m["role"] == "assistant"]
        lasts = [output.response.choices[0].token_ids for output in outputs]
        return [t for t in turns if t.token_ids in lasts or (t.text and any(t.text in reply for reply in replies))]
    found = []
    for turn in turns:
        for ids, mask in given:
            if (start := _find(turn.token_ids[:-1] or turn.token_ids, ids)) is not None:
                stop = start + common_prefix_length(turn.token_ids, ids[start:])
                found.append(turn.amended(ids[start:stop], mask and mask[start:stop]))
                break
    return found


def _ids_and_masks(output: RolloutOutput) -> list[tuple[list[int], list[int] | None]]:
    def by_turn(values: Any) -> Any:
        return [values] if values and isinstance(values[0], int) else values or []

    ids, masks = by_turn(output.response_token_ids), by_turn(output.response_loss_mask)
    masks = masks or [None] * len(ids)
    if len(masks) != len(ids) or any(mask and len(mask) != len(own) for own, mask in zip(ids, masks, strict=True)):
        raise UserError("A scheduler's response_loss_mask must have one value for each of its response_token_ids.")
    return list(zip(ids, masks, strict=True))


def _nearest(turns: Sequence[Turn], ids: list[int]) -> int:
    likeness = [
        (turn.token_ids == ids[: len(turn.token_ids)], common_prefix_length(turn.token_ids, ids)) for turn in turns
    ]
    return likeness.index(max(likeness))


def _find(part: list[int], whole: list[int]) -> int | None:
    starts = (start for start, token in enumerate(whole) if token == part[0])
    return next((start for start in starts if whole[start : start + len(part)] == part), None)
