"""A trace file that grows during the run, and is whole JSON after every write."""

import json
import os
import tempfile
from io import FileIO
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.system.files import replacing

FORMAT = "pipeline-run trace"
VERSION = 1
MAX_FILE_BYTES = 256 << 20
OPENING = b'{"traceEvents":['  # first, since some versions of Perfetto stop at a key they lack
_ROOM_FOR_THE_END = 1 << 20


def check_path(path: str, model: str) -> None:
    """Raise InputError unless a trace can be written there. Changes nothing."""
    target = Path(os.path.realpath(path))
    try:
        if path.endswith(os.sep) or (target.exists() and not target.is_file()):
            raise InputError(f"--trace: {path} is a folder or a device; name a file")
        if target.exists():
            if target == Path(os.path.realpath(model)):
                raise InputError(f"--trace and --model both name {path}")
            target.open("r+b").close()
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise InputError(f"--trace: cannot write {path}: {error.strerror}") from None


class TraceFile:
    """An open trace file. What was at its path stays until the first write has succeeded."""

    def __init__(self, path: str) -> None:
        self.path = Path(os.path.realpath(path))
        self._file: FileIO | None = None
        self._events_end = 0
        self._ending = b""

    def has_room(self, size: int) -> bool:
        return self._events_end + size <= MAX_FILE_BYTES - _ROOM_FOR_THE_END

    def write(self, events: list[str], about: dict[str, Any]) -> None:
        """Add events, and replace what is said about the run. An OSError changes nothing."""
        other = json.dumps({"format": FORMAT, "version": VERSION, **about})
        ending = f'\n],"otherData":{other}}}\n'.encode()
        added = "".join(f",\n{event}" for event in events).encode()
        if self._file is None:
            added = OPENING + added[1:]
            self._file = self._create(added + ending)
        else:
            try:
                _put(self._file, self._events_end, added + ending)
            except OSError:
                _put(self._file, self._events_end, self._ending)  # which had room before
                raise
        self._events_end += len(added)
        self._ending = ending

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _create(self, content: bytes) -> FileIO:
        """A new file takes the name, so two runs that were given one name cannot mix."""
        with replacing(self.path) as file:
            file.write(content)
        return FileIO(self.path, "r+")


def _put(file: FileIO, offset: int, content: bytes) -> None:
    file.seek(offset)
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]
    file.truncate()
