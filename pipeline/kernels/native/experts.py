"""Experts on the native kernels."""

from collections.abc import Sequence

import numpy as np

from .. import _native
from ..interface import Floats
from ..interface.base import Mlp
from ..interface.experts import ExpertBiases, Routes, Routing
from .base import NativeBase, handles_of


class NativeExperts(NativeBase):
    def route(self, logits: Floats, routing: Routing) -> Routes:
        shape = len(logits), routing.used
        ids, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
        _native.route(self._context, logits, routing, ids, weights)
        return Routes(ids, weights)

    def expert_set(self, experts: Sequence[Mlp], biases: ExpertBiases) -> object:
        return _native.expert_set(tuple(map(handles_of, experts)), biases, experts[0].activation)

    def run_experts(self, x: Floats, experts: object, routes: Routes, add_to: Floats) -> Floats:
        ids, weights = routes
        _native.run_experts(self._context, x, experts, ids.shape[1], ids, weights, add_to)
        return add_to
