"""Experts on a GPU. Routes stay there, and all chosen experts run as one grouped product."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.kernels.interface import (
    MAX_EXPERTS,
    MAX_USED,
    ExpertBiases,
    Floats,
    Ids,
    Mlp,
    Routes,
    Routing,
    StoredMatrix,
)

from .base import Array, buffer_of, require_sizes
from .device import variant
from .products import GpuProducts, Matrix, Output, Uses, tile_for

_ROUTE, _SORT_USES, _SUM = (
    variant("experts.h", name) for name in ("route", "sort_uses", "sum_experts")
)


class Routed(NamedTuple):
    """The need for the kernels that route tokens and sum their experts' results."""

    weight_type: str = "Q8_0"  # of the experts with which they are checked


class ExpertSet(NamedTuple):
    """One layer's experts, as a table of where their matrices lie."""

    like: Mlp  # each matrix's `at` is its column in `places`
    places: Array
    biases: ExpertBiases
    held: frozenset[int]


class _Chosen(NamedTuple):
    """The ids of a Routes."""

    on_device: Array
    on_host: list[Ids]  # once they have been there


def _matrices_of(mlp: Mlp) -> tuple[Matrix, Matrix, Matrix]:
    """An up matrix also stands in the place of a missing gate."""
    return mlp.first_matrices[0], mlp.up, mlp.down


