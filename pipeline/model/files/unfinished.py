"""The signs of a download that has not finished, or that fetched something else.

One sign is a gap in a file of full size: a run of zeros in its weights. Models hold honest zeros
too, but those keep to the shape of a tensor, and a gap does not.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from pipeline.errors import InputError
from pipeline.model.config import EMBEDDING, OUTPUT
from pipeline.progress import Progress
from pipeline.system.cache import cache_folder, key_for, load_record, save_record

from .blob import Blob, FileVersion, TensorInfo, read_range
from .digests import file_state

PARTIAL = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".!qB")
_AGAIN = "Let it finish, or download it again."
_ALLOW_VARIABLE = "PIPELINE_ALLOW_ZEROS"
_SHORTEST = 4096  # bytes. A file system's block
_STRIDE = _SHORTEST // 2  # so that a run covers at least one whole stride
_PIECE = 1 << 20
_REMEMBERED = 16 << 20  # a smaller file is read again sooner than its record
_SLACK = 8  # zero bytes that a row of weights may begin or end with
# Merged and deepened models switch a part of a layer off by zeroing these.
_MAY_BE_OFF = ("ffn_down", "attn_output", "ssm_out", "_exps", "_shexp", "ffn_gate_inp")
Run = tuple[int, int]  # bytes [start, stop)


def refuse_absent(path: Path) -> None:
    """Say why there is nothing at `path`, if what lies there or beside it shows that."""
    with suppress(OSError):
        if path.is_symlink():
            raise InputError(f"{path} is a link to {path.readlink()}, which is not there.")
        for partial in (Path(f"{path}{suffix}") for suffix in PARTIAL):
            if partial.exists():
                raise InputError(f"{path} is not there yet, only {partial.name}. {_AGAIN}")


def refuse_unfinished_folder(folder: Path) -> None:
    """Name the unfinished download, if any, in a folder where no model was found."""
    with suppress(OSError):
        for file in [*folder.iterdir(), *(folder / ".cache/huggingface/download").glob("*")]:
            if file.name.endswith(PARTIAL):
                raise InputError(f"{folder} holds an unfinished download, {file.name}. {_AGAIN}")


def refuse_in_progress(paths: Iterable[Path]) -> None:
    for path in paths:
        if Path(f"{path}.aria2").exists():
            raise InputError(f"{path} is still being downloaded, as its .aria2 shows. {_AGAIN}")


def refuse_stand_in(blob: Blob) -> None:
    """Say what a file that is no model holds instead, if it is a known stand-in."""
    blob.refuse_lfs_pointer()
    start = blob.read(0, min(blob.size, 512)).lstrip().lower()
    if not start.strip(b"\0"):
        raise InputError(f"{blob.label} is empty, as a download that failed leaves it. {_AGAIN}")
    if start.startswith(b"\0\5\x16\7"):
        raise InputError(
            f"{blob.label} holds only the attributes that macOS keeps beside a file. "
            "Give the file of the same name without `._`."
        )
    if b"is restricted" in start or b"gated" in start:
        raise InputError(
            f"{blob.label} is the hub's refusal of a gated model. Accept its terms on its hub "
            "page, run `hf auth login`, and give its hub id."
        )
    if start.startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{blob.label} is a web page. Download the file that it offers.")


def refuse_gaps(
    version: FileVersion, tensors: Mapping[str, TensorInfo], role_of: Callable[[str], str]
) -> None:
    """Refuse a file with a gap. This reads all of it, unless it has passed and is unchanged.

    `role_of` gives the config's name for a stored tensor, or none if it is not used.
    """
    path, size = version.path, version.status.st_size
    record, state = cache_folder("checked") / key_for(path.resolve()), file_state(version.status)
    if os.environ.get(_ALLOW_VARIABLE) == "1" or load_record(record) == state.encode():
        return
    with Progress(f"checking {path.name}, once", size) as progress:
        runs = np.array(list(_zero_runs(version, progress)), np.int64).reshape(-1, 2)
    for stored, info in sorted(tensors.items(), key=lambda pair: pair[1].offset):
        inside = runs[(runs[:, 1] > info.offset) & (runs[:, 0] < info.offset + info.size)]
        parts = (inside - info.offset).clip(0, info.size)
        own = [(start, stop) for start, stop in parts.tolist() if stop - start > _SLACK]
        if own and (role := role_of(stored)) and not _is_honest(own, info, role):
            raise InputError(
                f"{path} has a gap: {sum(stop - start for start, stop in own):,} bytes of "
                f"{stored:.120} are zeros, as an unfinished download leaves them. Let it finish, "
                f"or download it again. If they are the model's own, set {_ALLOW_VARIABLE}=1."
            )
    if size >= _REMEMBERED:
        save_record(record, state.encode())


def _is_honest(runs: list[Run], info: TensorInfo, role: str) -> bool:
    """Whether these zeros, counted from the tensor's start, may be the model's own."""
    size, row = info.size, info.size // math.prod(info.shape[:-1])
    if role.endswith(".bias"):
        return True
    if runs == [(0, size)]:  # some families store a norm's weight less one
        return row == size or any(part in role for part in _MAY_BE_OFF)
    if not _are_whole(runs, row):
        return False
    if role in (EMBEDDING, OUTPUT) or len(runs) > 1:  # unused tokens, or dead neurons
        return True
    ((start, stop),) = runs
    is_few_rows = stop - start < max(2 * row, min(size // 8, 64 << 10))
    is_padding = stop == size and stop - start <= size // 8 + _SLACK
    is_experts = len(info.shape) > 2 and _are_whole(runs, size // info.shape[0])
    return is_few_rows or is_padding or is_experts


def _are_whole(runs: list[Run], unit: int) -> bool:
    return all(-start % unit <= _SLACK and stop % unit <= _SLACK for start, stop in runs)


def _zero_runs(version: FileVersion, progress: Progress) -> Iterator[Run]:
    path, size = version.path, version.status.st_size
    empty = np.zeros(size // _STRIDE + 2, np.bool_)  # by stride, between two that are not

    def read(start: int, stop: int) -> bytes:
        return read_range(path, start, min(stop, size) - start, version).tobytes()

    for at in range(0, size - size % _STRIDE, _PIECE):
        count = min(_PIECE, size - at) // _STRIDE
        words = read_range(path, at, count * _STRIDE, version).view(np.uint64).reshape(count, -1)
        likely = np.flatnonzero(words[:, 0] == 0)
        empty[1 + at // _STRIDE + likely] = ~words[likely].any(axis=1)
        progress.advance(words.nbytes)
    for start, stop in (np.flatnonzero(np.diff(empty)).reshape(-1, 2) * _STRIDE).tolist():
        before, after = read(max(start - _STRIDE, 0), start), read(stop, stop + _STRIDE)
        start -= len(before) - len(before.rstrip(b"\0"))
        stop += len(after) - len(after.lstrip(b"\0"))
        if stop - start >= _SHORTEST:
            yield start, stop
