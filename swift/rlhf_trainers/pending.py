"""Samples that have been scored and not yet trained on, as a checkpoint holds them."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from swift.rl_core.data import OnPolicySample
from swift.template import Template

# What training still needs of them.
_ARRAY_FIELDS = ("old_logprobs", "ref_logprobs", "teacher_logprobs")
_FIELDS = (
    *("prompt_id", "encoded", "teacher_prompt_ids", "finish_reason", "rewards", "advantages", "has_gradient"),
    *("rollout_logprobs", *_ARRAY_FIELDS, "teacher_name", "sampled_at_step"),
)


def as_json(samples: Sequence[OnPolicySample]) -> dict[str, Any]:
    def record(sample: OnPolicySample) -> dict[str, Any]:
        fields = {name: getattr(sample, name) for name in _FIELDS if hasattr(sample, name)}
        fields |= {name: fields[name].tolist() for name in _ARRAY_FIELDS if fields.get(name) is not None}
        return fields | {
            "pictures": sample.pictures and str(sample.pictures.key),
            "branches": list(map(record, sample.branches)),
        }

    pictures = {one.pictures for sample in samples for one in sample.sequences if one.pictures}
    files = {str(own.key): [b64encode(file).decode() for file in own.files] for own in pictures}
    return {"pending": list(map(record, samples)), "images": files}


def from_json(saved: Mapping[str, Any], kind: type[OnPolicySample], template: Template) -> list[Any]:
    reader, files = template.picture_reader, saved.get("images", {})
    pictures = {key: reader.restore(list(map(b64decode, own))) for key, own in files.items()} if reader else {}

    def sample(record: Mapping[str, Any], kind: type[OnPolicySample]) -> OnPolicySample:
        branches = [sample(branch, OnPolicySample) for branch in record.get("branches", ())]
        arrays = {name: np.array(record[name], np.float32) for name in _ARRAY_FIELDS if record.get(name) is not None}
        return kind([], **{**record, **arrays, "pictures": pictures.get(record.get("pictures")), "branches": branches})

    return [sample(record, kind) for record in saved["pending"]]