class GpuExperts(GpuProducts):
    """The GPU's ops for mixtures of experts."""

    _can_route = False

    def prepare_experts(self, like: Matrix | StoredMatrix) -> None:
        self._check(Routed(like.type))
        self._can_route = True

    def route(self, logits: Array, routing: Routing, counts: Array | None = None) -> Routes:
        count, used, groups = routing.experts, routing.used, routing.groups
        if not (
            0 < routing.groups_used <= groups <= MAX_USED
            and count <= MAX_EXPERTS
            and count % groups == 0
            and 0 < used <= min(MAX_USED, count // groups * routing.groups_used)
        ):
            raise ValueError("this routing is not supported")
        require_sizes(
            (logits, len(logits) * count),
            (counts, logits.size),
            (routing.choice_bias, count),
            (routing.expert_scales, count),
        )
        if not self._can_route:
            self._check(Routed())
        ids, weights = (self._results.array(len(logits), used) for _ in range(2))
        self._launch(
            _ROUTE,
            (len(logits), 1),
            *(logits.buffer, buffer_of(routing.choice_bias), buffer_of(routing.expert_scales)),
            *(buffer_of(counts), count, used, 2 if routing.root_softplus else int(routing.sigmoid)),
            *(int(routing.normalise), float(routing.scale), groups, routing.groups_used),
            *(ids.buffer, weights.buffer),
        )
        return Routes(_Chosen(ids, []), weights)

    def download_ids(self, routes: Routes) -> Ids:
        chosen: _Chosen = routes.ids
        if not chosen.on_host:
            chosen.on_host.append(self._download(chosen.on_device))
        return chosen.on_host[0]

    def upload_routes(self, ids: Ids, weights: Floats) -> Routes:
        ids = np.array(ids, np.int32)
        if ((ids < 0) | (ids >= MAX_EXPERTS)).any() or (np.diff(ids) <= 0).any():
            raise ValueError("a token's experts are out of range or out of order")
        return Routes(_Chosen(self._upload(ids), [ids]), self.upload(weights))

    def expert_set(self, experts: Sequence[Mlp | None], biases: ExpertBiases) -> ExpertSet:
        held = {number: mlp for number, mlp in enumerate(experts) if mlp}
        first, places = next(iter(held.values())), np.full((len(experts), 3), -1, np.int32)
        self.prepare_experts(first.up)
        for number, mlp in held.items():
            for own, usual in zip(_matrices_of(mlp), _matrices_of(first), strict=True):
                if own._replace(at=usual.at) != usual:
                    raise ValueError("a layer's experts must be alike, and lie in one memory")
            places[number] = [matrix.at for matrix in _matrices_of(mlp)]
        gate, up, down = (
            matrix._replace(at=column) for column, matrix in enumerate(_matrices_of(first))
        )
        if first.gate is None:
            biases = biases._replace(gate=biases.up)
        if (gate.rows, gate.columns) != (up.rows, up.columns):
            raise ValueError("the matrices do not make an MLP")
        for bias, matrix in zip(biases, (gate, up, down), strict=True):
            require_sizes((bias, len(experts) * matrix.rows))
        like = Mlp(first.gate and gate, up, down, first.activation)
        return ExpertSet(like, self._upload(places), biases, frozenset(held))

    def mixture(self, x: Array, routes: Routes, only: range | None = None) -> "_Mixture":
        return _Mixture(self, x, routes, range(MAX_EXPERTS) if only is None else only)

    def gated_experts(self, x: Array, experts: ExpertSet, routes: Routes) -> Array:
        return self.mixture(x, routes).gated(experts)

    def sum_experts(self, hidden: Array, experts: ExpertSet, routes: Routes) -> Array:
        nothing = self.upload(np.full((len(routes.weights), experts.like.down.rows), -0.0, "f4"))
        mixture = self.mixture(nothing, routes)  # whose input then only gives the result's shape
        mixture.project(experts, hidden)
        return mixture.finish(nothing)


class _Mixture:
    """A sum over experts in progress. It has a term for each use: a token's choice of an expert."""

    def __init__(self, ops: GpuExperts, x: Array, routes: Routes, only: range) -> None:
        self._ops, self._x, self._routes, self._only = ops, x, routes, only
        self._ids: Array = routes.ids.on_device
        require_sizes((self._ids, len(x) * self._ids.shape[1]), (routes.weights, self._ids.size))
        self._terms = ops._results.array(self._ids.size, x.shape[1])
        self._uses: Uses | None = None
        self._ran: set[int] = set()

    def add(self, experts: ExpertSet) -> None:
        self.project(experts, self.gated(experts))

    def gated(self, experts: ExpertSet) -> Array:
        ops, stack, count = self._ops, experts.like.first_matrices, self._ids.size
        uses, hidden = self._uses_of(experts), ops._hidden(count, experts.like)
        to = Output(hidden, activation=experts.like.activation, biases=experts.biases[:2])
        ops._multiply(stack, ops._input(self._x, stack), count, to, uses)
        return hidden

    def project(self, experts: ExpertSet, hidden: Array) -> None:
        ops, down, count = self._ops, experts.like.down, self._ids.size
        require_sizes((hidden, count * down.columns), (self._terms, count * down.rows))
        uses = self._uses_of(experts)._replace(per_input=1)
        to = Output(self._terms, biases=(experts.biases.down, None))
        ops._multiply((down,), ops._input(hidden, (down,)), count, to, uses)
        self._ran |= experts.held

    def _uses_of(self, experts: ExpertSet) -> Uses:
        if self._uses is None or len(self._uses.places) != len(experts.places):
            self._uses = self._sorted(experts.places)
        return self._uses._replace(places=experts.places)

    def finish(self, add_to: Array) -> Array:
        ops, only, (tokens, width) = self._ops, self._only, self._x.shape
        require_sizes((add_to, self._x.size))
        all_ran = self._uses is not None and len(self._ran) == len(self._uses.places)
        if self._routes.ids.on_host or not all_ran:
            chosen = np.unique(ops.download_ids(self._routes)).tolist()
            if any(expert in only and expert not in self._ran for expert in chosen):
                raise ValueError("a chosen expert is not held")
        add_to.quantised = None
        ops._launch(
            _SUM,
            (tokens, -(-width // _SUM.threads)),
            *(self._terms.buffer, self._ids.buffer, self._routes.weights.buffer),
            *(self._ids.shape[1], width, only.start, only.stop, add_to.buffer),
        )
        return add_to

    def _sorted(self, places: Array) -> Uses:
        ops, (tokens, used), experts = self._ops, self._ids.shape, len(places)
        count, only = tokens * used, range(self._only.start, min(self._only.stop, experts))
        if tokens <= 1:
            return Uses(places, self._ids, None, None, count, used, only)
        tile = tile_for(count / experts)
        most = min(count, count // tile.tokens + experts)
        tiles = ops._results.array(count + 3 * most)
        ops._launch(
            _SORT_USES, (1, 1), self._ids.buffer, count, experts, tile.tokens, most, tiles.buffer
        )
        return Uses(places, self._ids, tile, tiles, most, used, only)
