"""Attention on the native kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from ..interface import PAGE_TOKENS, AttentionSpec, Bytes, Floats, Matrix, Run
from .base import NativeBase


class NativeAttention(NativeBase):
    def new_page(self, spec: AttentionSpec) -> bytearray:
        return bytearray(_native.page_bytes(spec))

    def copy_page(self, spec: AttentionSpec, page: bytearray) -> bytearray:
        copy = self.new_page(spec)
        _heads(spec, copy)[:] = _heads(spec, page)
        return copy

    def dump_page(self, spec: AttentionSpec, page: bytearray, tokens: int) -> bytes:
        records = spec.new_records(tokens)
        for field, cached in _beside(records, spec, page):
            field[:] = cached
        return records.tobytes()

    def load_page(self, spec: AttentionSpec, data: bytes) -> bytearray:
        records, page = spec.read_records(data), self.new_page(spec)
        for field, cached in _beside(records, spec, page):
            cached[:] = field
        return page

    def attend(
        self, qkv: Floats, spec: AttentionSpec, rotation: Floats | None, runs: list[Run]
    ) -> Floats:
        out = np.empty((len(qkv), spec.heads * spec.value_dim), np.float32)
        rotary = 0 if rotation is None else rotation.shape[1]
        _native.attend(self._context, qkv, spec, rotation, rotary, runs, out)
        return out

    def attend_latent(
        self,
        q: Floats,
        kv: Floats,
        absorbed: tuple[Matrix, Matrix],
        spec: AttentionSpec,
        rotation: Floats,
        runs: list[Run],
    ) -> Floats:
        (k_b, v_b), heads, turning = absorbed, spec.heads, spec.head_dim - spec.latent
        qkv = np.empty((len(q), heads + 1, spec.head_dim), np.float32)
        _native.linear_by_head(self._context, q, k_b.handle, heads, turning, heads + 1, qkv)
        qkv[:, heads] = kv
        mixed = self.attend(qkv, spec, rotation, runs)
        out = np.empty((len(q), v_b.rows), np.float32)
        _native.linear_by_head(self._context, mixed, v_b.handle, heads, 0, heads, out)
        return out


def _heads(spec: AttentionSpec, page: bytearray) -> Bytes:
    """`[kv_heads, bytes]`. The contents start at an address that is a multiple of 64."""
    if len(page) != _native.page_bytes(spec):
        raise ValueError("a page has the wrong size")
    whole = np.frombuffer(page, np.uint8)
    return whole[-whole.ctypes.data % 64 :][: len(page) - 63].reshape(spec.kv_heads, -1)


def _beside(
    records: NDArray[np.void], spec: AttentionSpec, page: bytearray
) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """Each part of the records, with a view of where HeadLayout keeps it in the page."""
    rest, pairs = _heads(spec, page), []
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
