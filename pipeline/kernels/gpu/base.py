"""Arrays, launches and norms on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.interface import Floats, Norm
from pipeline.system import watchdog

from .device import PATIENCE_S, Argument, Device, Kernel, Launch, Variant, variant
from .memory import Allocator, Array

QUANTISED_WORDS = 12  # of a block of 32 values; see src/numbers.h

_NORMALISE = variant("rows.h", "normalise")
_COPY_ROWS = variant("rows.h", "copy_rows")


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


class GpuBase:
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
        # A recorded step writes its scratch arrays again at each replay, so whatever outlives a
        # step must come from elsewhere.
        self._lasting = self._results = Allocator(device)
        self._scratch = Allocator(device)
        self._recording: list[Launch] | None = None
        self._pending: _AddNormed | None = None  # deferred, to fuse with the next norm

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

    def _room_to_quantise(self, rows: int, columns: int) -> Array | None:
        return None if columns % 32 else self._results.array(rows, columns // 32 * QUANTISED_WORDS)

    def _normalise(
        self,
        x: Array,
        norm: Norm | None,
        floats: Array | None,
        quantised: Array | None,
        shape: tuple[int, int, int] | None = None,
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
            *(buffer_of(floats), buffer_of(quantised)),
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


def buffer_of(array: Array | None) -> Argument:
    return None if array is None else array.buffer


def require_sizes(*pairs: tuple[Array | None, int]) -> None:
    """The kernels trust their arguments, and on a GPU a stray access spoils all later work."""
    if any(array is not None and array.size != size for array, size in pairs):
        raise ValueError("an array has the wrong size")
