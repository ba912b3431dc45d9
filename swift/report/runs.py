"""Finding a run's folder, and reading its flags and metrics."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift.utils.errors import UserError, read_text
from swift.utils.run_versions import run_versions

Series = dict[int, float | None]  # by step, in order; None where the value was not finite


@dataclass(frozen=True)
class Run:
    flags: dict[str, Any]
    metrics: dict[str, Series]
    repeated_steps: set[int] = field(default_factory=set)  # logged, then abandoned by resuming an earlier checkpoint

    def values(self, name: str) -> list[float]:
        return [value for value in self.metrics.get(name, {}).values() if value is not None]

    @property
    def steps(self) -> list[int]:
        """Those that have a line of training metrics."""
        return sorted({step for name, own in self.metrics.items() if not name.startswith("eval_") for step in own})

    @property
    def is_grpo(self) -> bool:
        """A run started from Python has no rlhf_type flag, so the metrics that only GRPO logs count too."""
        return self.flags.get("rlhf_type") == "grpo" or bool({"reward", "reward_std", "teacher_kl"} & set(self.metrics))

    @property
    def is_sampling(self) -> bool:
        return self.is_grpo or "completions/clipped_ratio" in self.metrics

    @property
    def entropy_name(self) -> str:
        return "entropy/mean" if self.values("entropy/mean") else "entropy/sampled"


def find_run(path: Path) -> Path:
    """The run folder that `path` means: itself, a checkpoint's run, or an output folder's newest run."""
    folder = Path(path).resolve()
    advice = "Give a run's folder, one of its checkpoints, or the --output_dir that holds it."
    if not folder.is_dir():
        raise UserError(f"{path} {'is not a folder' if folder.exists() else 'does not exist'}. {advice}")
    itself = folder.parent if re.fullmatch(r"checkpoint-\d+", folder.name) else folder
    for candidate in [itself, *(own for _, own in run_versions(folder))]:
        # A run may be saved before its first log line.
        if (candidate / "logging.jsonl").is_file() or (candidate / "args.json").is_file():
            return candidate
    raise UserError(f"{path} holds no run: there is no logging.jsonl or args.json. {advice}")


def read_run(folder: Path) -> Run:
    path = folder / "args.json"
    flags = parse_object(read_text(path)) if path.exists() else {}
    if flags is None:
        raise UserError(f"{path} is not a JSON object. Restore it from one of the run's checkpoints, or delete it.")
    log = folder / "logging.jsonl"
    try:
        return Run(flags, *_read_metrics(log)) if log.exists() else Run(flags, {})
    except OSError as error:
        raise UserError(f"Cannot read {log}: {error.strerror}.") from error


def parse_object(text: str | bytes) -> dict[str, Any] | None:
    """None for anything else, such as the half line that a killed run leaves."""
    try:
        parsed = json.loads(text, parse_constant=lambda _: None)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _read_metrics(path: Path) -> tuple[dict[str, Series], set[int]]:
    metrics: dict[str, Series] = defaultdict(dict)
    repeated_steps: set[int] = set()
    latest = 0
    with path.open("rb") as file:  # decoded per line, because a truncated line may end inside a UTF-8 sequence
        for text in file:
            # The summary repeats the whole log, so it is not worth parsing.
            line = {} if b'"log_history": [' in text else parse_object(text) or {}
            if not isinstance(step := line.pop("step", None), int):
                continue
            if step < latest:  # resumed from an earlier checkpoint: what came after that was abandoned
                for series in metrics.values():
                    while series and next(reversed(series)) >= step:
                        series.popitem()
                retained_step = max((next(reversed(series)) for series in metrics.values() if series), default=0)
                repeated_steps.update(range(retained_step + 1, latest + 1))
            latest = step
            for name, value in line.items():
                if value is None or isinstance(value, int | float):
                    metrics[name][step] = value
    return dict(metrics), repeated_steps
