"""How a page of keys and values lies in memory, on the CPU and on a GPU: HeadLayout in the C.

A page is given here as its `heads`: `[kv_heads, bytes]`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .interface import PAGE_TOKENS, AttentionSpec, Bytes


def dump_page(spec: AttentionSpec, heads: Bytes, tokens: int) -> bytes:
    records = spec.new_records(tokens)
    for field, cached in _beside(records, spec, heads):
        field[:] = cached
    return records.tobytes()


def load_page(spec: AttentionSpec, heads: Bytes, data: bytes) -> None:
    for field, cached in _beside(spec.read_records(data), spec, heads):
        cached[:] = field


def _beside(
    records: NDArray[np.void], spec: AttentionSpec, heads: Bytes
) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Each part of the records, with a view of where HeadLayout keeps it in the page."""
    rest, pairs = heads, []
    for name, unit in (("values", 16), ("scales", 1)):
        field = records[name]  # [tokens, cached_heads, width]
        width = field.shape[2]
        padded = width + -width % unit
        for first in range(0, spec.cached_heads if width else 0, spec.kv_heads):
            size = PAGE_TOKENS * padded * field.itemsize
            part, rest = rest[:, :size].view(field.dtype), rest[:, size:]
            if first == 0:  # keys
                part = part.reshape(-1, padded, PAGE_TOKENS).transpose(2, 0, 1)
            else:
                part = part.reshape(-1, PAGE_TOKENS, padded).transpose(1, 0, 2)
            pairs.append((field[:, first : first + spec.kv_heads], part[: len(field), :, :width]))
    return pairs
