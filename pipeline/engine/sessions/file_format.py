"""A saved session on disk. docs/formats.md gives the format.

Messages name a file without its folder, since a server passes them on to its clients.
"""

import json
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np

from pipeline.errors import InputError, PipelineError, StateError
from pipeline.model.state.sequences import HEAD_BYTES, read_head
from pipeline.params import MAX_CONTEXT
from pipeline.system.temporary import replacing

VERSION = 1
MAX_DESCRIPTION_BYTES = 64 << 20
_MAGIC = b"PRSESSN\0"
_START = struct.Struct("<8sIII")  # magic, version, the description's bytes, tokens
_CHECKSUM = struct.Struct("<I")
_SIZE = struct.Struct("<Q")

Messages: TypeAlias = list[dict[str, str]]


class Identity(NamedTuple):
    """What state was computed by. It serves only a model for which all of this is the same."""

    model_hash: str
    quant: str
    cache_type: str


class Header(NamedTuple):
    """All of a session but its state."""

    model: str  # the model's name, for people
    identity: Identity
    origins: list[str]  # the codecs and cuts that the state went through
    messages: Messages  # of a --chat
    tokens: list[int]
    rope_excess: int = 0  # with which the state was computed


class Contents(NamedTuple):
    """Where the dumps are, and what they say of themselves."""

    places: list[tuple[int, int]]  # each layer's offset and size
    committed: int
    rows: int  # the most that a recurrent layer would replay


class RefusedError(InputError):
    """A session file that cannot be used. Nothing has changed."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"the session {path.name} {cause}")


@contextmanager
def reading(path: Path) -> Iterator[tuple[BinaryIO, Header]]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise RefusedError(path, "is not a plain file")
        with path.open("rb") as file:
            yield file, _read_header(path, file)
    except OSError as error:
        raise RefusedError(path, f"cannot be read: {error.strerror}") from None


def read_header(path: Path) -> Header:
    with reading(path) as (_, header):
        return header


def read_contents(path: Path, file: BinaryIO, length: int, layers: int) -> Contents:
    """Find the dumps, from the end of the header on. Only the start of each is read."""
    at, end = file.tell(), os.fstat(file.fileno()).st_size
    places, commits, rows = [], set(), 0
    for layer in range(layers):
        file.seek(at)
        start = file.read(_SIZE.size + HEAD_BYTES)
        at += _SIZE.size
        if len(start) < _SIZE.size or (size := _SIZE.unpack_from(start)[0]) > end - at:
            raise RefusedError(path, f"is cut short in layer {layer}")
        try:
            layout, extent = read_head(layer, start[_SIZE.size :], size)
        except StateError as error:
            raise RefusedError(path, f"is damaged: {error}") from None
        commits.add(extent.committed)
        if extent.length != length or len(commits) > 1:
            raise RefusedError(path, f"is damaged: layer {layer} has other positions than the rest")
        rows = max(rows, length - extent.first if layout.kind == "scan" else 0)
        places.append((at, size))
        at += size
    if at != end:
        raise RefusedError(path, "is damaged: it goes on after its last layer")
    return Contents(places, commits.pop(), rows)


def check_target(path: Path) -> bool:
    """Refuse a place where saving would fail, or destroy something else. Is a session there?"""
    try:
        folder = Path(os.path.realpath(path)).parent
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            raise RefusedError(path, "is not in a folder that can be written to")
        if not path.exists():
            return False
        if not path.is_file():
            raise RefusedError(path, "is not a plain file")
        with path.open("rb") as file:
            if start := file.read(_START.size):
                _check_start(path, start)
        return bool(start)
    except OSError as error:
        raise RefusedError(path, f"cannot be read: {error.strerror}") from None


@contextmanager
def writing(path: Path, header: Header) -> Iterator[BinaryIO]:
    """Add each dump after its `size_field`. The file appears whole, or what was there stays."""
    target, start = Path(os.path.realpath(path)), _packed(path, header)
    try:
        with replacing(target, 0o600) as file:
            file.write(start)
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise PipelineError(
            f"the session {path.name} cannot be written ({error.strerror}), and is left as it was"
        ) from None
    with suppress(OSError):  # not every system can flush a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def size_field(size: int) -> bytes:
    return _SIZE.pack(size)


def _packed(path: Path, header: Header) -> bytes:
    fields = header.identity._asdict() | {"long_rope": header.rope_excess, "model": header.model}
    text = json.dumps(fields | {"origins": header.origins, "messages": header.messages}).encode()
    if len(text) > MAX_DESCRIPTION_BYTES:
        raise RefusedError(path, "would have more than 64 MiB of messages")
    start = _START.pack(_MAGIC, VERSION, len(text), len(header.tokens))
    covered = start + text + np.array(header.tokens, "<u4").tobytes()
    return covered + _CHECKSUM.pack(zlib.crc32(covered))


def _check_start(path: Path, start: bytes) -> None:
    if not start.startswith(_MAGIC):
        raise InputError(f"{path.name} is not a saved session, and is left as it is")
    if len(start) == _START.size and (version := _START.unpack(start)[1]) != VERSION:
        raise RefusedError(path, f"has format version {version}, and this release reads {VERSION}")


def _read_header(path: Path, file: BinaryIO) -> Header:
    _check_start(path, start := file.read(_START.size))
    _, _, described, length = _START.unpack(start.ljust(_START.size, b"\0"))
    size = described + 4 * length
    if _START.size + size + _CHECKSUM.size > os.fstat(file.fileno()).st_size:
        raise RefusedError(path, "is cut short in its header")
    if described > MAX_DESCRIPTION_BYTES or not 0 < length <= MAX_CONTEXT:
        raise RefusedError(path, "is damaged: its header has an impossible size")
    body = file.read(size)
    if file.read(_CHECKSUM.size) != _CHECKSUM.pack(zlib.crc32(body, zlib.crc32(start))):
        raise RefusedError(path, "is damaged: the checksum of its header does not match")
    try:
        return _header(json.loads(body[:described]), np.frombuffer(body[described:], "<u4"))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise RefusedError(path, "is damaged: its description is malformed") from None


def _header(fields: Any, tokens: Any) -> Header:
    identity = Identity(*(fields[name] for name in Identity._fields))
    origins = list(fields["origins"])
    messages = [{"role": one["role"], "content": one["content"]} for one in fields["messages"]]
    labels = [fields["model"], *identity, *origins]
    if not all(isinstance(label, str) and label.isprintable() for label in labels):
        raise ValueError
    if not all(isinstance(text, str) for one in messages for text in one.values()):
        raise ValueError
    if not isinstance(excess := fields["long_rope"], int) or not 0 <= excess <= MAX_CONTEXT:
        raise ValueError
    return Header(fields["model"], identity, origins, messages, tokens.tolist(), int(excess))
