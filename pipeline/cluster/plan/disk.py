"""Timing the drive that a rank would stream from."""

import contextlib
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from pipeline.cluster.weights.folder import limit_for
from pipeline.model.files.blob import Extent
from pipeline.model.files.disk_reader import AlignedFiles, Buffer
from pipeline.params import ContextParams
from pipeline.system.cache import cache_folder
from pipeline.system.memory import landing
from pipeline.system.temporary import scratch

_PIECE, _THREADS = 1 << 19, 8  # about as experts are read
_IMAGE_PIECE, _IMAGE_THREADS = 4 << 20, 2  # and the images of layers, which can be twice as fast
_FILE_BYTES = 64 << 20
_SECONDS = 0.3


def streamed_from(params: ContextParams, as_images: bool) -> Path:
    """Experts come from the model's own file, and the images of layers from the cache's folder."""
    with contextlib.suppress(OSError, ValueError):
        if params.model and not as_images:
            model = Path(params.model).expanduser()
            files = list(model.iterdir()) if model.is_dir() else [model]
            largest = max(files, key=lambda file: file.stat().st_size)
            if largest.stat().st_size >= _FILE_BYTES:
                return largest
    return cache_folder("layers", params.cache_dir)


def _existing(path: Path) -> Path:
    """The path if it exists, or else the nearest folder above it that does."""
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def drive_of(path: Path) -> int:
    return _existing(path).stat().st_dev


def storage_for(params: ContextParams) -> int:
    """The bytes that a rank's cache of weights may grow to."""
    folder, free, used = cache_folder("weights", params.cache_dir), 0, 0
    with contextlib.suppress(OSError):
        free = shutil.disk_usage(_existing(folder)).free
        used = sum(file.stat().st_size for file in folder.rglob("*"))
    return limit_for(params.cache_limit, used, free)


def time_disk(place: Path, as_images: bool) -> float:
    """Bytes a second, past the page cache: of a file, or of a temporary one in a folder."""
    if place.is_file():
        return _time_reads(place, as_images)
    place.mkdir(parents=True, exist_ok=True)
    with scratch(place) as (path, file):
        piece, began = os.urandom(_PIECE), time.monotonic()
        while not file.tell() or (file.tell() < _FILE_BYTES and time.monotonic() - began < 1):
            file.writelines([piece] * (_FILE_BYTES // 4 // _PIECE))
            os.fsync(file.fileno())  # so that a slow drive is found out in time
        return _time_reads(path, as_images)


class _OnHugePages(Buffer):
    def __init__(self) -> None:
        self._bytes = np.frombuffer(landing(_IMAGE_PIECE), np.uint8)
        self._bytes.fill(0)


def _time_reads(path: Path, as_images: bool) -> float:
    piece, threads = (_IMAGE_PIECE, _IMAGE_THREADS) if as_images else (_PIECE, _THREADS)
    pieces, files = max(path.stat().st_size // piece, 1), AlignedFiles(piece)
    buffers = [_OnHugePages() if as_images else Buffer() for _ in range(threads)]

    def read(thread: int) -> int:
        count = 0
        while not count or time.perf_counter() - began < _SECONDS:
            offset = (thread + count * threads) % pieces * piece
            files.read(Extent(path, offset, piece), buffers[thread])
            count += 1
        return count * piece

    with contextlib.closing(files), ThreadPoolExecutor(threads) as pool:
        began = time.perf_counter()
        return sum(pool.map(read, range(threads))) / (time.perf_counter() - began)
