"""Groups from completions.jsonl: all of a small file, and an even spread over a large one, at a bounded cost."""

import json
from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

from swift.report.runs import parse_object

BYTES_TO_READ = 96 * 2**20
LONGEST_LINE = 128 * 2**20  # a line is parsed whole, which takes a few times its size
BLOCK = 2**14

Group = dict[str, Any]  # step, prompt, and completions from best to worst


def read_completions(path: Path, characters: int, repeated_steps: Container[int] = ()) -> dict[str, Any]:
    """Whole groups of about so many characters in all, and how many completions there are."""
    groups: list[Group] = []
    count, credit, earliest, size = 0, 0.0, float("inf"), path.stat().st_size
    with path.open("rb") as file:
        spread = list(_lines_from_last(file, size))
        lines = [(start, length) for start, length in spread if length <= LONGEST_LINE]
        parsed = sum(length for _, length in lines)
        contiguous_start = size  # every line from this offset to the end of the file has been parsed
        for start, length in lines:
            file.seek(start)
            # A resumed run repeats steps, and the later lines count.
            found = [group for group in _groups(parse_object(file.read(length)) or {}) if group["step"] < earliest]
            earliest = min([earliest, *(group["step"] for group in found)])
            count += sum(len(group["completions"]) for group in found)
            if start + length == contiguous_start:
                contiguous_start = start
            else:  # a skipped line may supersede this one
                found = [group for group in found if group["step"] not in repeated_steps]
            credit += characters * length / parsed
            credit = max(credit, 1) if start == 0 else credit  # the first step is always shown
            for group in _taking_turns(found):
                if credit > 0:
                    groups.append(group)
                    credit -= len(json.dumps(group, ensure_ascii=False))
    return {
        "groups": sorted(groups, key=lambda group: group["step"]),
        "total": round(count * size / parsed) if parsed else 0,
        "is_estimate": parsed < size,
        "has_long_lines": len(lines) < len(spread),
    }


def _lines_from_last(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """Starts and lengths of evenly spread lines, of about BYTES_TO_READ in all. The last and first are among them."""
    stride, end, lines = max(1, size / BYTES_TO_READ), size, 0
    while end:
        start = _line_start(file, end - 1)
        yield start, end - start
        lines += 1
        # The last line may be half of one, so the one before it is read too.
        end = _line_start(file, round(end - (end - start) * stride)) if lines > 1 else start
        if start and not end:
            file.seek(0)
            end = len(file.readline(LONGEST_LINE + 1))


def _line_start(file: BinaryIO, offset: int) -> int:
    while offset > 0:
        begin = file.seek(max(0, offset - BLOCK))
        if (found := file.read(offset - begin).rfind(b"\n")) >= 0:
            return begin + found + 1
        offset = begin
    return 0


def _groups(line: dict[str, Any]) -> list[Group]:
    columns = {name: values for name, values in line.items() if isinstance(values, list)}
    groups: dict[tuple[int, str], Group] = {}
    for values in zip_longest(*columns.values()):
        record = {name: value for name, value in zip(columns, values, strict=True) if value is not None}
        step, prompt = str(record.pop("step", "")), str(record.pop("prompt", ""))
        if step.isdecimal():
            # An environment may put a question of its own in the prompt's place.
            asked = next((turn for turn in record.get("messages", ()) if turn.get("role") == "user"), None)
            key = int(step), str(record.pop("prompt_id", (prompt, asked)))
            groups.setdefault(key, {"step": int(step), "prompt": prompt, "completions": []})["completions"] += [record]
    for group in groups.values():
        score = "total_reward" if any("total_reward" in record for record in group["completions"]) else "advantages"
        group["completions"].sort(key=lambda record: -record.get(score, -float("inf")))
    return list(groups.values())


def _taking_turns(groups: list[Group]) -> list[Group]:
    """Each step's first group, then each step's second, so that a part of a line covers all its steps."""
    by_step = defaultdict(list)
    for group in groups:
        by_step[group["step"]].append(group)
    return [group for turn in zip_longest(*reversed(by_step.values())) for group in turn if group]
