"""The feed-forward part that every mixture of experts shares."""

from typing import Protocol

from ...kernels.interface import Array
from ...kernels.interface.base import Activation, Mlp
from ...kernels.interface.experts import ExpertBiases, Routes, Routing
from ..config.feed_forward import ExpertsConfig
from ..loader import Loader
from .feed_forward import load_mlp


class ExpertStore(Protocol):
    """Where a layer's routed experts live and run. It holds no state of any sequence."""

    def run(self, h: Array, routes: Routes, add_to: Array) -> Array:
        """As Ops.run_experts."""


class ResidentExperts:
    def __init__(self, load: Loader, layer: int, config: ExpertsConfig) -> None:
        hidden, width, at = load.config.hidden, config.width, f"blk.{layer}.ffn_"
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        gates, ups, downs = (
            load.experts(f"{at}{name}_exps.weight", config.count, *shapes[name]) for name in shapes
        )
        activation = Activation(config.activation, config.clamp)
        experts = [Mlp(*three, activation) for three in zip(gates, ups, downs, strict=True)]
        biases = [load.array(f"{at}{name}_exps.bias") for name in shapes if config.biases]
        self._ops = load.ops
        self._experts = load.ops.expert_set(experts, ExpertBiases(*biases))

    def run(self, h: Array, routes: Routes, add_to: Array) -> Array:
        return self._ops.run_experts(h, self._experts, routes, add_to)


class SharedExpert:
    def __init__(self, load: Loader, layer: int, config: ExpertsConfig) -> None:
        activation = Activation(config.activation, config.clamp)
        self._ops, self._scale = load.ops, config.residual_scale
        self._mlp = load_mlp(load, layer, config.shared_width, activation, "_shexp")
        self._gate = None
        if config.shared_gate:  # which is routing, among one expert
            name = f"blk.{layer}.ffn_gate_inp_shexp.weight"
            self._gate = (load.matrix(name, 1, load.config.hidden, exact=True),)
            self._routing = Routing(1, 1, sigmoid=True, normalise=False, scale=self._scale)
            self._alone = load.ops.expert_set([self._mlp], ExpertBiases())

    def run(self, h: Array, add_to: Array) -> Array:
        ops = self._ops
        if self._gate is None:
            return ops.gated_mlp(h, self._mlp, None, add_to, self._scale)
        routes = ops.route(ops.linear(h, self._gate), self._routing)
        return ops.run_experts(h, self._alone, routes, add_to)


class Experts:
    def __init__(
        self, load: Loader, layer: int, config: ExpertsConfig, store: ExpertStore | None = None
    ) -> None:
        hidden, at = load.config.hidden, f"blk.{layer}."
        self._ops = load.ops
        self._norm = load.norm(f"{at}ffn_norm.weight", hidden)
        self._router = (load.matrix(f"{at}ffn_gate_inp.weight", config.count, hidden, exact=True),)
        self._bias = load.array(f"{at}ffn_gate_inp.bias") if config.router_bias else None
        self._routing = Routing(
            experts=config.count,
            used=config.used,
            sigmoid=config.scoring == "sigmoid",
            normalise=config.normalise,
            scale=config.scale * config.residual_scale,
            groups=config.groups,
            groups_used=config.groups_used,
            choice_bias=load.array(f"{at}exp_probs_b.bias") if config.choice_bias else None,
        )
        self._store = store or ResidentExperts(load, layer, config)
        self._shared = SharedExpert(load, layer, config) if config.shared_width else None

    def forward(self, x: Array) -> Array:
        ops = self._ops
        h = ops.normed(x, self._norm)
        routes = ops.route(ops.linear(h, self._router, None, self._bias), self._routing)
        x = self._store.run(h, routes, x)
        return self._shared.run(h, x) if self._shared else x
