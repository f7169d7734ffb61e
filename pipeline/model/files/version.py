"""A model's file as it was when the model was opened. Every later read is held to that."""

import os
from pathlib import Path

from pipeline.errors import InputError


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
        """Raises OSError."""
        self.path = path
        with path.open("rb", buffering=0) as file:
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
        try:
            with self.path.open("rb", buffering=0) as file:
                self.check(file.fileno())
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _leads_to(self, status: os.stat_result) -> bool:
        try:
            return os.path.samestat(self.path.stat(), status)
        except OSError:
            return False


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid
