"""Attention on the native kernels."""

from typing import NamedTuple

import numpy as np

from pipeline.kernels import _native
from pipeline.kernels.interface import AttentionSpec, Bytes, Floats, Matrix, Run
from pipeline.kernels.page_layout import dump_page, load_page

from .base import NativeBase


class _PagePool(NamedTuple):
    """One layer's KV pages. Each is allocated alone, so the system gets back what is freed."""

    spec: AttentionSpec

    def new(self) -> bytearray:
        return bytearray(_native.page_bytes(self.spec))

    def copy(self, page: bytearray) -> bytearray:
        copy = self.new()
        _heads(self.spec, copy)[:] = _heads(self.spec, page)
        return copy

    def dump(self, page: bytearray, tokens: int) -> bytes:
        return dump_page(self.spec, _heads(self.spec, page), tokens)

    def load(self, data: bytes) -> bytearray:
        page = self.new()
        load_page(self.spec, _heads(self.spec, page), data)
        return page


class NativeAttention(NativeBase):
    """The CPU's attention ops."""

    def page_pool(self, spec: AttentionSpec) -> _PagePool:
        return _PagePool(spec)

    def attend(
        self, qkv: Floats, spec: AttentionSpec, rotation: Floats | None, plan: list[Run]
    ) -> Floats:
        out = np.empty((len(qkv), spec.heads * spec.value_dim), np.float32)
        rotary = 0 if rotation is None else rotation.shape[1]
        _native.attend(self._context, qkv, spec, rotation, rotary, plan, out)
        return out

    def attend_latent(
        self,
        q: Floats,
        kv: Floats,
        absorbed: tuple[Matrix, Matrix],
        spec: AttentionSpec,
        rotation: Floats,
        plan: list[Run],
    ) -> Floats:
        (k_b, v_b), heads, turning = absorbed, spec.heads, spec.head_dim - spec.latent
        qkv = np.empty((len(q), heads + 1, spec.head_dim), np.float32)
        _native.linear_by_head(self._context, q, k_b.handle, heads, turning, heads + 1, qkv)
        qkv[:, heads] = kv
        mixed = self.attend(qkv, spec, rotation, plan)
        out = np.empty((len(q), v_b.rows), np.float32)
        _native.linear_by_head(self._context, mixed, v_b.handle, heads, 0, heads, out)
        return out


def _heads(spec: AttentionSpec, page: bytearray) -> Bytes:
    """`[kv_heads, bytes]`. The contents start at an address that is a multiple of 64."""
    if len(page) != _native.page_bytes(spec):
        raise ValueError("a page has the wrong size")
    whole = np.frombuffer(page, np.uint8)
    return whole[-whole.ctypes.data % 64 :][: len(page) - 63].reshape(spec.kv_heads, -1)
