"""The page: its data, its scripts and its style in one file."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from swift.report.completions import read_completions
from swift.report.runs import Run, find_run, read_run
from swift.report.signs import find_signs
from swift.report.summaries import charts, costs, differing_flags, shown_flag
from swift.utils.errors import UserError

CHARACTERS_OF_COMPLETIONS = 16_000_000  # for all runs together; more would slow the page's opening


def write_report(runs: Sequence[Path], target: Path) -> None:
    """Replaces `target` at once, so that a browser never finds half of a page."""
    if not (folders := list(dict.fromkeys(map(find_run, runs)))):
        raise UserError("There is no run to report on. Give at least one run's folder.")
    # With no "<", no text can end the data's script element.
    data = json.dumps(_data(folders), ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    before, after = _around_data()
    partial = target.parent / f".{target.name}.{os.getpid()}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.writelines([before, data.encode(errors="backslashreplace"), after])
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Name another file with --output.") from error


def _data(folders: list[Path]) -> dict[str, Any]:
    runs = [read_run(folder) for folder in folders]
    characters = CHARACTERS_OF_COMPLETIONS // len(runs)
    return {
        "runs": [_describe(*own, characters) for own in zip(runs, folders, _names(folders), strict=True)],
        "charts": charts(runs),
        "flags": differing_flags(runs),
    }


def _describe(run: Run, folder: Path, name: str, characters: int) -> dict[str, Any]:
    path = folder / "completions.jsonl"
    try:
        completions = read_completions(path, characters, run.repeated_steps) if path.exists() else None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    return costs(run) | {
        "name": name,
        "about": [shown_flag(run, flag) for flag in ["rlhf_type", "model"] if run.flags.get(flag)],
        "last_step": max(run.steps, default=0),
        "signs": {title: sign and asdict(sign) for title, sign in find_signs(run).items()},
        "is_sampling": run.is_sampling,
        "completions": completions,
    }


def _names(folders: list[Path]) -> list[str]:
    """Short names if they tell the runs apart, such as maths/v3 for output/maths/v3-20270102-120000."""
    versions = [re.fullmatch(r"(v\d+)-\d+-\d+", folder.name) for folder in folders]
    names = [
        f"{own.parent.name}/{match[1]}" if match else own.name for own, match in zip(folders, versions, strict=True)
    ]
    if len(set(names)) == len(names):
        return names
    return [os.path.relpath(folder, os.path.commonpath(folders)) for folder in folders]


@cache
def _around_data() -> tuple[bytes, bytes]:
    own = files("swift.report")
    scripts = {
        "plotly": files("plotly").joinpath("package_data/plotly.min.js").read_text("utf-8"),
        "script": own.joinpath("page.js").read_text("utf-8"),
    }
    # The policy lets only these two scripts run.
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values()]
    parts = scripts | {
        "hashes": " ".join(f"'sha256-{digest}'" for digest in digests),
        "style": own.joinpath("page.css").read_text("utf-8"),
    }
    before, after = (Template(half) for half in own.joinpath("page.html").read_text("utf-8").split("$data"))
    return before.substitute(parts).encode(), after.substitute(parts).encode()
