"""Dividing an optimiser step's sequences among processes, and into forward passes under a token budget."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from itertools import pairwise
from typing import Any

from swift.rl_core.tree import TokenIds, common_prefix_length, get_sort_key

Sequences = Sequence[TokenIds]


def group_indices(group_ids: Sequence[Hashable]) -> list[list[int]]:
    """The members of each group, wherever they stand."""
    members = defaultdict(list)
    for index, group_id in enumerate(group_ids):
        members[group_id].append(index)
    return list(members.values())


def in_order(parts: Iterable[Sequence[int]], answers: Iterable[Iterable[Any]]) -> list[Any]:
    """The answers that each part of some indices got, as one list by index."""
    by_index = {i: one for part, own in zip(parts, answers, strict=True) for i, one in zip(part, own, strict=True)}
    return [by_index[index] for index in range(len(by_index))]


def share_out(groups: Sequence[list[int]], cost: Callable[[list[int]], int], count: int) -> list[list[int]]:
    """`count` shares of about the same cost. A group is split only while a share would otherwise be empty."""
    if count == 1:
        return [sorted(index for group in groups for index in group)]
    pieces = list(groups)
    while len(pieces) < count and (largest := max((p for p in pieces if p[1:]), key=cost, default=None)):
        pieces.remove(largest)
        pieces += [largest[::2], largest[1::2]]
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for load, piece in sorted(((cost(piece), piece) for piece in pieces), reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest] += piece
        loads[lightest] += load
    return list(map(sorted, shares))


def distinct_tokens(sequences: Sequences, before: TokenIds = ()) -> int:
    """What these add to a tree that ends in `before`, each sharing what it can with the one before it."""
    return sum(len(own) - common_prefix_length(last, own) for last, own in pairwise([before, *sequences]))


def pack_trees(sequences: Sequences, group_ids: Sequence[Hashable], budget: int) -> list[list[int]]:
    """Passes of at most `budget` distinct tokens, but for a sequence that is longer on its own.

    A group stays in one pass if it can fit in one. Otherwise it is split, and its prompt is computed in each part.
    """

    def size(group: list[int], before: int | None) -> int:
        return distinct_tokens([sequences[index] for index in group], () if before is None else sequences[before])

    sort_keys = list(map(get_sort_key, sequences))
    groups = [sorted(group, key=sort_keys.__getitem__) for group in group_indices(group_ids)]
    passes: list[list[int]] = []
    room = 0
    for group in sorted(groups, key=lambda group: sort_keys[group[0]]):
        for piece in [group] if size(group, None) <= budget else [[index] for index in group]:
            if passes and (needed := size(piece, passes[-1][-1])) <= room:
                passes[-1] += piece
                room -= needed
            else:
                passes.append(piece)
                room = budget - size(piece, None)
    return passes


def pack_rows(sequences: Sequence[Sized], budget: int) -> list[list[int]]:
    """Passes of at most `budget` tokens as padded rows, with rows of like length together."""
    passes: list[list[int]] = []
    for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
        if passes and (len(passes[-1]) + 1) * len(sequences[passes[-1][0]]) <= budget:
            passes[-1].append(index)
        else:
            passes.append([index])
    return passes
