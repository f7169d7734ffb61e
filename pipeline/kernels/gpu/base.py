"""Memory, launches and norms on a GPU, and a stage's steps.

A decode step's launches are recorded once, and then replayed as one graph.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.interface import (
    PAGE_TOKENS,
    Floats,
    Graphs,
    HostStep,
    Norm,
    Ops,
    Run,
    Runs,
    ScanRun,
    Step,
)
from pipeline.kernels.native import NativeOps, usable_isas
from pipeline.system import watchdog

from .device import PATIENCE_S, Argument, Buffer, Device, Kernel, Launch, Variant, variant

_GROWTH = 8  # a pool grows by this fraction of itself, so at most that much lies unused
QUANTISED_WORDS = 12  # of a block of 32 values; see src/numbers.h
_NORMALISE = variant("rows.h", "normalise")
_COPY_ROWS = variant("rows.h", "copy_rows")
SEGMENT = 8 * PAGE_TOKENS  # as in src/attention.h
_MOST_TOKENS = 64  # in a recorded step. In a larger one, launches cost little beside the work
_MOST_GRAPHS = 32  # for a stage


def power_of_two_for(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


class Array:
    """Four-byte values on the device. Its buffer is free for another once it is dropped."""

    __slots__ = ("_spare", "buffer", "quantised", "shape")

    def __init__(self, shape: tuple[int, ...], buffer: Buffer, spare: list[Buffer]) -> None:
        self.shape, self.buffer, self._spare = shape, buffer, spare
        self.quantised: Array | None = None  # the same values as a product takes them, if known

    def __len__(self) -> int:
        return self.shape[0]

    def __del__(self) -> None:
        self._spare.append(self.buffer)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Allocator:
    """A caching allocator, which keeps the buffers of dropped arrays by size. The queue runs in
    order, so a buffer may be handed out again while work on its last contents is waiting."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._spare: defaultdict[int, list[Buffer]] = defaultdict(list)

    def array(self, *shape: int) -> Array:
        size = max(power_of_two_for(4 * math.prod(shape)), 256)
        spare = self._spare[size]
        return Array(shape, spare.pop() if spare else self._device.allocate(size), spare)


class Slot(int):
    """The number of a page or state in its pool, to which it returns when dropped."""

    pool: "Pool"

    def __del__(self) -> None:
        self.pool.free.append(int(self))


