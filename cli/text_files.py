"""Text as people save it and as terminals show it."""

import codecs
import contextlib
import io
import json
import os
import re
import stat
import sys
import tempfile
from collections.abc import Iterator
from itertools import chain, repeat
from typing import IO

from pipeline.errors import InputError

MAX_FILE_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 16


def read_text(path: str, limit: int = MAX_FILE_BYTES) -> str:
    """A file, or standard input for `-`, less one final newline, as llama.cpp reads it."""
    with _reading(path), _open(path) as file:
        return "".join(_decoded(_limited(_blocks(file), path, limit), path))


class LongText:
    """What `read_text` gives, but in pieces, as often as wanted, and for a file of any size.

    Making one reads it through, so that a bad byte is refused before any work is done.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        with _reading(path):
            self._file = _open(path)
        try:
            with _reading(path):
                if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                    with self._file as pipe:
                        self._file = tempfile.TemporaryFile()  # noqa: SIM115
                        self._file.writelines(_limited(_blocks(pipe), path, MAX_FILE_BYTES))
                        self._file.seek(0)
                self._start = self._file.tell()
            self.characters = sum(map(len, self))
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[str]:
        """One pass at a time."""
        with _reading(self._path):
            self._file.seek(self._start)
            yield from _decoded(_blocks(self._file), self._path)

    def close(self) -> None:
        self._file.close()


def _open(path: str) -> IO[bytes]:
    return open(0 if path == "-" else path, "rb", closefd=path != "-")


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    while block := file.read(_BLOCK_BYTES):
        yield block
        if len(block) < _BLOCK_BYTES:  # a terminal would wait for a second Ctrl-D
            return


def _limited(blocks: Iterator[bytes], path: str, limit: int) -> Iterator[bytes]:
    size = 0
    for block in blocks:
        size += len(block)
        if size > limit:
            raise InputError(f"{path} is larger than the limit of {limit >> 20} MiB")
        yield block


def _decoded(blocks: Iterator[bytes], path: str) -> Iterator[str]:
    first = next(blocks, b"")
    encoding = json.detect_encoding(first)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    held, size = "", 0  # a newline is held back until more text follows it
    for block, final in chain([(first, False)], zip(blocks, repeat(False)), [(b"", True)]):
        size += len(block)
        try:
            text = held + decoder.decode(block, final)
        except UnicodeDecodeError as error:
            at = size - len(error.object) + error.start
            raise InputError(f"{path} is not UTF-8 at byte {at}. Save it as UTF-8.") from None
        if "\0" in text:
            raise InputError(f"{path} holds NUL bytes, so it is not text. Save it as UTF-8.")
        held = "\n" * text.endswith("\n")
        yield text.removesuffix("\n")


def show(text: str) -> None:
    """Write a model's text. On a terminal, control characters are shown rather than obeyed."""
    if sys.stdout.isatty():
        text = re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    print(text, end="", flush=True)
