"""Calibration files: the data that a codec's option names, and that the head sends to every rank.

An option's value is a reference, `NAME@DIGEST`, so the text of a datatype pins the content. A path
comes only from this machine's own flags, and the bytes mean nothing to anyone but the codec.
"""

import hashlib
import os
import re
import stat
import threading
from collections.abc import Iterable
from functools import lru_cache

from pipeline.errors import InputError, WireError

MAX_BYTES = 64 << 20  # in one file
MAX_FILES = 8  # in one ring's datatypes, and so as many as a worker keeps of those it is sent
PIECE_BYTES = 256 << 10  # so that on a slow link no ping waits long behind one
_NAME = re.compile(r"[A-Za-z0-9_.+-]{1,64}")
REFERENCE = re.compile(rf"{_NAME.pattern}@[0-9a-f]{{16}}")

_lock = threading.Lock()
_latest: dict[str, str] = {}  # by name, the reference of the file that was last loaded
_own: dict[str, bytes] = {}  # by reference
_received: dict[str, bytes] = {}  # by reference; the longest unused comes first
_arriving: dict[str, bytearray] = {}  # at most one


def load(files: Iterable[str | os.PathLike[str]]) -> None:
    """Read these files, so that an option can name each by the last part of its path."""
    paths: dict[str, str] = {}
    for path in map(os.path.abspath, files):
        name = os.path.basename(path)
        if not _NAME.fullmatch(name):
            raise InputError(f"{name!r:.80} must be named with 1 to 64 letters, digits and _.+-")
        if paths.setdefault(name, path) != path:
            raise InputError(f"{paths[name]} and {path} have one name; rename one of them")
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode) or not 0 < status.st_size <= MAX_BYTES:
                raise InputError(f"{path} is not a file of 1 byte to {MAX_BYTES >> 20} MiB")
            _latest[name] = _read(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None


@lru_cache(256)  # params are checked again whenever they are copied
def _read(path: str, size: int, *_times: int) -> str:
    with open(path, "rb") as file:
        content = file.read(size)
    reference = _reference(os.path.basename(path), content)
    _own.setdefault(reference, content)
    return reference


def _reference(name: str, content: bytes | bytearray) -> str:
    return f"{name}@{hashlib.sha256(content).hexdigest()[:16]}"


def parse(text: str) -> str:
    """The reference for an option's value, which is empty, a loaded file's name, or a reference."""
    if not text or REFERENCE.fullmatch(text):
        return text
    if text not in _latest:
        raise InputError(
            f"no file {text!r:.80} is loaded; give its path to --comm-calibration, and only its "
            "name here"
        )
    return _latest[text]


def references(datatypes: Iterable[str]) -> list[str]:
    """The files that these datatypes name."""
    found = list(dict.fromkeys(one for text in datatypes for one in REFERENCE.findall(text)))
    if len(found) > MAX_FILES:
        raise InputError(
            f"a ring's codecs may name {MAX_FILES} calibration files, not {len(found)}"
        )
    return found


def content(reference: str) -> bytes:
    """The same object each time, so that a codec can cache what it makes of it."""
    found = _own.get(reference) or _received.get(reference)
    if reference and not found:
        raise InputError(f"the file {reference} is not here; give it to --comm-calibration")
    return found or b""


def receive(reference: str, size: int, offset: int, piece: bytes) -> int:
    """Take a piece of a file. Returns how much of it is here, which is all if it was before."""
    with _lock:
        if reference in _received:
            _received[reference] = _received.pop(reference)
        if reference in _own or reference in _received:
            return size
        so_far = _arriving.get(reference, bytearray()) if offset else bytearray()
        _arriving.clear()
        if not REFERENCE.fullmatch(reference) or size > MAX_BYTES:
            raise WireError(f"{reference!r:.100} of {size} bytes cannot be a calibration file")
        if offset != len(so_far) or offset + len(piece) > size:
            raise WireError(f"a piece of {reference} is out of place")
        so_far += piece
        if len(so_far) < size:
            _arriving[reference] = so_far
        elif _reference(reference.partition("@")[0], so_far) != reference:
            raise WireError(f"{reference} arrived with other content")
        else:
            _received[reference] = bytes(so_far)
            if len(_received) > MAX_FILES:
                del _received[next(iter(_received))]
        return len(so_far)
