"""The prefix tree: many token sequences laid out so that what they share is stored once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress, count, pairwise
from operator import ne

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
TokenIds = Sequence[int] | Indices
MAX_FORK_DEPTH = 100  # of forks below forks, past which no better stems are looked for


def common_prefix_length(first: Sequence[object] | Indices, second: Sequence[object] | Indices) -> int:
    length = min(len(first), len(second))
    if isinstance(first, np.ndarray):
        differs = first[:length] != second[:length]
        return index if length and differs[index := int(differs.argmax())] else length
    return next(compress(count(), map(ne, first, second)), length)


def get_sort_key(token_ids: TokenIds) -> bytes:
    """Return bytes that compare as the ids do in lexicographic order: big-endian, with the sign bit flipped."""
    return (np.asarray(token_ids, dtype=np.int64) ^ np.int64(-(2**63))).astype(">i8").tobytes()


@dataclass(frozen=True)
class Segment:
    """Packed tokens `start:stop`. The first continues `ancestors`, and each of the others the one before it."""

    ancestors: Indices
    start: int
    stop: int


@dataclass(frozen=True)
class PrefixTree:
    """N distinct tokens in depth-first order, so that token i sees token j exactly if j <= i < subtree_ends[j]."""

    token_ids: Indices  # [N]
    positions: Indices  # [N], each token's position in its own sequences
    subtree_ends: Indices  # [N]
    segments: list[Segment]
    paths: list[Indices]  # for each sequence, where its tokens are

    @classmethod
    def build(cls, sequences: Sequence[TokenIds]) -> "PrefixTree":
        # Sorted order is depth-first order: a sequence shares most with the one before it, and adds the rest.
        sequences = [np.asarray(sequence, dtype=np.int64) for sequence in sequences]
        token_ids, positions, subtree_ends = np.zeros((3, sum(map(len, sequences))), dtype=np.int64)
        segments, paths = [], {}
        previous: TokenIds = np.arange(0)
        path, stop = np.arange(0), 0
        for index in sorted(range(len(sequences)), key=lambda index: get_sort_key(sequences[index])):
            sequence = sequences[index]
            shared = common_prefix_length(previous, sequence)
            start, stop = stop, stop + len(sequence) - shared
            if stop > start:
                segments.append(Segment(path[:shared], start, stop))
            path = paths[index] = np.concatenate([path[:shared], np.arange(start, stop)])
            token_ids[start:stop] = sequence[shared:]
            positions[start:stop] = np.arange(shared, len(sequence))
            subtree_ends[path] = stop
            previous = sequence
        in_given_order = [paths[index] for index in range(len(sequences))]
        return cls(token_ids[:stop], positions[:stop], subtree_ends[:stop], segments, in_given_order)

    def stems_and_tails(self, shortest_stem: int) -> list[tuple[Indices, list[Indices]]]:
        """The paths, each cut once so that the most tokens are shared. Those that share none have an empty stem."""
        paths = [np.concatenate([own.ancestors, np.arange(own.start, own.stop)]) for own in self.segments]
        shared = np.array([len(segment.ancestors) for segment in self.segments])  # with the path before

        def best(start: int, stop: int, depth: int) -> tuple[int, list[tuple[int, int, int]]]:
            """The tokens saved among these paths, by stems of some lengths for some runs of them."""
            if stop - start == 1:
                return 0, [(0, start, stop)]
            length = int(shared[start + 1 : stop].min())
            forks = [index for index in range(start + 1, stop) if shared[index] == length and depth < MAX_FORK_DEPTH]
            parts = [best(*run, depth + 1) for run in pairwise([start, *forks, stop])] if forks else []
            length *= length >= shortest_stem
            together, apart = length * (stop - start - 1), sum(saved for saved, _ in parts)
            return (
                (together, [(length, start, stop)]) if together >= apart else (apart, [*chain(*(p[1] for p in parts))])
            )

        cuts = best(0, len(paths), 0)[1]
        alone = [path for length, start, stop in cuts if not length for path in paths[start:stop]]
        families = [(paths[a][:length], [path[length:] for path in paths[a:b]]) for length, a, b in cuts if length]
        return [(stem, [tail for tail in tails if len(tail)]) for stem, tails in [*families, (paths[0][:0], alone)]]
