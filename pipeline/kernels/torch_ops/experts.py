"""Experts in torch, one chosen expert at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import softplus

from pipeline.kernels.interface import MAX_EXPERTS, ExpertBiases, Mlp, Routes, Routing

from .base import TorchBase, activate
from .devices import row_index, to_device, to_host
from .matrices import TorchMatrix


class _ExpertSet(NamedTuple):
    experts: Sequence[Mlp | None]
    biases: ExpertBiases


class TorchExperts(TorchBase):
    """The ops for mixtures of experts in torch."""

    def route(self, logits: Tensor, routing: Routing, counts: Tensor | None = None) -> Routes:
        with self.on_this_thread():
            scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
            if routing.root_softplus:
                scores = softplus(logits).sqrt()
            merits = scores if routing.choice_bias is None else scores + routing.choice_bias
            if counts is not None:
                merits, scores = counts, scores * counts
            if routing.groups_used < routing.groups:
                merits = _in_best_groups(merits, routing)
            ids = merits.topk(routing.used, dim=1).indices.sort(dim=1).values
            weights = scores.gather(1, ids)
            if routing.normalise:
                weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
            spoilt = scores.isnan().any(dim=1, keepdim=True)
            # The ids go to the host, which decides what to launch.
            chosen = to_host(ids.float()).astype(np.int32)
            weights = weights * routing.scale
            if routing.expert_scales is not None:
                weights = weights * routing.expert_scales[ids]
            return Routes(chosen, weights.masked_fill(spoilt, torch.nan))

    def expert_set(self, experts: Sequence[Mlp | None], biases: ExpertBiases) -> _ExpertSet:
        return _ExpertSet(experts, biases)

    def mixture(self, x: Tensor, routes: Routes, only: range | None = None) -> "_Mixture":
        return _Mixture(self, x, routes, range(MAX_EXPERTS) if only is None else only)

    def gated_experts(self, x: Tensor, experts: _ExpertSet, routes: Routes) -> Tensor:
        with self.on_this_thread():
            hidden = x.new_empty((routes.ids.size, next(filter(None, experts.experts)).up.rows))
            for expert in np.unique(routes.ids).tolist():
                uses = _uses_of(expert, routes, x.device)
                rows = x.index_select(0, uses // routes.ids.shape[1])
                hidden.index_copy_(0, uses, _gated(experts, expert, rows))
            return hidden

    def sum_experts(self, hidden: Tensor, experts: _ExpertSet, routes: Routes) -> Tensor:
        with self.on_this_thread():
            width = next(filter(None, experts.experts)).down.rows
            nothing = hidden.new_full((len(routes.ids), width), -0.0)
        mixture = self.mixture(nothing, routes)  # whose input then only gives the result's shape
        mixture.add(experts, hidden)
        return mixture.finish(nothing)


class _Mixture:
    """A sum over experts in progress, with a term for each token's use of each expert. The term
    of an expert that is left out is -0.0, which changes no sum."""

    def __init__(self, ops: TorchBase, x: Tensor, routes: Routes, only: range) -> None:
        self._ops, self._x, self._routes = ops, x, routes
        ids = routes.ids
        if ((ids < 0) | (ids >= MAX_EXPERTS)).any() or (np.diff(ids) <= 0).any():
            raise ValueError("a token's experts are out of range or out of order")
        self._due = {expert for expert in np.unique(ids).tolist() if expert in only}
        with ops.on_this_thread():
            self._terms = x.new_full((ids.size, x.shape[1]), -0.0)

    def add(self, experts: _ExpertSet, hidden: Tensor | None = None) -> None:
        """`hidden` is the result of the first halves, if they have run."""
        x, (ids, weights) = self._x, self._routes
        with self._ops.on_this_thread():
            for expert in sorted(self._due):
                if expert >= len(experts.experts) or not (mlp := experts.experts[expert]):
                    continue
                uses = _uses_of(expert, self._routes, x.device)
                if hidden is None:
                    inner = _gated(experts, expert, x.index_select(0, uses // ids.shape[1]))
                else:
                    inner = hidden.index_select(0, uses)
                y = _project(mlp.down, experts.biases.down, expert, inner)
                self._terms.index_copy_(0, uses, y * weights.view(-1, 1).index_select(0, uses))
                self._due.remove(expert)

    def finish(self, add_to: Tensor) -> Tensor:
        if self._due:
            raise ValueError("a chosen expert is not held")
        terms, (tokens, used) = self._terms, self._routes.ids.shape
        with self._ops.on_this_thread():
            for level in _tree_levels(self._routes.ids):
                lower, upper = to_device(level, terms.device)
                terms.index_copy_(0, lower, terms[lower] + terms[upper])
            return add_to + terms.view(tokens, used, terms.shape[1])[:, 0]


def _tree_levels(ids: NDArray[np.int32]) -> Iterator[NDArray[np.int64]]:
    """From the leaves up, `[2, sums]`: the uses that hold two halves. The first takes their sum."""
    nodes = (np.arange(len(ids))[:, None] * MAX_EXPERTS + ids).ravel()  # tokens never meet
    uses = np.arange(ids.size)
    while len(uses) > len(ids):
        nodes = nodes >> 1
        lower = np.flatnonzero(nodes[1:] == nodes[:-1])
        if lower.size:
            yield np.stack([uses[lower], uses[lower + 1]])
            nodes, uses = np.delete(nodes, lower + 1), np.delete(uses, lower + 1)


def _in_best_groups(merits: Tensor, routing: Routing) -> Tensor:
    groups = merits.view(len(merits), routing.groups, routing.experts // routing.groups)
    sums = groups.topk(min(groups.shape[2], 2), dim=2).values.sum(dim=2)
    best = sums.topk(routing.groups_used, dim=1).indices
    dropped = torch.ones_like(sums, dtype=torch.bool).scatter(1, best, False)
    return groups.masked_fill(dropped.unsqueeze(2), -torch.inf).flatten(1)


def _uses_of(expert: int, routes: Routes, device: torch.device) -> Tensor:
    return row_index(np.flatnonzero(routes.ids == expert).tolist(), routes.ids.size, device)


def _project(matrix: TorchMatrix, bias: Tensor | None, expert: int, h: Tensor) -> Tensor:
    return matrix.multiply(h) if bias is None else matrix.multiply(h) + bias[expert]


def _gated(experts: _ExpertSet, expert: int, x: Tensor) -> Tensor:
    if not (mlp := experts.experts[expert]):
        raise ValueError("a chosen expert is not held")
    *gates, up = mlp.first_matrices
    gate = _project(gates[0], experts.biases.gate, expert, x) if gates else None
    return activate(mlp.activation, gate, _project(up, experts.biases.up, expert, x))