class Pool:
    """One layer's pages or states, end to end in one buffer, so that a table of numbers finds them.

    It grows by at least `step` slots into a new buffer, and calls `moved` first.
    """

    def __init__(
        self, device: Device, slot_bytes: int, step: int, moved: Callable[[], None]
    ) -> None:
        self.buffer: Buffer = None
        self.free: list[int] = []
        self._device, self._slot_bytes, self._step, self._moved = device, slot_bytes, step, moved
        self._count = 0

    def new(self) -> Slot:
        """A free slot, which holds zeros or what its last owner left."""
        if not self.free:
            self._grow()
        slot = Slot(self.free.pop())
        slot.pool = self
        return slot

    def copy(self, source: Slot) -> Slot:
        slot, size = self.new(), self._slot_bytes
        self._device.copy(self.buffer, slot * size, self.buffer, source * size, size)
        return slot

    def _grow(self) -> None:
        self._moved()
        count = self._count + max(self._count // _GROWTH, self._step)
        used, size = self._count * self._slot_bytes, count * self._slot_bytes
        buffer = self._device.allocate(size)
        if used:
            self._device.copy(buffer, 0, self.buffer, 0, used)
            self._device.wait()  # or every layer's old buffer could be held at once
        self._device.zero(buffer, used, size - used)
        self.free += reversed(range(self._count, count))
        self.buffer, self._count = buffer, count


class RowIndex(NamedTuple):
    """Row numbers on the device: `length` of them, from `at` on."""

    numbers: Array
    at: int
    length: int


class _AddNormed(NamedTuple):
    x: Array
    y: Array
    norm: Norm


def norm_arguments(norm: Norm | None) -> tuple[Argument, float]:
    return (norm.weight.buffer, float(norm.eps)) if norm else (None, 0.0)


def buffer_of(array: Array | None) -> Argument:
    return None if array is None else array.buffer


def require_sizes(*pairs: tuple[Array | None, int]) -> None:
    """The kernels trust their arguments, and on a GPU a stray access spoils all later work."""
    if any(array is not None and array.size != size for array, size in pairs):
        raise ValueError("an array has the wrong size")


class Shape(NamedTuple):
    """A batch's sizes that launches depend on. The last two are rounded up, to change seldom."""

    tokens: int
    runs: int
    segments: int  # of the longest sequence
    table_size: int


class Plan(NamedTuple):
    """One layer's view of a batch's numbers, which lie as src/plan.h says."""

    numbers: Array
    shape: Shape
    table_at: int
    pool: Pool


def _numbers(layers: Sequence[Runs], keep: Sequence[int]) -> tuple[Shape, NDArray[np.int32]]:
    """The runs, each layer's table, and then `keep`."""
    paged = next((runs for runs in layers if isinstance(runs[0], Run)), layers[0])
    numbers, counts, row, pages = array("i"), [], 0, 0
    for run in paged:
        start = run.start if isinstance(run, Run) else 0
        if start < 0 or run.tokens < 1:
            raise ValueError("a run is out of range")
        numbers.extend((row, start, run.tokens, pages))
        counts.append(-(-(start + run.tokens) // PAGE_TOKENS))
        row, pages = row + run.tokens, pages + counts[-1]
    segments = power_of_two_for(-(-max(counts) * PAGE_TOKENS // SEGMENT))
    shape = Shape(row, len(counts), segments, max(power_of_two_for(pages), 8 * len(counts)))
    padding = array("i", bytes(4 * shape.table_size))
    for runs in layers:
        end = len(numbers) + shape.table_size
        for index, count in enumerate(counts):
            if isinstance(own := runs[index], ScanRun):
                numbers.append(own.state)
            elif len(table := own.pages[:count]) < count:
                if not table or len(table) < table[-1].pool.spec.pages_for(own.start + own.tokens):
                    raise ValueError("a run has too few pages")
                numbers.extend(table)  # of entries, which need fewer
                numbers.extend(padding[: count - len(table)])
            else:
                numbers.extend([page or 0 for page in table] if table[0] is None else table)
        numbers.extend(padding[: end - len(numbers)])
    numbers.extend(keep)
    return shape, np.frombuffer(numbers, np.int32)


def _plans(layers: Sequence[Runs], shape: Shape, numbers: Array) -> list[Plan]:
    firsts = (runs[0] for runs in layers)
    slots = (run.state if isinstance(run, ScanRun) else run.pages[-1] for run in firsts)
    return [
        Plan(numbers, shape, 4 * shape.runs + layer * shape.table_size, slot.pool)
        for layer, slot in enumerate(slots)
    ]


class _Recorded:
    """A step's launches. It becomes a graph when it is first replayed, as many never are."""

    def __init__(self, inputs: list[Array], launches: list[Launch], result: Array) -> None:
        self.inputs, self.launches = inputs, launches
        self.graph: Callable[[], None] | None = None
        self.result: tuple[Buffer, tuple[int, ...]] = result.buffer, result.shape
        # A last `add_normed` has no later norm to share a launch with, so it is left to the host.
        self.addend: tuple[Buffer, Norm] | None = None

    def download(self, device: Device, host: NativeOps) -> Floats:
        (buffer, shape), more = self.result, self.addend[:1] if self.addend else ()
        data = device.read(buffer, 0, 4 * math.prod(shape), *more)
        x, *added = data.view(np.float32).reshape(1 + len(more), *shape)
        return host.add_normed(x, added[0], self.addend[1]) if self.addend else x


class GpuBase(Ops):
    """What all GPU ops share. An op queues its kernels and returns, and only a download waits.

    `check` is given each need (see cases.py) before its kernels run, and raises if they are wrong.
    """

    backend = "gpu"
    fill_rows = 16  # a panel
    chunk_tokens = 1024

    def __init__(self, device: Device, check: Callable[[object], None]) -> None:
        self.device, self.isa = device, device.info.name
        self.launched: dict[Variant, Kernel] = {}  # every kernel so far, in order of first use
        self._check = check
        self._host = NativeOps(1, usable_isas()[0])
        # A recorded step writes its scratch arrays again at each replay, so whatever outlives a
        # step must come from elsewhere.
        self._lasting = self._results = Allocator(device)
        self._scratch = Allocator(device)
        self._recording: list[Launch] | None = None
        self._pending: _AddNormed | None = None  # deferred, to fuse with the next norm
        self._recorded: WeakSet[_Recorded] = WeakSet()

    def upload(self, values: Floats) -> Array:
        return self._upload(np.asarray(values, np.float32))

    def download(self, values: Array) -> Floats:
        return self._download(values).view(np.float32)

    def select(self, x: Array, rows: Sequence[int] | RowIndex) -> Array:
        width = x.size // max(len(x), 1)
        if isinstance(rows, RowIndex):
            out, picks, at = self._results.array(rows.length, width), rows.numbers, rows.at
        else:
            if len(rows) and not 0 <= min(rows) <= max(rows) < len(x):
                raise IndexError(f"a row is out of range: there are {len(x)}")
            out, self._recording = self._lasting.array(len(rows), width), None
            if isinstance(rows, range) and rows.step == 1:
                picks, at = None, rows.start
            else:
                picks, at = self._upload(np.array(rows, np.int32)), 0
        self._copy_rows(x, (0, width, 0), out, (0, width, 0), (len(out), 1, width), picks, at)
        return out

    def normed(self, x: Array, norm: Norm) -> Array:
        out = self._results.array(*x.shape)
        out.quantised = self._room_to_quantise(*x.shape)
        self._normalise(x, norm, out, out.quantised)
        return out

    def add_normed(self, x: Array, y: Array, norm: Norm) -> Array:
        require_sizes((y, x.size), (norm.weight, x.shape[1]))
        self._flush()
        x.quantised, self._pending = None, _AddNormed(x, y, norm)
        return x

    def plan(self, runs: Sequence[Runs]) -> list[Plan]:
        shape, numbers = _numbers(runs, ())
        return _plans(runs, shape, self._upload(numbers))

    def run_step(
        self, compute: Callable[[Step], Array], step: HostStep, graphs: Graphs | None
    ) -> Floats:
        shape, numbers = _numbers(step.runs, step.keep or ())
        values = [np.asarray(part, np.float32) for part in (step.x, *step.rotations, *step.inputs)]
        key = shape, None if step.keep is None else len(step.keep)
        if shape.tokens > _MOST_TOKENS:
            graphs = None
        if graphs is not None and (recorded := graphs.pop(key, None)) and recorded.launches:
            graphs[key] = recorded  # as the most recent
            for target, part in zip(recorded.inputs, (numbers, *values), strict=True):
                self._write(target, part)
            recorded.graph = recorded.graph or self.device.graph(recorded.launches)
            recorded.graph()
            replayed: Floats = recorded.download(self.device, self._host)
            return replayed

        inputs = [self._upload(numbers), *map(self._upload, values)]
        keep = None
        if step.keep is not None:
            keep = RowIndex(inputs[0], len(numbers) - len(step.keep), len(step.keep))
        self._results, self._recording = self._scratch, None if graphs is None else []
        try:
            plans, turns = _plans(step.runs, shape, inputs[0]), 2 + len(step.rotations)
            result = compute(Step(inputs[1], inputs[2:turns], plans, keep, inputs[turns:]))
            launches = self._recording
            last = self._pending if self._pending and self._pending.x is result else None
            if last:
                self._recording = None
            self._flush()
        finally:
            self._results, self._recording, self._pending = self._lasting, None, None
            for given in inputs:
                given.quantised = None
        if graphs is not None and launches:
            graphs[key] = _Recorded(inputs, launches, result)
            if last:
                norm = last.norm._replace(weight=self.download(last.norm.weight))
                graphs[key].addend = last.y.buffer, norm
            self._recorded.add(graphs[key])
            if len(graphs) > _MOST_GRAPHS:
                del graphs[next(iter(graphs))]
        return self.download(result)

    def _forget_steps(self) -> None:
        """A pool is about to move, and recorded steps would keep and use its old buffer."""
        for recorded in self._recorded:
            recorded.launches, recorded.graph = [], None

    def _room_to_quantise(self, rows: int, columns: int) -> Array | None:
        return None if columns % 32 else self._results.array(rows, columns // 32 * QUANTISED_WORDS)

    def _normalise(
        self,
        x: Array,
        norm: Norm | None,
        floats: Array | None,
        quantised: Array | None,
        shape: tuple[int, int, int] | None = None,
        start: int = 0,
    ) -> None:
        """`shape` is rows, their stride, and their columns, if those are not x's own."""
        rows, stride, columns = shape or (len(x), x.shape[1], x.shape[1])
        require_sizes((norm and norm.weight, columns))
        added = None
        if self._pending and self._pending.x is x and not shape:
            added, self._pending = self._pending, None
        self._launch(
            _NORMALISE,
            (rows, 1),
            *(x.buffer, stride, columns, added and added.y.buffer),
            *norm_arguments(added and added.norm),
            *norm_arguments(norm),
            *(buffer_of(floats), buffer_of(quantised), start),
        )

    def _copy_rows(
        self,
        source: Array,
        source_steps: tuple[int, int, int],
        to: Array,
        to_steps: tuple[int, int, int],
        shape: tuple[int, int, int],
        picks: Array | None = None,
        picks_at: int = 0,
    ) -> None:
        """`shape` is rows, parts and width. src/rows.h explains the rest."""
        self._launch(
            _COPY_ROWS,
            shape[:2],
            *(source.buffer, *source_steps, to.buffer, *to_steps),
            *(shape[2], buffer_of(picks), picks_at),
        )

    def _flush(self) -> None:
        if self._pending:
            self._normalise(self._pending.x, None, None, None)

    def _kernel(self, kind: Variant) -> Kernel:
        if kind not in self.launched:
            watchdog.advance(PATIENCE_S)
            self.launched[kind] = self.device.compile(kind)
        return self.launched[kind]

    def _launch(self, kind: Variant, groups: tuple[int, int], *arguments: Argument) -> None:
        self._flush()
        if not all(groups):
            return
        launch = Launch(self._kernel(kind), groups, arguments)
        self.device.launch(launch)
        if self._recording is not None:
            self._recording.append(launch)

    def _upload(self, values: NDArray[np.float32] | NDArray[np.int32]) -> Array:
        self._recording = None  # a replay would miss this
        array = self._lasting.array(*values.shape)
        self._write(array, values)
        return array

    def _write(self, array: Array, values: NDArray[Any]) -> None:
        if values.size:
            self.device.write(array.buffer, 0, np.ravel(values).view(np.uint8))

    def _download(self, array: Array) -> NDArray[np.int32]:
        self._flush()
        self._recording = None
        if not array.size:
            self.device.wait()
            return np.empty(array.shape, np.int32)
        return self.device.read(array.buffer, 0, 4 * array.size).view(np.int32).reshape(array.shape)
