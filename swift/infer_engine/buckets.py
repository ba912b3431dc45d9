"""A stream of weights as safetensors buckets of bounded size, and back."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

import torch
from torch import Tensor

BUCKET_BYTES = 128 * 2**20
Bucket = dict[str, Tensor]


def to_buckets(weights: Iterable[tuple[str, Tensor]], limit: int = BUCKET_BYTES) -> Iterator[Bucket]:
    """A large tensor is cut into runs of values. A key holds the shape, and the order, which safetensors loses."""
    bucket: Bucket = {}
    size = 0
    for name, weight in weights:
        for piece in weight.reshape(-1).split(max(1, limit // weight.element_size())):
            if bucket and size + piece.nbytes > limit:
                yield bucket
                bucket, size = {}, 0
            bucket[f"{len(bucket):06d} {name} {','.join(map(str, weight.shape))}"] = piece.to("cpu", copy=True)
            size += piece.nbytes
    if bucket:
        yield bucket


def parse_key(key: str) -> tuple[str, tuple[int, ...]]:
    _, name, shape = key.split(" ")
    return name, tuple(int(size) for size in shape.split(",") if size)


def from_buckets(buckets: Iterable[Mapping[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    pieces = ((parse_key(key), bucket[key]) for bucket in buckets for key in sorted(bucket))
    for (name, shape), group in groupby(pieces, key=lambda piece: piece[0]):
        first, *rest = (piece for _, piece in group)
        yield name, (torch.cat([first, *rest]) if rest else first).view(shape)
