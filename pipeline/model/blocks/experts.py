"""The feed-forward part that every mixture of experts shares."""

from pipeline.kernels.interface import Array
from pipeline.kernels.interface.base import Activation
from pipeline.kernels.interface.experts import ExpertBiases, Routes, Routing
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.experts import ExpertStore, ResidentExperts
from pipeline.model.loader import Loader

from .feed_forward import load_mlp


class SharedExpert:
    """The MLP that every token uses beside its routed experts, perhaps behind a gate."""

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig) -> None:
        activation = Activation(config.activation, config.clamp)
        self._ops, self._scale = load.ops, config.residual_scale
        self._mlp = load_mlp(load, layer, config.shared_width, activation, "_shexp")
        self._gate = None
        if config.shared_gate:  # which is routing, among one expert
            name = f"blk.{layer}.ffn_gate_inp_shexp.weight"
            self._gate = (load.matrix(name, 1, load.config.hidden, exact=True),)
            load.ops.prepare(self._gate)
            load.ops.prepare_experts(self._mlp.gate)
            self._routing = Routing(1, 1, sigmoid=True, normalise=False, scale=self._scale)
            self._alone = load.ops.expert_set([self._mlp], ExpertBiases())

    def run(self, h: Array, add_to: Array) -> Array:
        ops = self._ops
        if self._gate is None:
            return ops.gated_mlp(h, self._mlp, None, add_to, self._scale)
        routes = ops.route(ops.linear(h, self._gate), self._routing)
        return ops.run_experts(h, self._alone, routes, add_to)


class Router:
    """Chooses each token's experts, and their weights."""

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig) -> None:
        hidden, at = load.config.hidden, f"blk.{layer}."
        self._ops = load.ops
        self.norm = load.norm(f"{at}ffn_norm.weight", hidden)
        self._matrix = (load.matrix(f"{at}ffn_gate_inp.weight", config.count, hidden, exact=True),)
        load.ops.prepare(self._matrix)
        load.ops.prepare_experts(self._matrix[0])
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

    def route(self, h: Array) -> Routes:
        return self._ops.route(self._ops.linear(h, self._matrix, None, self._bias), self._routing)

    def guess(self, x: Array) -> Routes:
        """From the residual stream as it is some way before this layer."""
        return self.route(self._ops.normed(x, self.norm))


class Experts:
    """A mixture of experts: a router, a store of routed experts, and perhaps a shared expert."""

    def __init__(
        self, load: Loader, layer: int, config: ExpertsConfig, store: ExpertStore | None = None
    ) -> None:
        self._ops = load.ops
        self._router = Router(load, layer, config)
        self._store = store or ResidentExperts(load, layer, config)
        self.stays_on_device = isinstance(self._store, ResidentExperts)
        self._store.foresee(self._router.guess)
        self._shared = SharedExpert(load, layer, config) if config.shared_width else None

    def forward(self, x: Array) -> Array:
        h = self._ops.normed(x, self._router.norm)
        x = self._store.run(h, self._router.route(h), x)
        return self._shared.run(h, x) if self._shared else x
