"""The header of one safetensors file.

The safetensors library maps the whole file, does not tell offsets, and cannot read a header that
is still on the hub. The header is only a length and a JSON object.
"""

import json
import math
from typing import Any

from pipeline.errors import InputError

from .blob import Blob, TensorInfo

_MAX_HEADER = 100_000_000  # the format's own limit
VALUE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1}


def is_safetensors(blob: Blob) -> bool:
    if blob.size < 9:
        return False
    start = blob.read(0, 9)
    return start[8:] == b"{" and int.from_bytes(start[:8], "little") <= _MAX_HEADER


def parse_safetensors(blob: Blob) -> dict[str, TensorInfo]:
    """Where each tensor lies. Raises InputError unless the file is long enough for them all."""
    if not is_safetensors(blob):
        blob.refuse_lfs_pointer()
        raise InputError(f"{blob.label} is not a safetensors file. Download it again.")
    data = 8 + int.from_bytes(blob.read(0, 8), "little")
    blob.require(data)
    text = blob.read(8, data - 8)
    try:
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        tensors = {name: _tensor(entry, data) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{blob.label} has a damaged header. Download it again.") from error
    blob.require(max((tensor.offset + tensor.size for tensor in tensors.values()), default=0))
    return tensors


def _tensor(entry: Any, data: int) -> TensorInfo:
    kind, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
    if any(type(number) is not int or number < 0 for number in (*shape, start, stop - start)):
        raise ValueError("a size is not a whole number")
    if kind in VALUE_BYTES and math.prod(shape) * VALUE_BYTES[kind] != stop - start:
        raise ValueError("a shape and its offsets disagree")
    return TensorInfo(kind, shape, data + start, stop - start)
