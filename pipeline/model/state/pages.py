"""An attention layer's keys and values."""

import copy
from typing import Self

from pipeline.batch import Span
from pipeline.kernels.interface.attention import PAGE_TOKENS, Page, PagePool, Run

from .layer import Extent, LayerState, Layout


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_TOKENS)


class KVState(LayerState):
    """One sequence's KV cache in one layer, as a block table of pages.

    Pages are taken as the sequence grows, and let go once a window has left them for good.
    Python's reference counts free a page that forks share.
    """

    def __init__(self, pool: PagePool) -> None:
        super().__init__()
        self._pool = pool
        self._spec = pool.spec
        self._pages: list[Page | None] = []  # the block table
        self._first = 0  # pages before this one are None
        self._shared = 0  # pages before this one may be a fork's too, and so are never written

    def claim(self, span: Span, final: bool) -> Run:
        _, start, tokens, _ = span
        if start != self.length:
            self.truncate(start)
        if start < self._shared * PAGE_TOKENS:  # which can only be inside the last page
            self._shared -= 1
            self._pages[-1] = self._pool.copy(self._pages[-1])
        self.length = start + tokens
        pages = self._pages
        while len(pages) * PAGE_TOKENS < self.length:
            pages.append(self._pool.new())
        return Run(pages, start, tokens)

    def size(self, counted: set[int]) -> int:
        before = len(counted)
        counted.update(map(id, self._pages[self._first : self._shared]))
        own = len(self._pages) - max(self._first, self._shared)
        return (own + len(counted) - before) * PAGE_TOKENS * self._spec.position_bytes

    @property
    def layout(self) -> Layout:
        spec = self._spec
        shape = (spec.kv_heads, spec.head_dim, spec.latent, spec.window)
        return Layout("pages", spec.cache_type, shape)

    def dump(self) -> tuple[Extent, list[bytes]]:
        first = self._first * PAGE_TOKENS
        parts = [
            self._pool.dump(self._pages[at // PAGE_TOKENS], min(PAGE_TOKENS, self.length - at))
            for at in range(first, self.length, PAGE_TOKENS)
        ]
        return Extent(first, self.committed, self.length), parts

    def dump_bytes(self, extent: Extent) -> int | None:
        if extent.first != self._spec.first_page(extent.committed) * PAGE_TOKENS:
            return None
        return (extent.length - extent.first) * self._spec.position_bytes

    def load(self, extent: Extent, data: memoryview) -> None:
        step = PAGE_TOKENS * self._spec.position_bytes
        self._first = extent.first // PAGE_TOKENS
        self._pages = [None] * self._first
        for at in range(0, len(data), step):
            self._pages.append(self._pool.load(bytes(data[at : at + step])))
        self.committed, self.length = extent.committed, extent.length

    def _cut(self) -> None:
        count = pages_for(self.length)
        del self._pages[count:]
        self._first, self._shared = min(self._first, count), min(self._shared, count)

    def _trim(self) -> None:
        first = self._spec.first_page(self.committed)
        if first > self._first:
            self._pages[self._first : first] = [None] * (first - self._first)
            self._first = first

    def _twin(self, length: int) -> Self:
        self._shared = max(self._shared, pages_for(length))
        twin = copy.copy(self)
        twin._pages = list(self._pages)
        return twin
