"""The native reader, whose threads never take the GIL from the one that computes."""

from collections.abc import Sequence

from pipeline.kernels import _native
from pipeline.kernels.interface import Matrix
from pipeline.kernels.interface.files import Places

from .base import NativeBase


class _Fill:
    def __init__(self, handle: object) -> None:
        self._handle = handle

    def outcome(self) -> int:
        return _native.fill_outcome(self._handle)

    def wait(self) -> None:
        _native.await_fill(self._handle)

    def hurry(self) -> None:
        _native.hurry_fill(self._handle)

    def drop(self) -> None:
        _native.drop_fill(self._handle)


class _FileReader:
    def __init__(self, context: object, chunk: int, threads: int) -> None:
        self._handle = _native.reader(context, chunk, threads)

    def start(self, matrices: Sequence[Matrix], places: Places, prefetch: bool) -> _Fill:
        handles = tuple([(m.handle, *place) for m, place in zip(matrices, places, strict=True)])
        return _Fill(_native.start_fill(self._handle, handles, prefetch))

    def totals(self) -> tuple[int, float, float]:
        return _native.totals_read(self._handle)

    def close(self) -> None:
        _native.stop_reader(self._handle)


class NativeFiles(NativeBase):
    """The CPU's op for reading weights from disk."""

    def file_reader(self, chunk: int, threads: int) -> _FileReader:
        return _FileReader(self._context, chunk, threads)
