"""Comparing mathematical answers in worker processes, where a time limit holds whichever thread asks."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path
from queue import Empty, LifoQueue
from typing import Any

from swift.rewards.answers import ANSWER_FIELDS, extract_completion_answers, extract_solution_answers
from swift.utils.errors import UserError
from swift.utils.logger import get_logger

SECONDS_PER_ANSWER = 5.0
MAX_WORKERS = 8


def score_answers(completions: Sequence[str], solutions: Sequence[Any]) -> list[float | None]:
    """1 where a completion gives its solution, else 0, also after a timeout. None where a solution has no answer."""
    expected = list(map(extract_solution_answers, solutions))
    pairs_by_row = [
        list(product(extract_completion_answers(completion), answers))
        for completion, answers in zip(completions, expected, strict=True)
    ]
    verdicts: dict[tuple[str, str], bool | None] = {
        pair: True for pairs in pairs_by_row for pair in pairs if pair[0] == pair[1]
    }
    pending = {pair for pairs in pairs_by_row if not any(map(verdicts.get, pairs)) for pair in pairs}
    pool = ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1))
    try:
        verdicts |= zip(pending, pool.map(_ask, pending), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)
    scores = [float(any(map(verdicts.get, pairs))) for pairs in pairs_by_row]
    if timeout_count := sum(any(verdicts.get(pair, False) is None for pair in pairs) for pairs in pairs_by_row):
        get_logger().warning(
            "%d of %d answers took math-verify over %g s, and count as wrong.",
            *(timeout_count, len(scores), SECONDS_PER_ANSWER),
        )
    return [score if answers else None for score, answers in zip(scores, expected, strict=True)]


def check_solution(solution: Any) -> None:
    """Raises UserError unless the answer in `solution`, boxed, scores 1 against it. The caller names the row."""
    completions = [rf"\boxed{{{answer}}}" for answer in extract_solution_answers(solution)]
    if not (completions and all(score_answers(completions, [solution] * len(completions)))):
        raise UserError(
            f"its solution {solution!r:.200} does not score 1 against itself, so no completion could. Give the final "
            r"answer alone, or mark it with \boxed{}, <answer> or ####. A struct needs one of the fields "
            f"{', '.join(ANSWER_FIELDS)}. To use another column or field, rename it with --columns."
        )


@cache
def _idle_workers(process_id: int) -> LifoQueue[subprocess.Popen[str]]:
    """By process, because a fork must not talk to its parent's workers. Each ends when its input closes."""
    return LifoQueue()


def _ask(pair: tuple[str, str]) -> bool | None:
    idle = _idle_workers(os.getpid())
    try:
        worker = idle.get_nowait()
    except Empty:
        command = [sys.executable, "-P", str(Path(__file__).with_name("math_worker.py"))]
        worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    if worker.poll() is not None:  # killed while idle, as by Ctrl-C in a notebook
        return _ask(pair)
    assert worker.stdin and worker.stdout
    print(json.dumps([*pair, SECONDS_PER_ANSWER]), file=worker.stdin, flush=True)
    if reply := worker.stdout.readline():
        idle.put(worker)
        return json.loads(reply)
    worker.communicate()
    if worker.returncode != -signal.SIGPROF:
        raise RuntimeError(f"The math-verify worker ended with status {worker.returncode}.")
    return None
