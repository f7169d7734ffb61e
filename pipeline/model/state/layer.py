"""One layer's state for one sequence: an attention layer's KV cache, or a recurrent layer's.

Both have one interface, so that all ranks accept the same batches.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from pipeline.batch import Span
from pipeline.errors import StateError
from pipeline.kernels.interface import (
    PAGE_TOKENS,
    Array,
    Floats,
    Ops,
    Page,
    PagePool,
    Run,
    ScanPool,
    ScanRun,
    ScanState,
)

SNAPSHOT_EVERY = 256  # positions; in a large model, their rows are about as big as one snapshot
MAX_SNAPSHOTS = 4
_REPLAY_ROWS = 128  # at a time, since a projected row is several times as wide as its input


class Layout(NamedTuple):
    """All that decides how a layer's dump is read."""

    kind: str
    number_type: str
    shape: tuple[int, ...]


class Extent(NamedTuple):
    """The positions that a dump covers."""

    first: int  # of those that are stored one by one
    committed: int
    length: int


class LayerState(ABC):
    """One layer's memory of one sequence. It can go back to 0, or as far as `committed`."""

    def __init__(self) -> None:
        self.length = 0
        self.committed = 0

    def check_reach(self, position: int) -> None:
        if position > self.length:
            raise StateError(f"position {position} is past its sequence's end at {self.length}")
        if position and position < self.committed:
            raise StateError(
                f"a sequence cannot go back to {position}, since it was committed up to "
                f"{self.committed}"
            )

    def truncate(self, length: int) -> None:
        if length != self.length:
            self.check_reach(length)
            self.length, self.committed = length, min(self.committed, length)
            self._cut()

    def commit(self, position: int) -> None:
        """Give up going back to before `position`, and free what only that needed."""
        if position > self.committed:
            self.check_reach(position)
            self.committed = position
            self._trim()

    def fork(self, length: int) -> Self:
        """A state of the first `length` positions. The two share memory until either writes."""
        self.check_reach(length)
        twin = self._twin(length)
        twin.truncate(length)
        return twin

    def own_extent(self, extent: Extent) -> Extent:
        """What its dump covers, where another state of its layer has this extent."""
        return extent

    @abstractmethod
    def claim(self, span: Span, final: bool) -> Any:
        """Go back to the span's start, and return the run with which the mixer computes it.

        A final span is about to be committed whole.
        """

    @abstractmethod
    def size(self, counted: set[int]) -> int:
        """Bytes held. A shared part counts unless its id is in `counted`, which it then joins."""

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @abstractmethod
    def dump(self) -> tuple[Extent, list[bytes]]: ...

    @abstractmethod
    def dump_bytes(self, extent: Extent) -> int | None:
        """How long a dump of this extent is, or None if no state of this layer has it."""

    @abstractmethod
    def load(self, extent: Extent, data: memoryview) -> None:
        """Fill a new state from `dump_bytes(extent)` bytes."""

    @abstractmethod
    def _cut(self) -> None:
        """Drop what lies past `length`."""

    @abstractmethod
    def _trim(self) -> None:
        """Drop what no position from `committed` on needs."""

    @abstractmethod
    def _twin(self, length: int) -> Self:
        """A copy that shares its memory, and may go on by itself once it is cut to `length`."""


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
        self._span = PAGE_TOKENS * pool.spec.rate  # the positions that a page stands for
        self._pages: list[Page | None] = []  # the block table
        self._first = 0  # pages before this one are None
        self._shared = 0  # pages before this one may be a fork's too, and so are never written

    def claim(self, span: Span, final: bool) -> Run:
        _, start, tokens, _ = span
        if start != self.length:
            self.truncate(start)
        if start < self._shared * self._span:  # which can only be inside the last page
            self._shared -= 1
            self._pages[-1] = self._pool.copy(self._pages[-1])
        self.length = start + tokens
        pages = self._pages
        if tokens > -start % self._span:  # more than the last page has room for
            pages += [
                self._pool.new() for _ in range(self._spec.pages_for(self.length) - len(pages))
            ]
        return tuple.__new__(Run, (pages, start, tokens))  # in half the time of Run(...)

    def size(self, counted: set[int]) -> int:
        before = len(counted)
        counted.update(map(id, self._pages[self._first : self._shared]))
        own = len(self._pages) - max(self._first, self._shared)
        return (own + len(counted) - before) * PAGE_TOKENS * self._spec.position_bytes

    @property
    def layout(self) -> Layout:
        spec = self._spec
        shape = (spec.kv_heads, spec.head_dim, spec.latent, spec.window)
        return Layout("pages", spec.cache_type, shape if spec.rate == 1 else (*shape, spec.rate))

    def dump(self) -> tuple[Extent, list[bytes]]:
        first, stop = self._first * PAGE_TOKENS, self.length // self._spec.rate
        parts = [
            self._pool.dump(self._pages[at // PAGE_TOKENS], min(PAGE_TOKENS, stop - at))
            for at in range(first, stop, PAGE_TOKENS)
        ]
        return Extent(first, self.committed, self.length), parts

    def own_extent(self, extent: Extent) -> Extent:
        return extent._replace(first=self._spec.first_page(extent.committed) * PAGE_TOKENS)

    def dump_bytes(self, extent: Extent) -> int | None:
        if extent != self.own_extent(extent):
            return None
        return (extent.length - extent.first) // self._spec.rate * self._spec.position_bytes

    def load(self, extent: Extent, data: memoryview) -> None:
        step = PAGE_TOKENS * self._spec.position_bytes
        self._first = extent.first // PAGE_TOKENS
        self._pages = [None] * self._first
        for at in range(0, len(data), step):
            self._pages.append(self._pool.load(bytes(data[at : at + step])))
        if len(self._pages) < self._spec.pages_for(extent.length):  # for an entry that is not whole
            self._pages.append(self._pool.new())
        self.committed, self.length = extent.committed, extent.length

    def _cut(self) -> None:
        count = self._spec.pages_for(self.length)
        del self._pages[count:]
        self._first, self._shared = min(self._first, count), min(self._shared, count)

    def _trim(self) -> None:
        first = self._spec.first_page(self.committed)
        if first > self._first:
            self._pages[self._first : first] = [None] * (first - self._first)
            self._first = first

    def _twin(self, length: int) -> Self:
        self._shared = max(self._shared, self._spec.pages_for(length))
        twin = copy.copy(self)
        twin._pages = list(self._pages)
        return twin


class _Snapshot(NamedTuple):
    position: int
    state: ScanState | None  # never written again, so forks share it; None for zeros


class _Rows(NamedTuple):
    start: int
    stop: int
    x: Array


_START = _Snapshot(0, None)


class RecurrentState(LayerState):
    """A scan's live state, and a way back to each uncommitted position.

    A scan cannot run backwards, so a rewind replays from one of a few snapshots. The first is at or
    before `committed`, and the layer's input rows are kept from there to `length`. With no
    snapshots, all is committed and the live state is enough.
    """

    def __init__(
        self, ops: Ops, pool: ScanPool, hidden: int, project: Callable[[Array], Array]
    ) -> None:
        super().__init__()
        self._ops, self._pool, self._hidden, self._project = ops, pool, hidden, project
        self._spec = pool.spec
        self._live: ScanState | None = None  # at `length`; None until it is next needed
        self._snapshots = [_START]
        self._log: list[_Rows] = []

    def claim(self, span: Span, final: bool) -> ScanRun:
        """The run for a span. Unless the span is final, a call of `log` must follow."""
        _, start, tokens, _ = span
        self.truncate(start)
        # A snapshot follows a replay, since the next rewind tends to end near this one.
        every = 1 if self._live is None else SNAPSHOT_EVERY
        if self._live is None:
            self._live = self._replay()
        if final:
            self._snapshots, self._log, self.committed = [], [], start + tokens
        elif not self._snapshots or start - self._snapshots[-1].position >= every:
            self._keep(self._pool.copy(self._live))
        self.length = start + tokens
        return ScanRun(self._live, tokens)

    def log(self, x: Array, rows: range) -> None:
        """Keep the layer's input for the span just claimed, which is these rows of `x`."""
        self._log.append(_Rows(self.length - len(rows), self.length, self._ops.select(x, rows)))

    def size(self, counted: set[int]) -> int:
        states = [self._live, *(snapshot.state for snapshot in self._snapshots)]
        sizes = {id(state): self._spec.state_bytes for state in states if state is not None}
        sizes |= {id(rows.x): (rows.stop - rows.start) * self._hidden * 4 for rows in self._log}
        total = sum(size for part, size in sizes.items() if part not in counted)
        counted.update(sizes)
        return total

    @property
    def layout(self) -> Layout:
        spec = self._spec
        return Layout("scan", "f32", (self._hidden, *spec.state_shape, int(spec.tiled)))

    def dump(self) -> tuple[Extent, list[bytes]]:
        first, state = self._snapshots[0] if self._snapshots else (self.length, self._live)
        if state is None:
            state = self._pool.new()
        rows = self._rows_from(first).astype("<f4", copy=False)
        parts = [self._pool.dump(state), rows.tobytes()]
        return Extent(first, self.committed, self.length), parts

    def dump_bytes(self, extent: Extent) -> int:
        return self._spec.state_bytes + (extent.length - extent.first) * self._hidden * 4

    def load(self, extent: Extent, data: memoryview) -> None:
        first, self.committed, self.length = extent
        size = self._spec.state_bytes
        state = self._pool.load(bytes(data[:size]))
        self._snapshots = [_Snapshot(first, state)]
        if first < self.length:
            x = np.frombuffer(data[size:], "<f4").reshape(-1, self._hidden).astype(np.float32)
            self._log = [_Rows(first, self.length, self._ops.upload(x))]

    def _replay(self) -> ScanState:
        ops, (position, saved) = self._ops, self._snapshots[-1]
        state = self._pool.new() if saved is None else self._pool.copy(saved)
        rows = self._rows_from(position)
        for at in range(0, len(rows), _REPLAY_ROWS):
            x = rows[at : at + _REPLAY_ROWS]
            [plan] = ops.plan([[ScanRun(state, len(x))]])
            ops.scan(self._project(ops.upload(x)), self._spec, plan)
        return state

    def _rows_from(self, position: int) -> Floats:
        """The input rows from a snapshot's position on, which is never inside a logged span."""
        parts = [self._ops.download(rows.x) for rows in self._log if rows.start >= position]
        return np.concatenate([np.empty((0, self._hidden), np.float32), *parts])

    def _keep(self, state: ScanState) -> None:
        """Take `state` as the snapshot at `length`."""
        self._snapshots.append(_Snapshot(self.length, state))
        self._drop_committed()
        if len(self._snapshots) > MAX_SNAPSHOTS:
            at = [snapshot.position for snapshot in self._snapshots]
            del self._snapshots[min(range(1, len(at) - 1), key=lambda i: at[i + 1] - at[i - 1])]

    def _drop_committed(self) -> None:
        while len(self._snapshots) > 1 and self._snapshots[1].position <= self.committed:
            del self._snapshots[0]
        first = self._snapshots[0].position
        if self._log and self._log[0].start < first:
            self._log = [rows for rows in self._log if rows.start >= first]

    def _cut(self) -> None:
        length, self._live = self.length, None
        kept = [snapshot for snapshot in self._snapshots if snapshot.position <= length]
        self._snapshots = kept or [_START]
        while self._log and self._log[-1].start >= length:
            self._log.pop()
        if self._log and self._log[-1].stop > length:  # or rejected drafts' rows would pile up
            start, _, x = self._log[-1]
            self._log[-1] = _Rows(start, length, self._ops.select(x, range(length - start)))

    def _trim(self) -> None:
        if self.committed == self.length and self._live is not None:
            self._snapshots, self._log = [], []
        else:
            self._drop_committed()

    def _twin(self, length: int) -> Self:
        if length == self.length and self._live is not None:
            self._keep(self._live)
            self._live = None
        twin = copy.copy(self)
        twin._live, twin._snapshots, twin._log = None, list(self._snapshots), list(self._log)
        return twin
