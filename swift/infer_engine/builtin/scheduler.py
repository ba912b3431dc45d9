"""Which requests are waiting and which are running, and the pages of each. It holds no tensors."""

from array import array
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from swift.infer_engine.builtin.paged_kv_cache import PageAllocator, PageTable
from swift.kernels.kv_pool import PAGE_SIZE, PagedBatch, SharedPrefix
from swift.rl_core.packing import group_indices
from swift.rl_core.requests import Generation, GenerationRequest, SamplingParams

MIN_SHARED_PAGES = 3  # a shorter prefix costs less to read again for each row than to attend to separately


@dataclass(eq=False)
class Row:
    """One request in progress. All its tokens but the last are in the KV cache while it runs."""

    request: GenerationRequest
    params: SamplingParams
    turn_key: str | None = None  # of a turn, whose pages stay cached for the next one
    generation: Generation = field(default_factory=Generation)
    pages: PageTable = field(default_factory=lambda: array("i"))
    shared_page_count: int = 0
    position_shift: int = 0  # in some families an image takes fewer positions than tokens

    def __post_init__(self) -> None:
        self.rng = np.random.default_rng(self.request.seed)

    @property
    def token_ids(self) -> tuple[int, ...]:
        return (*self.request.prompt_ids, *self.generation.token_ids)

    @property
    def last_token(self) -> int:
        return (self.generation.token_ids or self.request.prompt_ids)[-1]

    @property
    def cached_length(self) -> int:
        return len(self.request.prompt_ids) + len(self.generation.token_ids) - 1

    @property
    def remaining_tokens(self) -> int:
        return self.request.max_new_tokens - len(self.generation.token_ids)


class Prefill(NamedTuple):
    """Rows that have the same tokens. The first computes those from `start`, and the others are forks of it."""

    rows: list[Row]
    start: int

    def list_page_copies(self) -> list[tuple[int, int]]:
        """Return the (source, target) pairs that give each fork its own copy of the last, partial page."""
        index, remainder = divmod(self.rows[0].cached_length, PAGE_SIZE)
        return [(self.rows[0].pages[index], fork.pages[index]) for fork in self.rows[1:] if remainder]


class Scheduler:
    def __init__(self, max_rows: int, max_pages: int, caches_prefixes: bool) -> None:
        """Without `caches_prefixes`, only forks share pages: a recurrent layer has no state for a page's end."""
        self._max_rows, self._caches_prefixes = max_rows, caches_prefixes
        self.allocator = PageAllocator(max_pages)
        self.waiting: deque[list[Row]] = deque()  # groups of rows with the same tokens
        self.running: list[Row] = []

    def add_rows(self, rows: list[Row]) -> None:
        for indices in group_indices([row.request.prompt_ids for row in rows]):
            for start in range(0, len(indices), self._max_rows):
                group = [rows[index] for index in indices[start : start + self._max_rows]]
                # A later turn goes first, before its cached pages are evicted.
                is_later_turn = (
                    len(indices) == 1 and group[0].turn_key and self.allocator.find_prefix(group[0].token_ids)
                )
                (self.waiting.appendleft if is_later_turn else self.waiting.append)(group)

    def reserve_pages(self, step_count: int) -> None:
        """Give each running row room for `step_count` more tokens, by preempting the newest rows if need be."""
        index = 0
        while index < len(self.running):
            if self._reserve(self.running[index], step_count):
                index += 1
            else:
                self._release(preempted := self.running.pop(), keeps_cached=True)
                self.waiting.appendleft([preempted])

    def admit_rows(self, step_count: int, max_tokens: int) -> list[Prefill]:
        """Start the waiting rows that there is room for, as far as one prefill pass of about `max_tokens` goes."""
        prefills: list[Prefill] = []
        token_count = 0
        while self.waiting and len(self.running) + len(self.waiting[0]) <= self._max_rows:
            group, allocator = self.waiting[0], self.allocator
            admitted: list[Row] = []
            token_ids = group[0].token_ids[:-1]
            prefix = allocator.find_prefix(token_ids)
            start = len(prefix) * PAGE_SIZE
            if prefills and token_count + len(token_ids) - start > max_tokens:
                break
            for row in group:
                row.pages = allocator.share(admitted[0].pages[: len(token_ids) // PAGE_SIZE] if admitted else prefix)
                # A page is left for each running row, or the next burst would preempt this one again.
                if not self._reserve(row, step_count) or allocator.available_count < len(self.running):
                    allocator.release(row.pages, keeps_cached=True)
                    break
                admitted.append(row)
                self.running.append(row)
            if admitted:
                if self._caches_prefixes:  # a pass writes each layer's keys before it reads any
                    allocator.cache_prefix(admitted[0].pages, token_ids)
                prefills.append(Prefill(admitted, start))
                token_count += len(token_ids) - start
            del group[: len(admitted)]
            if group:
                break
            self.waiting.popleft()
        if self.waiting and not self.running:
            raise MemoryError(
                f"The KV cache has room for {(self.allocator.max_pages - 1) * PAGE_SIZE} tokens, and one sequence has "
                f"reached {self.waiting[0][0].cached_length}."
            )
        for row in self.running if prefills else ():
            row.shared_page_count = self.allocator.count_shared_pages(row.pages)
        return prefills

    def list_shared_prefixes(self) -> list[SharedPrefix]:
        """Group the running rows by their last shared page. Equal pages have equal pages before them."""
        rows_by_prefix = defaultdict(list)
        for index, row in enumerate(self.running):
            if row.shared_page_count >= MIN_SHARED_PAGES:
                rows_by_prefix[row.pages[row.shared_page_count - 1], row.shared_page_count].append(index)
        return [SharedPrefix(rows, page_count * PAGE_SIZE) for (_, page_count), rows in rows_by_prefix.items()]

    def remove_finished_rows(self) -> list[Row]:
        finished = [row for row in self.running if row.generation.finish_reason]
        self.running = [row for row in self.running if not row.generation.finish_reason]
        for row in finished:
            self._release(row, keeps_cached=row.turn_key is not None)
        return finished

    def restart(self) -> list[Row]:
        """Forget every page, after a failed step that may have left some unwritten. Return the finished rows.

        Turns wait again, because their callers will ask for them. Other rows belong to the call that failed.
        """
        finished = self.remove_finished_rows()
        turns = [row for row in chain(self.running, *self.waiting) if row.turn_key is not None]
        for row in turns:
            del row.pages[:]
        self.allocator = PageAllocator(self.allocator.max_pages)
        self.running, self.waiting = [], deque([row] for row in turns)
        return finished

    def _reserve(self, row: Row, step_count: int) -> bool:
        return self.allocator.extend(row.pages, row.cached_length + min(step_count, row.remaining_tokens))

    def _release(self, row: Row, keeps_cached: bool) -> None:
        allocator = self.allocator
        if keeps_cached and self._caches_prefixes:
            allocator.cache_prefix(row.pages, row.token_ids[:-1])
            own_pages = len(row.pages) - row.shared_page_count
            allocator.max_cached_pages = max(allocator.max_cached_pages, self._max_rows * own_pages + len(row.pages))
        allocator.release(row.pages, keeps_cached)


def build_paged_batch(rows: list[Row], starts: list[int], stops: list[int]) -> PagedBatch:
    page_table = np.zeros((len(rows), max(len(row.pages) for row in rows)), dtype=np.int32)
    for pages, row in zip(page_table, rows, strict=True):
        pages[: len(row.pages)] = row.pages
    return PagedBatch(page_table, np.array(starts), np.array(stops))
