"""Streamed layers as they lie in memory, kept on disk so that a read needs no repacking.

The file has no name: no other process sees it, and it goes however this one ends.
"""

import contextlib
import errno
import logging
import os
import shutil
import tempfile
from pathlib import Path

import psutil

from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.system.cache import cache_folder
from pipeline.system.files import bypass_cache, read_at, write_at

log = logging.getLogger(__name__)

_SPARE_DISK_BYTES = 1 << 30
_IN_MEMORY = ("tmpfs", "ramfs")
_TRIES = 3


def folder_for(params: ContextParams) -> Path:
    return cache_folder("layers", params.cache_dir)


class Images:
    """A temporary file of layers as they lie in memory.

    One thread adds images, and any may then read them. Failures raise OSError.
    """

    def __init__(self, folder: Path, limit: int | None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if _file_system(folder) in _IN_MEMORY:
            raise OSError("it is in memory, not on a disk")
        self._folder, self._limit = folder, limit
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._direct = _bypass_cache(self._file.fileno(), True)
        self.size = 0

    def add(self, image: memoryview) -> int:
        """Append an image, which must be aligned at both ends, and return its offset."""
        if self._limit is not None and self.size + len(image) > self._limit:
            raise OSError(f"--cache-limit is {shown_size(self._limit)}")
        if shutil.disk_usage(self._folder).free - len(image) < _SPARE_DISK_BYTES:
            raise OSError(f"that would leave under {shown_size(_SPARE_DISK_BYTES)} of its disk")
        offset, descriptor = self.size, self._file.fileno()
        try:
            self._write(image, offset)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, offset)
            raise
        self.size += len(image)
        return offset

    def read(self, offset: int, into: memoryview) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                count = read_at(self._file.fileno(), into, offset)
                if count == len(into):
                    return
                raise OSError(f"only {count:,} of {len(into):,} bytes came from offset {offset:,}")
            except OSError:
                if not tries_left:
                    raise

    def close(self) -> None:
        self._file.close()

    def _write(self, image: memoryview, offset: int) -> None:
        descriptor, done = self._file.fileno(), 0
        while done < len(image):
            try:
                done += write_at(descriptor, image[done : done + (1 << 30)], offset + done)
            except OSError as error:
                if error.errno != errno.EINVAL or not self._direct:
                    raise
                self._direct = _bypass_cache(descriptor, False)
        if not self._direct:
            os.fsync(descriptor)  # a late failure of the write must not pass unseen


def _bypass_cache(descriptor: int, on: bool) -> bool:
    """Whether reads now bypass the page cache, where they would only push out what others need."""
    if not (on := bypass_cache(descriptor, on)):
        log.warning("this file system has no direct I/O, so streamed layers use the page cache")
    return on


def _file_system(folder: Path) -> str:
    folder = folder.resolve()
    mounts = {
        mount.mountpoint: mount.fstype
        for mount in psutil.disk_partitions(all=True)
        if folder.is_relative_to(mount.mountpoint)
    }
    return str(mounts[max(mounts, key=len)]) if mounts else ""
