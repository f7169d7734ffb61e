"""Bytes of a model's file, read by position, and where a tensor lies among them.

Every read is held to the file's version, which is how it was when the model was opened.
"""

import json
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels.interface import Bytes

MAX_JSON_BYTES = 256 << 20
_LFS_POINTER = b"version https://git-lfs"


class FileChanged(InputError):
    """A model's file was written to or replaced after the model was opened."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} has changed since the model was opened, and its old and new weights "
            "must not be mixed. Start again."
        )


class FileVersion:
    """A file's identity, size and times when it was opened, by which a change is noticed.

    Check after a read, not before: a write sets the file's times before it changes any byte.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with explain_os_errors(path), path.open("rb", buffering=0) as file:
            self.status = os.fstat(file.fileno())
        self._seen = self.status, True  # the last that passed, and whether `path` led to it

    def check(self, descriptor: int) -> None:
        """Raise FileChanged unless the open file is this one, with the bytes that it had."""
        (then, was_at_path), now = self._seen, os.fstat(descriptor)
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise FileChanged(self.path)
        if now.st_ctime_ns != then.st_ctime_ns:
            # A program can put the modification time back, so this needs another explanation.
            is_at_path = self._leads_to(now)
            is_explained = (_attributes(now), is_at_path) != (_attributes(then), was_at_path)
            if not is_explained or not os.path.samestat(now, then):
                raise FileChanged(self.path)
            self._seen = now, is_at_path

    def check_path(self) -> None:
        """Raise FileChanged unless the path still leads to this file, unchanged."""
        with explain_os_errors(self.path), self.path.open("rb", buffering=0) as file:
            self.check(file.fileno())

    def _leads_to(self, status: os.stat_result) -> bool:
        try:
            return os.path.samestat(self.path.stat(), status)
        except OSError:
            return False


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's entry in the header of its file."""

    type: str  # GGUF's name for it, or safetensors' where GGUF has none
    shape: tuple[int, ...]  # outermost first, as in numpy
    offset: int  # from the start of the file
    size: int  # in bytes


class Extent(NamedTuple):
    """A run of bytes in a file."""

    path: Path
    offset: int
    size: int
    version: FileVersion | None = None  # that the file must be


@dataclass(slots=True, eq=False)
class Placed:
    """A reader of rows [start, stop) that can also say where in a file they lie, if in one run."""

    read: Callable[[int, int], Bytes]
    locate: Callable[[int, int], Extent | None]

    def __call__(self, start: int, stop: int) -> Bytes:
        return self.read(start, stop)


def extent_of(read: Callable[[int, int], Bytes], start: int, stop: int) -> Extent | None:
    """A reader that wraps another and changes its bytes is a plain function, and so has none."""
    return read.locate(start, stop) if isinstance(read, Placed) else None


class Reading(Protocol):
    """A hook that takes over a thread's reads, so that any view of a tensor can be streamed."""

    def read(self, extent: Extent) -> Bytes: ...

    def once(self, key: Hashable, make: Callable[[], Bytes]) -> Bytes:
        """`make()`, kept only until the matrix that needs it is filled."""


READING: ContextVar[Reading | None] = ContextVar("reading", default=None)


@contextmanager
def read_through(reading: Reading) -> Iterator[None]:
    token = READING.set(reading)
    try:
        yield
    finally:
        READING.reset(token)


@dataclass(frozen=True)
class Blob:
    """A file whose header can be parsed, on this disk or not."""

    label: str  # for messages
    size: int
    read: Callable[[int, int], bytes]  # (offset, count), which must lie within `size`

    def require(self, end: int) -> None:
        """Refuse a file that ends before byte `end`."""
        if end > self.size:
            raise cut_off(self.label, self.size, end)

    def is_lfs_pointer(self) -> bool:
        return self.read(0, min(self.size, len(_LFS_POINTER))) == _LFS_POINTER

    def refuse_lfs_pointer(self) -> None:
        if self.is_lfs_pointer():
            raise InputError(
                f"{self.label} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` in its repository."
            )


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's own files, which holds an object."""
    blob = local_blob(path)
    blob.refuse_lfs_pointer()
    if blob.size > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
    text = blob.read(0, blob.size)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} does not hold a JSON object. Download it again.")
    return values


def cut_off(label: object, size: int, needed: int) -> InputError:
    return InputError(
        f"{label} is cut off or damaged: it has {size:,} bytes and needs at least {needed:,}. "
        "Delete it and download it again."
    )


@contextmanager
def explain_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def read_range(path: Path, offset: int, count: int, version: FileVersion | None = None) -> Bytes:
    """Exactly `count` bytes. Not mapped, so that only the result counts as resident memory."""
    if reading := READING.get():
        return reading.read(Extent(path, offset, count, version))
    result = np.empty(count, np.uint8)
    done = 0
    with explain_os_errors(path), path.open("rb", buffering=0) as file:
        file.seek(offset)
        while done < count and (arrived := file.readinto(result.data[done:])):
            done += arrived
        if version:
            version.check(file.fileno())
        if done < count:
            raise cut_off(path, path.stat().st_size, offset + count)
    return result


def local_blob(path: Path, version: FileVersion | None = None) -> Blob:
    """The file as it is now, unless `version` is an earlier one."""
    version = version or FileVersion(path)

    def read(offset: int, count: int) -> bytes:
        return read_range(path, offset, count, version).tobytes()

    return Blob(str(path), version.status.st_size, read)
