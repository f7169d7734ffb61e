"""The recurrent scans on a GPU, over a pool of states."""

from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from pipeline.kernels.interface import ScanSpec, unpack_state

from .base import Array, GpuBase, Plan, Pool, Slot, buffer_of, norm_arguments, require_sizes
from .device import Argument, Device, Variant, variant

_POOL_STEP = 2  # states
_CONVOLVE, _SET_LENGTHS, _FINISH, _GATED_CONVOLVE = (
    variant("scan.h", name) for name in ("convolve", "set_lengths", "finish_scan", "gated_convolve")
)


class ScanKind(NamedTuple):
    """The need for a recurrent layer's kernels."""

    rule: Literal["delta", "mamba", "conv"]
    key_dim: int


@cache
def _advance(key_dim: int) -> Variant:
    """Small groups, since a model has only a few thousand columns to spread over the device."""
    return variant("scan.h", "advance", f"keys of {key_dim}", THREADS=64, KEY_DIM=key_dim)


class ScanPool(Pool):
    """One layer's recurrent states on a GPU."""

    def __init__(self, device: Device, spec: ScanSpec, moved: Callable[[], None]) -> None:
        super().__init__(device, spec.state_bytes, _POOL_STEP, moved)
        self.spec = spec

    def new(self) -> Slot:
        state = super().new()
        self._device.zero(self.buffer, state * self._slot_bytes, self._slot_bytes)
        return state

    def dump(self, state: Slot) -> bytes:
        return self._device.read(self.buffer, state * self._slot_bytes, self._slot_bytes).tobytes()

    def load(self, data: bytes) -> Slot:
        unpack_state(self.spec, data)  # which checks its size
        state = super().new()
        self._device.write(self.buffer, state * self._slot_bytes, np.frombuffer(data, np.uint8))
        return state


class GpuRecurrent(GpuBase):
    """The GPU's ops for recurrent layers."""

    def scan_pool(self, spec: ScanSpec) -> ScanPool:
        self._check(ScanKind(spec.rule, spec.key_dim))
        return ScanPool(self.device, spec, self._forget_steps)

    def scan(self, rows: Array, spec: ScanSpec, plan: Plan) -> Array:
        tokens, runs = plan.shape.tokens, plan.shape.runs
        heads, delta = spec.heads, spec.rule == "delta"
        values, channels = heads * spec.value_dim, spec.channels
        require_sizes(
            *((rows, tokens * spec.row_width), (spec.conv, spec.taps * channels)),
            *(
                (spec.conv_bias, channels),
                (spec.norm and spec.norm.weight, spec.value_dim if delta else values),
            ),
            *((each, heads) for each in (spec.step_bias, spec.rate, spec.skip)),
        )
        if spec.rule == "conv":
            out = self._results.array(tokens, channels)
            self._launch(
                _GATED_CONVOLVE,
                (runs, -(-channels // _GATED_CONVOLVE.threads)),
                *(rows.buffer, out.buffer, plan.pool.buffer, spec.state_bytes // 4),
                *(plan.numbers.buffer, plan.table_at, channels, spec.taps),
                *(spec.conv.buffer, buffer_of(spec.conv_bias)),
            )
            return out
        mixed, gates, out = (self._results.array(tokens, n) for n in (channels, 2 * heads, values))
        layer = (
            *(rows.buffer, mixed.buffer, gates.buffer, out.buffer, plan.pool.buffer),
            *(spec.state_bytes // 4, plan.numbers.buffer, runs, plan.table_at, int(delta)),
            *(heads, spec.key_heads, spec.key_dim, spec.value_dim, spec.taps),
        )

        def launch(kind: Variant, count: int, threads: int, *arguments: Argument) -> None:
            self._launch(kind, (count, -(-threads // kind.threads)), *layer, *arguments)

        weights = spec.conv, spec.conv_bias, spec.step_bias, spec.rate
        launch(_CONVOLVE, tokens, channels, *map(buffer_of, weights))
        if delta:
            launch(_SET_LENGTHS, tokens, 16 * 2 * spec.key_heads)
        launch(_advance(spec.key_dim), runs, values, int(spec.tiled), buffer_of(spec.skip))
        norms = heads if delta else spec.key_heads
        if spec.norm:
            launch(_FINISH, tokens, 16 * norms, *norm_arguments(spec.norm))
        return out
