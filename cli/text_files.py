"""Text as people save it and as terminals show it."""

import contextlib
import io
import json
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, cast

from pipeline import progress
from pipeline.errors import InputError

MAX_FILE_BYTES = 64 << 20
_PIECE_LENGTH = 1 << 16


def read_text(path: str, limit: int = MAX_FILE_BYTES) -> str:
    """A file, or standard input for `-`, less one final newline, as llama.cpp reads it."""
    with _reading(path), _open(path) as file:
        return "".join(_pieces(_as_text(io.BytesIO(_read_all(file, path, limit))), path))


class LongText:
    """What `read_text` gives, but in pieces, as often as wanted, and for a file of any size.

    Making one reads it through, so that a bad byte is refused before any work is done.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        with _reading(path), contextlib.ExitStack() as files:
            file = files.enter_context(_open(path))
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a pipe can be read only once
                pipe, file = file, files.enter_context(tempfile.TemporaryFile())
                file.write(_read_all(pipe, path, MAX_FILE_BYTES))
                file.seek(0)
            self._text = _as_text(file)
            self._start = self._text.tell()
            self.characters = sum(map(len, self))
            self.close = files.pop_all().close

    def __iter__(self) -> Iterator[str]:
        """One pass at a time."""
        with _reading(self._path):
            self._text.seek(self._start)
            yield from _pieces(self._text, self._path)


def _open(path: str) -> IO[bytes]:
    return open(0 if path == "-" else path, "rb", closefd=path != "-")


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read_all(file: IO[bytes], path: str, limit: int) -> bytes:
    if len(data := file.read(limit + 1)) > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB")
    return data


def _as_text(file: IO[bytes]) -> io.TextIOWrapper:
    """The file as UTF-8, 16 or 32, which its first bytes tell apart, with plain newlines."""
    first = file.read(4)
    file.seek(-len(first), os.SEEK_CUR)
    return io.TextIOWrapper(file, json.detect_encoding(first))


def _pieces(text: io.TextIOWrapper, path: str) -> Iterator[str]:
    try:
        piece = text.read(_PIECE_LENGTH)
        while piece:
            if "\0" in piece:
                raise InputError(f"{path} holds NUL bytes, so it is not text. Save it as UTF-8.")
            following = text.read(_PIECE_LENGTH)
            yield piece if following else piece.removesuffix("\n")
            piece = following
    except UnicodeDecodeError as error:
        at = cast(IO[bytes], text.buffer).tell() - len(error.object) + error.start
        raise InputError(f"{path} is not UTF-8 at byte {at}. Save it as UTF-8.") from None


def show(text: str) -> None:
    """Write a model's text. On a terminal, control characters are shown rather than obeyed."""
    if sys.stdout.isatty():
        text = re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
        progress.lend_line(not text.endswith("\n"))
    print(text, end="", flush=True)
