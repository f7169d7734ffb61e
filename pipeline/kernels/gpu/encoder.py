"""The encoders' ops on a GPU. Attention is the paged kernel's, over pages that last one call."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.kernels.encoder import activation_number, check_segments
from pipeline.kernels.interface import PLAIN_ACTIVATIONS, AttentionSpec, PlainMlp, Run

from .attention import AttentionKind, GpuAttention, PagePool
from .base import Array
from .device import variant
from .rows import GpuRows

_FINISH = variant("rows.h", "activate_and_clamp")
_NO_ACTIVATION, _ANY = len(PLAIN_ACTIVATIONS), float("inf")


class Ungated(NamedTuple):
    """The need for the kernel of plain activations and of clamping."""


class GpuEncoder(GpuAttention, GpuRows):
    """The GPU's ops for encoders."""

    _pools: dict[tuple[int, int], PagePool] | None = None  # by KV heads and their size

    def attend_both_ways(
        self, qkv: Array, spec: AttentionSpec, rotation: Array | None, lengths: Sequence[int]
    ) -> Array:
        check_segments(qkv, spec, rotation, lengths)
        self._check(AttentionKind.of(spec, both_ways=True))
        shape, self._pools = (spec.kv_heads, spec.head_dim), self._pools or {}
        if shape not in self._pools:
            self._pools[shape] = PagePool(self.device, spec, lambda: None)
        pool = self._pools[shape]
        runs = [Run([pool.new() for _ in range(spec.pages_for(n))], 0, n) for n in lengths]
        return self.attend(qkv, spec, rotation, self.plan([runs])[0], both_ways=True)

    def plain_mlp(self, x: Array, mlp: PlainMlp, add_to: Array | None = None) -> Array:
        kind = activation_number(mlp.activation)
        hidden = self._finished(self.linear(x, (mlp.up,), None, mlp.up_bias), kind, -_ANY, _ANY)
        return self.linear(hidden, (mlp.down,), None, mlp.down_bias, add_to)

    def clamped(self, x: Array, low: float, high: float) -> Array:
        return self._finished(x, _NO_ACTIVATION, float(low), float(high))

    def _finished(self, x: Array, activation: int, low: float, high: float) -> Array:
        self._check(Ungated())
        out = self._results.array(*x.shape)
        self._by_value(_FINISH, out, x.buffer, x.shape[1], activation, low, high)
        return out
