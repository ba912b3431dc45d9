"""Weights on their way in. They wait in files until all are there, so that a broken sync changes nothing."""

import math
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from swift.infer_engine.buckets import from_buckets, parse_key
from swift.model.export import WeightStream, is_adapter_weight, whole_weights
from swift.model.weights import Weights
from swift.utils.errors import UserError

MAX_BYTES_PER_VALUE = 5  # float32, and room for headers


class Staging:
    def __init__(self, skeleton: PreTrainedModel) -> None:
        self._shapes = {name: tuple(weight.shape) for name, weight in skeleton.state_dict().items()}
        self._required = {name for name, _ in whole_weights(Weights(skeleton))}
        self._max_bytes = MAX_BYTES_PER_VALUE * sum(map(math.prod, self._shapes.values())) + 2**20
        self._root = tempfile.TemporaryDirectory(prefix="swift-weights-")
        self._folder, self._version = Path(self._root.name, "buckets"), ""

    def add(self, version: str, number: int, content: bytes) -> None:
        if version != self._version:
            self.clear()
            self._folder.mkdir()
            self._version = version
        path = self._folder / f"{number:06d}"
        if (
            len(content) + sum(other.stat().st_size for other in self._folder.iterdir() if other != path)
            > self._max_bytes
        ):
            raise UserError("These weights are larger than the model that is served.")
        path.write_bytes(content)

    def checked(self, version: str, max_lora_rank: int) -> WeightStream:
        """Everything that was added as `version`, if it is the whole model or an adapter that fits."""
        if version != self._version:
            raise UserError("These weights did not all arrive. Is another trainer using this server?")
        paths, values = sorted(self._folder.iterdir()), Counter[tuple[str, tuple[int, ...]]]()
        try:
            for path in paths:
                with safe_open(path, "pt") as bucket:
                    for key in bucket.keys():  # noqa: SIM118
                        values[parse_key(key)] += math.prod(bucket.get_slice(key).get_shape())
        except (SafetensorError, ValueError) as error:
            raise UserError(f"A bucket of weights cannot be read: {error}") from error
        is_adapter = bool(values) and all(is_adapter_weight(name) for name, _ in values)
        for (name, shape), count in values.items():
            fits = self._fits_as_adapter(name, shape, max_lora_rank) if is_adapter else self._shapes.get(name) == shape
            if not fits or count != math.prod(shape):
                raise UserError(f"The weight {name} of shape {list(shape)} is cut short, or does not fit the model.")
        if not is_adapter and (missing := self._required - {name for name, _ in values}):
            raise UserError(f"The weight {min(missing)} is missing.")
        return WeightStream(partial(_read, paths))

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._version = ""

    def _fits_as_adapter(self, name: str, shape: tuple[int, ...], max_rank: int) -> bool:
        layer, matrix, _ = name.rsplit(".", 2)
        base, side = self._shapes.get(f"{layer}.weight", ()), int(matrix == "lora_A")
        return len(base) == len(shape) == 2 and shape[side] == base[side] and shape[1 - side] <= max_rank


def _read(paths: list[Path]) -> Iterator[tuple[str, Tensor]]:
    return from_buckets(map(load_file, paths))
