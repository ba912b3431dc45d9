"""A prompt's images, and the ids that keep their tokens apart from those of other images in a prefix tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

IMAGE_TAG = "<image>"
KEY_BYTES = 5
_ORDINAL_BITS = 22


@dataclass(eq=False)
class Pictures:
    key: int  # a hash of the files
    files: tuple[bytes, ...]
    token_id: int  # of the placeholders whose embeddings the images replace
    token_count: int
    token_types: dict[str, dict[int, int]]  # what the processor gives for each token, by token id, where that is not 0
    sizes: dict[str, Tensor]  # what it gives for each image, such as image_grid_thw
    # All that it gives for the vision tower. That is large, so it is made when needed and never sent.
    read: Callable[[tuple[bytes, ...]], dict[str, Tensor]] = field(repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"read": None}

    def __deepcopy__(self, memo: Any) -> "Pictures":
        return self


class Example(NamedTuple):
    """A prompt with images, and all that the processor returned for it."""

    token_ids: list[int]
    pictures: Pictures
    model_inputs: Any


def keyed(token_ids: list[int], pictures: Pictures | None) -> list[int]:
    """With each placeholder as a negative id that names the images and its own place among their tokens."""
    if pictures is None:
        return token_ids
    own_ids = count(pictures.key << _ORDINAL_BITS)
    return [~next(own_ids) if token == pictures.token_id else token for token in token_ids]


def unkeyed(keyed_ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The key and the place of each of these negative ids."""
    return np.divmod(~keyed_ids, 1 << _ORDINAL_BITS)


def by_key(pictures: Sequence[Pictures | None]) -> dict[int, Pictures]:
    return {one.key: one for one in pictures if one}
