"""Metrics gathered between two log lines."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from swift.model.device import naming_memory_errors
from swift.parallel.world import World

Number = float | Tensor  # a tensor stays on its device until the line is written


class Metrics:
    """A process adds what it has measured itself, or what all know alike: that then counts once for each."""

    def __init__(self, device: torch.device, world: World) -> None:
        self._device, self._world = device, world
        self._reset()

    def add(self, name: str, total: Number, count: Number = 1) -> None:
        """Adds `count` values that sum to `total`. The line shows their mean."""
        self._sums[name].append((total, count))

    def add_all(self, values: Mapping[str, Number], count: Number = 1) -> None:
        """Each is a mean over `count` values, unless its name ends in min or max."""
        for name, value in values.items():
            if name.endswith(("min", "max")):
                (self._minima if name.endswith("min") else self._maxima)[name].append(value)
            else:
                self.add(name, value * count, count)

    def add_per_step(self, name: str, amount: float) -> None:
        """The line shows the sum over processes, as a mean over steps."""
        self._amounts[name].append(amount)

    def add_minimum(self, name: str, value: Number) -> None:
        self._minima[name].append(value)

    def add_maximum(self, name: str, value: Number) -> None:
        self._maxima[name].append(value)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        with naming_memory_errors(phase):
            yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._seconds[f"seconds/{phase}"] += time.perf_counter() - start

    def means(self, *names: str) -> dict[str, float]:
        """In this process, of those names that have had values since the last flush."""
        return _means({name: _plain(self._sums[name]) for name in names if name in self._sums})

    def flush(self, steps: int = 1) -> dict[str, float]:
        """All processes' values since the last call, with each phase's seconds as a mean over `steps`."""
        sums = {name: _plain(pairs) for name, pairs in self._sums.items()}
        minima, maxima = (
            {name: list(map(float, v)) for name, v in own.items()} for own in (self._minima, self._maxima)
        )
        maxima |= {name: [seconds / steps] for name, seconds in self._seconds.items()}
        by_rank = self._world.gather((sums, minima, maxima, dict(self._amounts)))
        sums, minima, maxima, amounts = map(_merged, zip(*by_rank, strict=True))
        self._reset()
        extremes = {name: min(own) for name, own in minima.items()} | {name: max(own) for name, own in maxima.items()}
        return _means(sums) | extremes | {name: sum(own) / steps for name, own in amounts.items()}

    def _reset(self) -> None:
        self._sums: dict[str, list[tuple[Number, Number]]] = defaultdict(list)
        self._minima: dict[str, list[Number]] = defaultdict(list)
        self._maxima: dict[str, list[Number]] = defaultdict(list)
        self._amounts: dict[str, list[float]] = defaultdict(list)
        self._seconds: dict[str, float] = defaultdict(float)


def _plain(pairs: list[tuple[Number, Number]]) -> list[tuple[float, float]]:
    return [(float(total), float(count)) for total, count in pairs]


def _means(pairs_by_name: Mapping[str, list[tuple[float, float]]]) -> dict[str, float]:
    sums = {name: map(sum, zip(*pairs, strict=True)) for name, pairs in pairs_by_name.items()}
    return {name: total / count for name, (total, count) in sums.items() if count}


def _merged(by_rank: Sequence[Mapping[str, list[Any]]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for own in by_rank for name in own)
    return {name: [value for own in by_rank for value in own.get(name, ())] for name in names}
