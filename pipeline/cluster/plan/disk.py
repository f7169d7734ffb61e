"""Timing the drive that a rank would stream from."""

import contextlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...model.files.aligned import AlignedFiles, Buffer
from ...model.files.blob import Extent
from ...model.files.cache import cache_folder
from ...params import ContextParams

_PIECE = 1 << 19
_THREADS = 8
_FILE_BYTES = 64 << 20
_SECONDS = 0.3


def streamed_from(params: ContextParams, has_experts: bool) -> Path:
    """Experts come from the model's own file, and layers from the cache's folder."""
    with contextlib.suppress(OSError, ValueError):
        if params.model and (has_experts or params.layer_images == "off"):
            model = Path(params.model).expanduser()
            files = list(model.iterdir()) if model.is_dir() else [model]
            largest = max(files, key=lambda file: file.stat().st_size)
            if largest.stat().st_size >= _FILE_BYTES:
                return largest
    return cache_folder("layers", params.cache_dir)


def drive_of(path: Path) -> int:
    for place in path.absolute(), *path.absolute().parents:
        with contextlib.suppress(OSError):
            return place.stat().st_dev
    return 0


def time_disk(place: Path) -> float:
    """Bytes a second, past the page cache: of a file, or of a temporary one in a folder."""
    if place.is_file():
        return _time_reads(place)
    place.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=place, prefix=".") as folder:
        with (path := Path(folder) / "timed").open("wb") as file:
            piece, began = os.urandom(_PIECE), time.monotonic()
            while file.tell() < _FILE_BYTES and time.monotonic() - began < 1:
                file.write(piece)
                if not file.tell() % (_FILE_BYTES // 4):
                    os.fsync(file.fileno())  # so that a slow drive is found out in time
            os.fsync(file.fileno())
        return _time_reads(path)


def _time_reads(path: Path) -> float:
    pieces, files = path.stat().st_size // _PIECE, AlignedFiles(_PIECE)

    def read(first: int) -> int:
        count, buffer = 0, Buffer()
        while not count or time.perf_counter() - began < _SECONDS:
            files.read(Extent(path, (first + count * _THREADS) % pieces * _PIECE, _PIECE), buffer)
            count += 1
        return count * _PIECE

    with contextlib.closing(files), ThreadPoolExecutor(_THREADS) as pool:
        began = time.perf_counter()
        return sum(pool.map(read, range(_THREADS))) / (time.perf_counter() - began)
