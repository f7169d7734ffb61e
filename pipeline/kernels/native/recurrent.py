"""The recurrent scans on the native kernels. A state is one array, laid out as in op_scan.h."""

from typing import NamedTuple

import numpy as np

from pipeline.kernels import _native
from pipeline.kernels.interface import Floats
from pipeline.kernels.interface.recurrent import (
    ScanRun,
    ScanSpec,
    check_runs,
    pack_state,
    unpack_state,
)

from .base import NativeBase

_STRIP = 32  # as in recurrent.h


def _aligned(count: int) -> Floats:
    """Room for `count` values that starts on a cache line."""
    room = np.empty(count + 15, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][:count]


def _parts(spec: ScanSpec, state: Floats) -> tuple[Floats, Floats]:
    """Views of the memories, as `[heads, key_dim, strips, _STRIP]`, and of the history."""
    memory, history = np.split(state, [len(state) - (spec.taps - 1) * spec.channels])
    return memory.reshape(spec.heads, -1, spec.key_dim, _STRIP).swapaxes(1, 2), history


class _ScanPool(NamedTuple):
    spec: ScanSpec

    def new(self) -> Floats:
        state = _aligned(_native.scan_state_size(self.spec))
        state.fill(0)
        return state

    def copy(self, state: Floats) -> Floats:
        copy = _aligned(len(state))
        copy[:] = state
        return copy

    def dump(self, state: Floats) -> bytes:
        spec = self.spec
        memory, history = _parts(spec, state)
        padded = memory.reshape(spec.heads, spec.key_dim, -1)
        return pack_state(padded[..., : spec.value_dim], history)

    def load(self, data: bytes) -> Floats:
        spec, state = self.spec, self.new()
        memory, history = unpack_state(spec, data)
        strips, own_history = _parts(spec, state)
        padded = np.pad(memory, [(0, 0), (0, 0), (0, -spec.value_dim % _STRIP)])
        strips[:], own_history[:] = padded.reshape(strips.shape), history.ravel()
        return state


class NativeRecurrent(NativeBase):
    """The CPU's ops for recurrent layers."""

    def scan_pool(self, spec: ScanSpec) -> _ScanPool:
        return _ScanPool(spec)

    def scan(self, rows: Floats, spec: ScanSpec, plan: list[ScanRun]) -> Floats:
        check_runs(plan, len(rows))
        out = np.empty((len(rows), spec.heads * spec.value_dim), np.float32)
        _native.scan(self._context, rows, spec, plan, out)
        return out
