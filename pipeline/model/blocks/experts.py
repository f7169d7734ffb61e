"""A mixture of experts as a layer's feed-forward part."""

from collections.abc import Generator
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import NDArray

from pipeline.batch import Batch
from pipeline.errors import InputError
from pipeline.kernels.interface import (
    Activation,
    Array,
    ExpertBiases,
    Floats,
    Norm,
    Part,
    Routes,
    Routing,
)
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.experts import (
    ExpertStore,
    ResidentExperts,
    SharedStore,
    SlicedExperts,
    StoreMaker,
)
from pipeline.model.loader import Loader
from pipeline.model.slices import row_edges

from .base import FeedForward, Input, Steps, StepValues, load_feed_forward
from .mlp import load_mlp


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
            load.ops.prepare_experts(self._mlp.up)
            self._routing = Routing(1, 1, sigmoid=True, normalise=False, scale=self._scale)
            self._alone = load.ops.expert_set([self._mlp], ExpertBiases())

    def run(self, h: Array, add_to: Array | None) -> Array:
        """`add_to` may be None only if there is no gate."""
        ops = self._ops
        if self._gate is None:
            return ops.gated_mlp(h, self._mlp, None, add_to, self._scale)
        return ops.run_experts(h, self._alone, self._route(h), add_to)

    def gated(self, h: Array) -> Array:
        return self._ops.gated(h, self._mlp, None)

    def project(self, h: Array, hidden: Array) -> Array:
        """What `run` would add, from all the hidden values."""
        if self._gate is None:
            return self._ops.linear(hidden, (self._mlp.down,), scale=self._scale)
        return self._ops.sum_experts(hidden, self._alone, self._route(h))

    def _route(self, h: Array) -> Routes:
        assert self._gate
        return self._ops.route(self._ops.linear(h, self._gate), self._routing)


def _counts(table: NDArray[np.int16], experts: int, batch: Batch, x: Floats) -> Floats:
    """How often the table names each expert for each token."""
    counts = np.zeros((len(batch.ids), experts), np.float32)
    np.add.at(counts, (np.arange(len(counts))[:, None], table[list(batch.ids)]), 1)
    return counts


class Router:
    """Chooses each token's experts, and their weights."""

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig) -> None:
        hidden, at = load.config.hidden, f"blk.{layer}."
        self._ops = load.ops
        self._norm = load.optional_norm(f"{at}ffn_norm.weight", hidden)
        if config.own_norms:
            weight = load.floats(f"{at}ffn_gate_inp.scale") * np.float32(hidden**-0.5)
            self._norm = Norm(load.ops.upload(weight), load.config.norm_eps)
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
            expert_scales=load.array(f"{at}ffn_expert_scales") if config.own_norms else None,
            root_softplus=config.scoring == "root_softplus",
        )
        self.inputs: dict[str, Input] = {}
        if config.by_token:
            table = load.floats(f"{at}ffn_token_experts")
            if not (table.min() >= 0 and table.max() < config.count and (table % 1 == 0).all()):
                raise InputError(
                    f"Layer {layer} routes to an expert that it lacks. Download the model again."
                )
            self.inputs[f"{at}experts"] = partial(_counts, table.astype(np.int16), config.count)

    def normed(self, x: Array) -> Array:
        return self._ops.normed(x, self._norm) if self._norm else x

    def route(self, h: Array, step: StepValues | None = None) -> Routes:
        logits = self._ops.linear(h, self._matrix, None, self._bias)
        counts = [step.inputs[name] for name in self.inputs if step]
        return self._ops.route(logits, self._routing, *counts)

    def route_residual(self, x: Array) -> Routes:
        """From the residual stream. As it is some way before this layer, that gives a guess."""
        return self.route(self.normed(x))


