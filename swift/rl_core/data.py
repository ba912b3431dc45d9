"""The samples and batches that flow through both trainers."""

from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swift.rl_core.packing import group_indices
from swift.rl_core.pictures import IMAGE_TAG, Pictures
from swift.rl_core.requests import Messages, RolloutInferRequest, RolloutOutput, without_reply
from swift.rl_core.tree import Indices

MEDIA = ("images", "videos", "audios")
ROLLOUT_FIELDS = ("prompt_id", "request_id", "finish_reason", "is_truncated", "rollout_infos", "response_token_ids")
IGNORED = -100  # the label of a token that carries no loss
Logprobs = NDArray[np.float32]


class DataSource(StrEnum):
    """Who wrote the responses of a GKD batch."""

    DATASET = "dataset"
    STUDENT = "student"
    TEACHER = "teacher"


class Encoded(dict[str, list[int]]):
    """ms-swift's `input_ids` and `labels`, which are converted to arrays once for all of a step's passes."""

    @cached_property
    def input_ids(self) -> Indices:
        return np.fromiter(self["input_ids"], np.int64, len(self["input_ids"]))

    @cached_property
    def trained_positions(self) -> Indices:
        return np.flatnonzero(np.fromiter(self["labels"], np.int64, len(self["labels"])) != IGNORED)


@dataclass
class OnPolicySample:
    """One completion of one prompt, from its dataset row to its tokens."""

    messages: Messages
    images: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    audios: list[Any] = field(default_factory=list)
    tools: list[Any] | None = None
    objects: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    prompt_id: str = ""  # equal within a group, and only there
    request_id: str = ""
    response_token_ids: list[Any] = field(default_factory=list)  # flat for a single turn, else a list per turn
    response_loss_mask: list[list[int]] = field(default_factory=list)
    rollout_logprobs: list[list[float]] = field(default_factory=list)
    finish_reason: str | None = None
    add_eos: bool = False
    rollout_infos: dict[str, Any] = field(default_factory=dict)
    routed_experts: Any = None
    encoded: dict[str, list[int]] | None = None  # input_ids and labels
    teacher_prompt: str | None = None
    teacher_messages: Messages | None = None
    # Kept from sampling, so that training sees the very ids that the sampler saw.
    prompt_token_ids: list[int] = field(default_factory=list, kw_only=True)
    pictures: Pictures | None = field(default=None, kw_only=True)  # `images`, as those ids need them
    teacher_prompt_ids: list[int] = field(default_factory=list, kw_only=True)  # empty if the teacher reads the same
    teacher_name: str = field(default="", kw_only=True)  # of a remote teacher
    sampled_at_step: int | None = field(default=None, kw_only=True)  # optimiser steps in the weights that wrote it
    # Where history was rewritten, the earlier turns as they were sampled. `encoded` is the last branch.
    branches: list["OnPolicySample"] = field(default_factory=list, kw_only=True)
    first_reply: int = field(default=-1, kw_only=True)  # its place in `messages`
    earlier_dialogues: list[Messages] = field(default_factory=list, kw_only=True)  # of a scheduler with several outputs
    row_origin: str = field(default="", kw_only=True)  # the file and line, for messages

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        """A sample that shares nothing with `row`. Columns that are not fields go to `extra`."""
        columns = deepcopy(dict(row))
        columns.pop("is_truncated", None)
        known = {item.name: value for item in fields(cls) if (value := columns.pop(item.name, None)) is not None}
        sample = cls(**known)
        sample.extra = sample.extra | columns
        return sample

    @classmethod
    def from_columns(cls, row: Mapping[str, Any]) -> Self:
        """`from_row` for a dataset's row, where a column called `rewards` or `prompt_id` is just another column."""
        extra = {name: value for name, value in row.items() if name != "is_truncated"}
        own = {name: extra.pop(name, None) for name in ("messages", "images", "tools", "objects")}
        return cls.from_row(own | {"extra": extra, "teacher_prompt": extra.get("teacher_prompt")})

    @property
    def is_truncated(self) -> bool:
        return self.finish_reason == "length"

    @property
    def completion_ids(self) -> list[int]:
        """Of all turns."""
        ids = self.response_token_ids
        return list(chain(*ids) if ids and isinstance(ids[0], list) else ids)

    @property
    def completion_length(self) -> int:
        ids = self.response_token_ids
        return sum(map(len, ids)) if ids and isinstance(ids[0], list) else len(ids)

    @property
    def sequences(self) -> list["OnPolicySample"]:
        return [*self.branches, self]

    @property
    def input_ids(self) -> Indices:
        return self._get_encoded().input_ids

    @property
    def trained_positions(self) -> Indices:
        """In `input_ids`."""
        return self._get_encoded().trained_positions

    @property
    def sampler_logprobs(self) -> Logprobs | None:
        """Of all turns. None if the sampler gave none."""
        count = sum(map(len, self.rollout_logprobs))
        return np.fromiter(chain(*self.rollout_logprobs), np.float32, count) if count else None

    @property
    def trained_count(self) -> int:
        """In all branches."""
        return sum(len(one.trained_positions) for one in self.sequences)

    def get_tag(self, tag_key: str = "dataset") -> str | None:
        tag = self.extra.get(tag_key)
        return None if tag is None else str(tag)

    def to_reward_row(self) -> dict[str, Any]:
        """A rollout field takes precedence over a dataset column of the same name."""
        return self.extra | self._standard_columns() | {name: getattr(self, name) for name in ROLLOUT_FIELDS}

    def to_template_dict(self) -> dict[str, Any]:
        return self._prompt_columns() | {"add_eos": self.add_eos}

    def to_infer_request(self, include_extra: bool = False) -> RolloutInferRequest:
        extra = {name: value for name, value in self.extra.items() if include_extra and value is not None}
        return RolloutInferRequest(**deepcopy(self._prompt_columns()), data_dict=deepcopy(extra), uuid=self.request_id)

    def apply_rollout_output(self, *, rollout_output: RolloutOutput) -> None:
        output, choice = rollout_output, rollout_output.response.choices[0]
        reply = {"role": "assistant", "content": choice.message.content}
        self.messages = deepcopy(output.messages) if output.messages else [*without_reply(self.messages), reply]
        self.response_token_ids = _copy_numbers(output.response_token_ids or choice.token_ids)
        self.response_loss_mask = _copy_numbers(output.response_loss_mask)
        self.rollout_logprobs = _copy_numbers(output.rollout_logprobs)
        self.finish_reason = choice.finish_reason
        self.rollout_infos = deepcopy(output.rollout_infos)
        for name in MEDIA:
            setattr(self, name, self.rollout_infos.get(name, getattr(self, name)))

    def build_teacher_view(self) -> bool:
        """Fills `teacher_messages`: the dialogue with `teacher_prompt` in place of the last user message."""
        if not self.teacher_prompt:
            return False
        self.teacher_messages = deepcopy(self.messages)
        last_user = next(message for message in reversed(self.teacher_messages) if message["role"] == "user")
        missing_tags = last_user["content"].count(IMAGE_TAG) - self.teacher_prompt.count(IMAGE_TAG)
        last_user["content"] = IMAGE_TAG * (missing_tags if self.images else 0) + self.teacher_prompt
        return True

    def to_teacher_template_dict(self) -> dict[str, Any]:
        view = {"messages": self.teacher_messages or self.messages, "response_token_ids": self.response_token_ids}
        return self.to_template_dict() | view

    def _get_encoded(self) -> Encoded:
        assert self.encoded
        if not isinstance(self.encoded, Encoded):
            self.encoded = Encoded(self.encoded)
        return self.encoded

    def _standard_columns(self) -> dict[str, Any]:
        return {name: value for name in ("messages", *MEDIA, "tools", "objects") if (value := getattr(self, name))}

    def _prompt_columns(self) -> dict[str, Any]:
        options = self.extra.get("chat_template_kwargs")
        return self._standard_columns() | ({"chat_template_kwargs": options} if options else {})


