"""Timing the drive that a rank would stream from."""

import contextlib
import os
import shutil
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


def _existing(path: Path) -> Path:
    """It, or else the nearest folder above it."""
    return next(filter(os.path.exists, (path, *path.absolute().parents)))


def drive_of(path: Path) -> int:
    return _existing(path).stat().st_dev


def storage_for(params: ContextParams) -> int:
    """The bytes that a rank's cache of weights may grow to."""
    folder, disk = cache_folder("weights", params.cache_dir), 0
    with contextlib.suppress(OSError):
        disk = shutil.disk_usage(_existing(folder)).free
        disk += sum(file.stat().st_size for file in folder.rglob("*"))
    return min(params.cache_limit or disk // 2, disk)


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
