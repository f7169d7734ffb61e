"""SHA-256 digests of byte ranges of a file, cached until the file changes.

Each file has a folder in the cache, and each batch of digests is a record of its own in it. So
ranks that hash different tensors of one file at the same time never overwrite each other.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from pipeline.errors import InputError
from pipeline.progress import Progress
from pipeline.system.cache import cache_folder, key_for, load_record, save_record

from .blob import cut_off, explain_os_errors

Span: TypeAlias = tuple[int, int]  # offset and size, in bytes

_PIECE = 1 << 20


def file_digest(path: Path) -> str:
    whole = (0, _stat(path).st_size)
    return span_digests(path, [whole])[whole]


def span_digests(path: Path, spans: Iterable[Span]) -> dict[Span, str]:
    spans = sorted(set(spans))
    status = _stat(path)
    folder, state = cache_folder("digests") / key_for(str(path.resolve())), file_state(status)
    known = _load(folder, state)
    if missing := [span for span in spans if span not in known]:
        wait_until_changes_show(status)
        with Progress(f"hashing {path.name}, once", sum(size for _, size in missing)) as progress:
            fresh = hash_spans(path, missing, progress.advance)
        if file_state(_stat(path)) != state:
            raise InputError(f"{path} changed while it was read. Start again once it is complete.")
        _save(folder, state, fresh)
        known |= fresh
    return {span: known[span] for span in spans}


def _stat(path: Path) -> os.stat_result:
    with explain_os_errors(path):
        return path.stat()


def file_state(status: os.stat_result) -> str:
    """The change time is part of it, since a program can put the modification time back."""
    return key_for(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def wait_until_changes_show(status: os.stat_result) -> None:
    """A write within the same clock tick as the last one would leave the file's times alone."""
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2.0  # FAT counts in steps of two seconds
    age = time.time() - status.st_ctime
    if abs(age) < tick:
        time.sleep(tick - age)


def hash_spans(
    path: Path, spans: list[Span], advance: Callable[[int], None] = lambda count: None
) -> dict[Span, str]:
    piece = memoryview(bytearray(_PIECE))
    digests = {}
    with explain_os_errors(path), path.open("rb", buffering=0) as file:
        for offset, size in spans:
            file.seek(offset)
            digest, left = hashlib.sha256(), size
            while left:  # both the read and the update release the GIL
                count = file.readinto(piece[:left])
                if not count:
                    raise cut_off(path, path.stat().st_size, offset + size)
                digest.update(piece[:count])
                left -= count
                advance(count)
            digests[offset, size] = digest.hexdigest()
    return digests


def _load(folder: Path, state: str) -> dict[Span, str]:
    known: dict[Span, str] = {}
    with suppress(OSError):
        for record in folder.glob(f"{state}-*"):
            for offset, size, digest in json.loads(load_record(record) or b"[]"):
                known[offset, size] = digest
    return known


def _save(folder: Path, state: str, digests: dict[Span, str]) -> None:
    content = json.dumps([[*span, digest] for span, digest in digests.items()])
    save_record(folder / f"{state}-{key_for(*digests)}", content.encode())
    with suppress(OSError):
        for record in folder.glob("[!.]*-*"):  # not what another rank is still writing
            if not record.name.startswith(state):  # of an earlier version of the file
                record.unlink(missing_ok=True)
