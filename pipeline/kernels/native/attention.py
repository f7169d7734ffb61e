"""Attention on the native kernels."""

import numpy as np

from .. import _native
from ..interface import AttentionSpec, Floats, Run
from .base import NativeBase


class NativeAttention(NativeBase):
    def new_page(self, spec: AttentionSpec) -> bytearray:
        return bytearray(_native.page_bytes(spec))

    def attend(self, qkv: Floats, spec: AttentionSpec, rotation: Floats, runs: list[Run]) -> Floats:
        out = np.empty((len(qkv), spec.heads * spec.head_dim), np.float32)
        _native.attend(self._context, qkv, spec, rotation, runs, out)
        return out
