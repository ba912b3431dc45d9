"""completions.jsonl: a line of parallel lists for each log event."""

from collections.abc import Mapping, Sequence
from typing import Any

from swift.rl_core.data import OnPolicySample
from swift.template import Template


class CompletionLog:
    def __init__(self, template: Template, is_enabled: bool) -> None:
        self._template, self._is_enabled = template, is_enabled
        self._records: dict[str, dict[str, Any]] = {}

    def add(self, samples: Sequence[OnPolicySample], step: int) -> None:
        for sample in samples if self._is_enabled else ():
            self._records[sample.request_id] = {
                "step": str(step),
                "prompt": self._template.decode(sample.prompt_token_ids),
                "completion": sample.messages[-1]["content"],
                "prompt_id": sample.prompt_id,
                "num_tokens": sample.completion_length,
                "finish_reason": sample.finish_reason,
            } | {name: sample.extra[name] for name in ["solution"] if name in sample.extra}
            if turns := sample.rollout_infos.get("num_turns"):
                self._records[sample.request_id] |= {"num_turns": turns, "messages": sample.messages}

    def annotate(self, samples: Sequence[OnPolicySample], columns: Mapping[str, Sequence[Any]]) -> None:
        """Of those samples that have been added and not yet written."""
        for name, values in columns.items():
            for sample, value in zip(samples, values, strict=False):
                if record := self._records.get(sample.request_id):
                    record[name] = value

    def take_line(self) -> dict[str, list[Any]]:
        """Empty if nothing has been added since the last."""
        records, self._records = list(self._records.values()), {}
        names = dict.fromkeys(name for record in records for name in record)
        return {name: [record.get(name) for record in records] for name in names}
