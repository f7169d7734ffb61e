"""The recurrent scans on a GPU, over a pool of states."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from pipeline.kernels.interface import ScanRule, ScanSpec, unpack_state

from .base import Array, GpuBase, Plan, Pool, Slot, buffer_of, norm_arguments, require_sizes
from .device import Argument, Device, Variant, variant

_POOL_STEP = 2  # states
_CONVOLVE, _SET_LENGTHS, _FINISH, _CONVOLVE_ALONE, _ROW_FADES = (
    variant("scan.h", name)
    for name in ("convolve", "set_lengths", "finish_scan", "convolve_alone", "find_row_fades")
)


class ScanKind(NamedTuple):
    """The need for a recurrent layer's kernels."""

    rule: ScanRule
    key_dim: int


@cache
def _advance(key_dim: int, by_row: bool) -> Variant:
    """Small groups, since a model has only a few thousand columns to spread over the device."""
    return variant(
        "scan.h", "advance", f"keys of {key_dim}", THREADS=64, KEY_DIM=key_dim, BY_ROW=int(by_row)
    )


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
        heads, by_row = spec.heads, spec.rule == "kda"
        delta = 2 if by_row else int(spec.rule == "delta")
        values, channels = heads * spec.value_dim, spec.channels
        require_sizes(
            *((rows, tokens * spec.row_width), (spec.conv, spec.taps * channels)),
            *(
                (spec.conv_bias, channels),
                (spec.norm and spec.norm.weight, spec.value_dim if delta else values),
            ),
            *((spec.step_bias, spec.steps), (spec.rate, heads), (spec.skip, heads)),
        )
        if not spec.key_dim:
            out = self._results.array(tokens, channels)
            self._launch(
                _CONVOLVE_ALONE,
                (runs, -(-channels // _CONVOLVE_ALONE.threads)),
                *(rows.buffer, out.buffer, plan.pool.buffer, spec.state_bytes // 4),
                *(
                    plan.numbers.buffer,
                    plan.table_at,
                    channels,
                    spec.taps,
                    int(spec.rule != "conv"),
                ),
                *(spec.conv.buffer, buffer_of(spec.conv_bias)),
            )
            return out
        mixed, gates, out = (self._results.array(tokens, n) for n in (channels, 2 * heads, values))
        layer = (
            *(rows.buffer, mixed.buffer, gates.buffer, out.buffer, plan.pool.buffer),
            *(spec.state_bytes // 4, plan.numbers.buffer, runs, plan.table_at, delta),
            *(heads, spec.key_heads, spec.key_dim, spec.value_dim, spec.taps),
        )

        def launch(kind: Variant, count: int, threads: int, *arguments: Argument) -> None:
            self._launch(kind, (count, -(-threads // kind.threads)), *layer, *arguments)

        weights = spec.conv, spec.conv_bias, spec.step_bias, spec.rate
        launch(_CONVOLVE, tokens, channels, *map(buffer_of, weights))
        if delta:
            launch(_SET_LENGTHS, tokens, 16 * 2 * spec.key_heads)
        fades = self._results.array(tokens, spec.steps) if by_row else None
        if by_row:
            launch(
                _ROW_FADES,
                tokens,
                spec.steps,
                *map(buffer_of, weights[2:]),
                float(spec.least_log),
                buffer_of(fades),
            )
        more = int(spec.tiled), buffer_of(spec.skip), buffer_of(fades)
        launch(_advance(spec.key_dim, by_row), runs, values, *more)
        norms = heads if delta else spec.key_heads
        if spec.norm:
            launch(_FINISH, tokens, 16 * norms, *norm_arguments(spec.norm), int(spec.sigmoid_gate))
        return out