class Experts(FeedForward):
    """A mixture of experts: a router, a store of routed experts, and perhaps a shared expert."""

    tile_rows = 512

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig, store: ExpertStore) -> None:
        self._ops = load.ops
        self._router = Router(load, layer, config)
        self._store, self.inputs = store, self._router.inputs
        self.stays_on_device = isinstance(store, ResidentExperts | SharedStore)
        self.replays = store.replays if isinstance(store, SharedStore) else None
        # A store guesses from what its layer adds to, which must then be the residual stream.
        if not (config.latent or config.own_norms or load.config.streams > 1):
            store.foresee(self._router.route_residual)
        self._shared = SharedExpert(load, layer, config) if config.shared_width else None
        if load.share and (own := load.slice(config)):
            self._edges = row_edges(load.config.hidden, load.share)
            self._hidden = [
                Part(
                    None, edges, is_rounded=load.is_quantised(f"blk.{layer}.ffn_down_{kind}.weight")
                )
                for kind, edges in (("exps", own.inner), ("shexp", own.shared))
                if edges
            ]

    def forward(self, x: Array, add_to: Array, step: StepValues) -> Array:
        h = self._router.normed(x)
        y = self._store.run(h, self._router.route(h, step), add_to)
        return self._shared.run(h, y) if self._shared else y

    def forward_in_group(self, x: Array, add_to: Array, step: StepValues) -> Steps:
        h = self._router.normed(x)
        own = yield from self._own_columns(h, self._router.route(h, step), h)
        return (yield [Part(one, self._edges, add_to=add_to) for one in own])[-1]

    def _own_columns(
        self, routed_input: Array, routes: Routes, shared_input: Array
    ) -> Generator[list[Part], list[Array], list[Array]]:
        """Of the routed experts' sum, and of the shared one's result, which travel together."""
        store, shared = cast(SlicedExperts, self._store), self._shared
        own = [store.gated(routed_input, routes), *([shared.gated(shared_input)] if shared else [])]
        hidden = yield [part._replace(own=one) for part, one in zip(self._hidden, own, strict=True)]
        routed = store.project(hidden[0], routes)
        return [routed, *([shared.project(shared_input, hidden[1])] if shared else [])]

    def _routed_alone(self, h: Array, routes: Routes) -> Array:
        """The routed experts' sum, added to zeros."""
        return self._store.run(h, routes, self._ops.combine(h, None, "sum", 0.0))


class LatentExperts(Experts):
    """The routed experts work between two projections, on shorter rows."""

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig, store: ExpertStore) -> None:
        super().__init__(load, layer, config, store)
        at, hidden = f"blk.{layer}.ffn_latent_", load.config.hidden
        self._down = (load.matrix(f"{at}down.weight", config.latent, hidden),)
        self._up = (load.matrix(f"{at}up.weight", hidden, config.latent),)
        load.ops.prepare(self._down, self._up)
        if load.share:
            self._latent_edges = row_edges(config.latent, load.share)

    def forward(self, x: Array, add_to: Array, step: StepValues) -> Array:
        ops = self._ops
        h = self._router.normed(x)
        routed = self._routed_alone(ops.linear(h, self._down), self._router.route(h))
        if self._shared:
            add_to = self._shared.run(h, add_to)
        return ops.linear(routed, self._up, add_to=add_to)

    def forward_in_group(self, x: Array, add_to: Array, step: StepValues) -> Steps:
        ops = self._ops
        h = self._router.normed(x)
        latent = ops.linear(h, self._down)
        routed, *shared = yield from self._own_columns(latent, self._router.route(h), h)
        parts = [Part(one, self._edges, add_to=add_to) for one in shared]
        routed, *summed = yield [Part(routed, self._latent_edges), *parts]
        return ops.linear(routed, self._up, add_to=summed[0] if summed else add_to)


class NormedExperts(Experts):
    """Gemma 4's: the routed experts and the shared one are each between norms of their own."""

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig, store: ExpertStore) -> None:
        super().__init__(load, layer, config, store)

        def norms(*names: str) -> list[Norm]:
            return [load.norm(f"blk.{layer}.{name}.weight", load.config.hidden) for name in names]

        self._before = norms("pre_ffw_norm_2", "ffn_norm")  # the routed experts, the shared one
        self._after = norms("post_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm")  # and their sum

    def forward(self, x: Array, add_to: Array, step: StepValues) -> Array:
        assert self._shared
        routed, shared = (self._ops.normed(x, norm) for norm in self._before)
        routed = self._routed_alone(routed, self._router.route_residual(x))
        return self._add(add_to, routed, self._shared.run(shared, None))

    def forward_in_group(self, x: Array, add_to: Array, step: StepValues) -> Steps:
        routed, shared = (self._ops.normed(x, norm) for norm in self._before)
        own = yield from self._own_columns(routed, self._router.route_residual(x), shared)
        return self._add(add_to, *(yield [Part(one, self._edges) for one in own]))

    def _add(self, add_to: Array, routed: Array, shared: Array) -> Array:
        ops, (after_routed, after_shared, after_both) = self._ops, self._after
        both = ops.add_normed(ops.normed(shared, after_shared), routed, after_routed)
        return ops.add_normed(add_to, both, after_both)


@load_feed_forward.register
def _load(config: ExpertsConfig, load: Loader, layer: int, stores: StoreMaker) -> FeedForward:
    kind = NormedExperts if config.own_norms else LatentExperts if config.latent else Experts
    return kind(load, layer, config, stores(load, layer, config))
