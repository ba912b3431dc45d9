"""The record of which fast paths a model uses. Each is compared with its baseline before its first use."""

from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from swift.utils.logger import get_logger

# A CPU gains too little from compilation to pay for it, and has no Triton.
CANDIDATES_BY_DEVICE = {
    "cpu": (),
    "cuda": (
        *("tree_attention", "compiled_layers", "compiled_head"),
        *("lora_merge", "paged_attention", "sampling", "compiled_decoding", "cuda_graphs"),
    ),
}


class MismatchError(Exception):
    """A fast path's result differs from its baseline's."""


class FastPaths:
    def __init__(self, model_name: str = "", candidates: Iterable[str] = ()) -> None:
        self._model_name, self._candidates = model_name, set(candidates)
        self.is_enabled = bool(self._candidates)  # the same in every process, whatever fails later
        self._verified: dict[str, set[object]] = {}

    def __contains__(self, name: str) -> bool:
        """Return whether the path has passed its check, and has not failed since."""
        return name in self._verified

    def __str__(self) -> str:
        return ", ".join(self._verified)

    def is_candidate(self, name: str) -> bool:
        return name in self._candidates

    def verify(self, name: str, check: Callable[[], object], variant: object = None) -> bool:
        """Return whether the path can be used. `check` raises if it cannot, and runs once for each `variant`."""
        if name in self._candidates and variant not in self._verified.get(name, ()):
            try:
                check()
            except Exception as error:  # a missing compiler, an unsupported GPU, an untraceable model, and so on
                self.disable(name, f"{type(error).__name__}: {error}")
            else:
                self._verified.setdefault(name, set()).add(variant)
        return name in self

    def disable(self, name: str, reason: str) -> None:
        if name in self._candidates:
            get_logger().warning("%s runs without %s. %s", self._model_name, name, shorten(reason, 400))
        self._candidates.discard(name)
        self._verified.pop(name, None)


def import_kernels(name: str) -> Any:
    """Import a module of Triton kernels. PyTorch's CPU build comes without Triton."""
    return import_module(f"swift.kernels.{name}")


def check_close(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Raise unless each tensor's relative error is within the rounding of arithmetic in `dtype`."""
    tolerance = 1e-3 if dtype == torch.float32 else 3e-2
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        difference, size = (float(x.detach().norm()) for x in (ours.float() - theirs.float(), theirs.float()))
        if not difference <= tolerance * size:
            raise MismatchError(f"Result {index} is {difference:.3g} from the baseline's, whose norm is {size:.3g}.")