def _copy_numbers(values: list[Any] | None) -> list[Any]:
    """Copy a flat list of numbers, or one such list for each turn. `deepcopy` would visit every number."""
    return list(map(copy, values)) if values and isinstance(values[0], list) else list(values or ())


def by_group(samples: Sequence[OnPolicySample]) -> list[list[int]]:
    return group_indices([sample.prompt_id for sample in samples])


@dataclass
class GRPOSample(OnPolicySample):
    rewards: list[float | None] | None = None  # one for each reward function
    advantages: float | None = None
    # One for each trained token. old_logprobs is None when the policy cannot change before the sample is used.
    old_logprobs: Logprobs | None = field(default=None, kw_only=True)
    ref_logprobs: Logprobs | None = field(default=None, kw_only=True)
    teacher_logprobs: Logprobs | None = field(default=None, kw_only=True)
    has_gradient: bool = field(default=True, kw_only=True)  # if not, it is counted but never run


@dataclass
class GKDSample(OnPolicySample):
    pass


@dataclass
class _Batch:
    def to_device(self, device: torch.device | str) -> Self:
        tensors = {name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)


@dataclass
class GRPOBatch(_Batch):
    """B samples by T trained tokens, padded on the right. A sample's log-probs are NaN if only others have them."""

    completion_mask: Tensor  # [B, T]
    truncated_mask: Tensor  # [B]
    seq_lengths: Tensor  # [B], with the prompt
    old_per_token_logps: Tensor | None = None
    ref_per_token_logps: Tensor | None = None
    rollout_per_token_logps: Tensor | None = None
    teacher_per_token_logps: Tensor | None = None
    advantages: Tensor | None = None
    num_items_in_batch: float | None = None  # trained tokens, before filters
    logits_to_keep: int | None = None
    group_index: Tensor | None = None  # [B]
    scored_mask: Tensor | None = None  # [B]
    entropy_mask: Tensor | None = None
    step_slopes: Tensor | None = None  # the gradient, by log-prob, of a loss that needs the whole step

    def rows(self, indices: Sequence[int], width: int) -> Self:
        """These samples, of which none has more than `width` trained tokens."""
        index = torch.tensor(indices, device=self.completion_mask.device)
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        picked: dict[str, Any] = {name: v[index, :width] if v.ndim == 2 else v[index] for name, v in tensors.items()}
        return replace(self, **picked)


@dataclass
class GKDBatch(_Batch):
    data_source: DataSource
    teacher_topk_logprobs: Tensor | None = None
    teacher_topk_indices: Tensor | None = None
    rollout_logprobs: Tensor | None = None  # one for each trained token, sample after sample
