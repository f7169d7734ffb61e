"""Multi-head and grouped-query attention."""

import numpy as np

from pipeline.kernels.interface import Array, Chosen, Norm
from pipeline.model.config.attention import AttentionConfig
from pipeline.model.loader import Loader
from pipeline.model.state.layer import KVState, LayerState

from .base import AHEAD, Mixer, Output, StepValues, load_mixer, own_config
from .rope import load_rope


class Attention(Mixer):
    """A layer's causal attention over a paged cache, with its norms and projections."""

    def __init__(self, config: AttentionConfig, load: Loader, layer: int, cache_type: str) -> None:
        ops, at, hidden, dim = load.ops, f"blk.{layer}.attn_", load.config.hidden, config.head_dim
        rows = config.products
        names = [*rows, "k"] if config.keys_are_values and "k" in rows else list(rows)
        self.ropes = [load_rope(load, config.rope, dim)] if config.rope else []
        self._ops, self._rope = ops, self.ropes[0].key if self.ropes else ""
        self._cache = layer if config.source is None else config.source, 0
        self._norm = load.optional_norm(f"{at}norm.weight", hidden)
        matrices = {name: load.matrix(f"{at}{name}.weight", rows[name], hidden) for name in rows}
        self._qkv = tuple(matrices[name] for name in names)
        self._qkv_bias = load.bias({f"{at}{name}.bias": rows[name] for name in rows})
        self._whole_norms = [
            (start, load.norm(f"{at}{name}_norm.weight", rows[name]))
            for name, start in (("q", 0), ("k", rows["q"]))
            if config.whole_norms
        ]
        post_norm = load.optional_norm(f"blk.{layer}.post_attention_norm.weight", hidden)
        width, scale = config.inner(hidden), config.residual_scale
        self.output = Output(load, config, f"{at}output", width, scale, post_norm)

        eps = load.config.norm_eps

        def head_norm(name: str) -> Norm | None:
            return load.optional_norm(f"{at}{name}_norm.weight", dim) if config.head_norms else None

        self.spec = (
            own_config(load, config)
            .spec(cache_type)
            ._replace(
                q_norm=head_norm("q"),
                k_norm=head_norm("k"),
                v_norm=Norm(ops.upload(np.ones(dim, "f4")), eps) if config.value_norm else None,
                sinks=load.array(f"{at}sinks.weight") if config.sinks else None,
            )
        )
        self.pool = ops.page_pool(self.spec) if config.source is None else None
        ops.prepare(self._qkv)

    def new_states(self) -> list[LayerState]:
        return [KVState(self.pool)] if self.pool else []

    def choose(self, x: Array, step: StepValues) -> Chosen | None:
        return None

    def mix(self, x: Array, step: StepValues) -> Array:
        qkv = self._ops.linear(x, self._qkv, self._norm, self._qkv_bias)
        for start, norm in self._whole_norms:
            qkv = self._ops.norm_columns(qkv, start, norm)
        rotation = step.rotations.get(self._rope)
        ahead = step.inputs.get(AHEAD["all"])
        if ahead is None and self.spec.window:
            ahead = step.inputs.get(AHEAD["sliding"])
        plan, chosen = step.plans[self._cache], self.choose(x, step)
        return self._ops.attend(qkv, self.spec, rotation, plan, chosen, ahead=ahead)


load_mixer.register(AttentionConfig, Attention)
