"""Which pages of the KV pool are free, referenced or cached. It holds no tensors."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from swift.kernels.kv_pool import NULL_PAGE, PAGE_SIZE

PageTable = array  # of page numbers, which NumPy copies without a loop


@dataclass(slots=True)
class _Page:
    references: int = 1
    was_shared: bool = False
    # A full page in the prefix cache is found by its parent's serial number and its own tokens. A page number would
    # not do as the parent: after an eviction it names other tokens.
    key: tuple[int, tuple[int, ...]] | None = None
    serial: int = 0


class PageAllocator:
    """Only full pages are shared, and nothing writes to a full page, so there is no copy on write."""

    def __init__(self, max_pages: int) -> None:
        self.max_pages = max_pages
        self.max_cached_pages = 0  # unreferenced ones, beyond which the oldest is evicted and the pool does not grow
        self.page_count = NULL_PAGE + 1  # that the pool must have
        self._pages: dict[int, _Page] = {}
        self._free: list[int] = []
        self._unreferenced: OrderedDict[int, None] = OrderedDict()  # cached, least recently used first
        self._pages_by_key: dict[tuple[int, tuple[int, ...]], int] = {}
        self._serials = count(1)

    @property
    def available_count(self) -> int:
        return self.max_pages - self.page_count + len(self._free) + len(self._unreferenced)

    def get_reference_count(self, page: int) -> int:
        return self._pages[page].references if page in self._pages else 0

    def extend(self, table: PageTable, token_count: int) -> bool:
        """Append pages until `table` holds `token_count` tokens. If too few are available, return False."""
        missing = -(-token_count // PAGE_SIZE) - len(table)
        if missing > self.available_count:
            return False
        table.extend(self._allocate() for _ in range(missing))
        return True

    def share(self, pages: Sequence[int]) -> PageTable:
        """Return a new table that references `pages`."""
        for number in pages:
            page = self._pages[number]
            page.references += 1
            page.was_shared |= page.references > 1
            self._unreferenced.pop(number, None)
        return array("i", pages)

    def find_prefix(self, token_ids: tuple[int, ...]) -> list[int]:
        """Return the cached pages that `token_ids` start with."""
        pages, serial = [], 0
        for start in range(0, len(token_ids), PAGE_SIZE):
            if (number := self._pages_by_key.get((serial, token_ids[start : start + PAGE_SIZE]))) is None:
                break
            pages.append(number)
            serial = self._pages[number].serial
        return pages

    def cache_prefix(self, table: PageTable, token_ids: tuple[int, ...]) -> None:
        """Enter the pages of `table` that `token_ids` fill into the prefix cache."""
        serial = 0
        for index, number in enumerate(table[: len(token_ids) // PAGE_SIZE]):
            if not (page := self._pages[number]).key:
                key = (serial, token_ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
                if self._pages_by_key.setdefault(key, number) == number:
                    page.key, page.serial = key, next(self._serials)
                page = self._pages[self._pages_by_key[key]]  # another sequence may have sampled the same tokens
            serial = page.serial

    def count_shared_pages(self, table: PageTable) -> int:
        """Return the length of the table's prefix that several sequences have referenced at once."""
        return next((index for index, number in enumerate(table) if not self._pages[number].was_shared), len(table))

    def release(self, table: PageTable, keeps_cached: bool) -> None:
        """Empty `table`. Its last pages are evicted first, because they are of no use without those before them."""
        while table:
            page = self._pages[number := table.pop()]
            page.references -= 1
            if not page.references and page.key and keeps_cached:
                self._unreferenced[number] = None
            elif not page.references:
                self._free_page(number)

    def _allocate(self) -> int:
        if not self._free and (self.page_count == self.max_pages or len(self._unreferenced) > self.max_cached_pages):
            self._free_page(self._unreferenced.popitem(last=False)[0])
        if not self._free:
            self._free.append(self.page_count)
            self.page_count += 1
        self._pages[number := self._free.pop()] = _Page()
        return number

    def _free_page(self, number: int) -> None:
        if key := self._pages.pop(number).key:
            del self._pages_by_key[key]
        self._free.append(number)
