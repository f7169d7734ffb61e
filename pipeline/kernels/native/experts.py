"""Experts on the native kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.kernels import _native
from pipeline.kernels.interface import Floats
from pipeline.kernels.interface.base import Mlp
from pipeline.kernels.interface.experts import MAX_EXPERTS, ExpertBiases, Ids, Routes, Routing

from .base import NativeBase, handles_of


class NativeExperts(NativeBase):
    """The CPU's ops for mixtures of experts."""

    def prepare_experts(self, like: object) -> None:
        """There is nothing to compile."""

    def route(self, logits: Floats, routing: Routing) -> Routes:
        shape = len(logits), routing.used
        ids, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
        _native.route(self._context, logits, routing, ids, weights)
        return Routes(ids, weights)

    def download_ids(self, routes: Routes) -> Ids:
        return np.asarray(routes.ids)

    def upload_routes(self, ids: Ids, weights: Floats) -> Routes:
        return Routes(ids, self.upload(weights))

    def expert_set(self, experts: Sequence[Mlp | None], biases: ExpertBiases) -> object:
        handles = tuple([expert and handles_of(expert) for expert in experts])
        return _native.expert_set(handles, biases, next(filter(None, experts)).activation)

    def run_experts(
        self, x: Floats, experts: object, routes: Routes, add_to: Floats, only: range | None = None
    ) -> Floats:
        _native.run_experts(self._context, x, experts, _choices(routes, only), add_to)
        return add_to

    def mixture(self, x: Floats, routes: Routes, only: range | None = None) -> "_Mixture":
        return _Mixture(self._context, x, routes, only)


def _choices(routes: Routes, only: range | None) -> tuple[int, Any, Floats, int, int]:
    ids, weights = routes
    first, stop = (0, MAX_EXPERTS) if only is None else (only.start, only.stop)
    return ids.shape[1], ids, weights, first, stop


class _Mixture:
    """A sum over experts in progress. The first experts added decide how `x` is quantised."""

    def __init__(self, context: object, x: Floats, routes: Routes, only: range | None) -> None:
        self._context, self._x, self._choices = context, x, _choices(routes, only)
        self._begun = False

    def add(self, experts: object) -> None:
        if not self._begun:
            _native.begin_mixture(self._context, self._x, experts, self._choices)
            self._begun = True
        _native.add_to_mixture(self._context, experts)

    def finish(self, add_to: Floats) -> Floats:
        _, ids, _, first, stop = self._choices
        if self._begun:
            _native.finish_mixture(self._context, add_to)
        elif ((first <= ids) & (ids < stop)).any():
            raise ValueError("a chosen expert is not held")
        return add_to
