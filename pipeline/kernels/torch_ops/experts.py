"""Experts in torch, one chosen expert at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.kernels.interface.base import Mlp
from pipeline.kernels.interface.experts import ExpertBiases, Routes, Routing
from pipeline.kernels.torch_ops.base import TorchBase, TorchMatrix, activate
from pipeline.kernels.torch_ops.devices import row_index, to_host


class _ExpertSet(NamedTuple):
    experts: Sequence[Mlp]
    biases: ExpertBiases


class TorchExperts(TorchBase):
    def route(self, logits: Tensor, routing: Routing) -> Routes:
        with self._on_this_thread():
            scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
            merits = scores if routing.choice_bias is None else scores + routing.choice_bias
            if routing.groups_used < routing.groups:
                merits = _in_best_groups(merits, routing)
            ids = merits.topk(routing.used, dim=1).indices.sort(dim=1).values
            weights = scores.gather(1, ids)
            if routing.normalise:
                weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
            spoilt = scores.isnan().any(dim=1, keepdim=True)
            # The ids go to the host, which decides what to launch.
            chosen = to_host(ids.float()).astype(np.int32)
            return Routes(chosen, (weights * routing.scale).masked_fill(spoilt, torch.nan))

    def expert_set(self, experts: Sequence[Mlp], biases: ExpertBiases) -> _ExpertSet:
        return _ExpertSet(experts, biases)

    def run_experts(self, x: Tensor, experts: _ExpertSet, routes: Routes, add_to: Tensor) -> Tensor:
        with self._on_this_thread():
            total, weights = add_to.clone(), routes.weights.flatten()
            for expert in np.unique(routes.ids).tolist():
                slots = np.flatnonzero(routes.ids == expert)
                rows = row_index((slots // routes.ids.shape[1]).tolist(), len(x), x.device)
                weight = weights.index_select(0, row_index(slots.tolist(), len(weights), x.device))
                y = _run_one(experts, expert, x.index_select(0, rows))
                total.index_add_(0, rows, y * weight.unsqueeze(1))
            return total


def _in_best_groups(merits: Tensor, routing: Routing) -> Tensor:
    groups = merits.view(len(merits), routing.groups, routing.experts // routing.groups)
    sums = groups.topk(min(groups.shape[2], 2), dim=2).values.sum(dim=2)
    best = sums.topk(routing.groups_used, dim=1).indices
    dropped = torch.ones_like(sums, dtype=torch.bool).scatter(1, best, False)
    return groups.masked_fill(dropped.unsqueeze(2), -torch.inf).flatten(1)


def _run_one(experts: _ExpertSet, expert: int, x: Tensor) -> Tensor:
    def project(matrix: TorchMatrix, bias: Tensor | None, h: Tensor) -> Tensor:
        return matrix.multiply(h) if bias is None else matrix.multiply(h) + bias[expert]

    mlp, biases = experts.experts[expert], experts.biases
    gate, up = project(mlp.gate, biases.gate, x), project(mlp.up, biases.up, x)
    return project(mlp.down, biases.down, activate(mlp.activation, gate, up))
