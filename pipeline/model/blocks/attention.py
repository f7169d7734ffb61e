"""Causal attention over a paged cache."""

from pipeline.kernels.interface import Array, AttentionSpec, Plan, Rows
from pipeline.model.config.attention import AttentionConfig
from pipeline.model.loader import Loader
from pipeline.model.rope import load_rope


class Attention:
    """A layer's causal attention, with its norms and projections."""

    def __init__(self, load: Loader, layer: int, config: AttentionConfig, cache_type: str) -> None:
        at = f"blk.{layer}.attn_"
        hidden, dim = load.config.hidden, config.head_dim
        rows = {"q": config.heads * dim, "k": config.kv_heads * dim, "v": config.kv_heads * dim}
        width = rows["q"]
        rows["q"] *= 1 + config.gated
        self.rope = load_rope(load, config.rope, dim) if config.rope else None
        self._ops = load.ops
        self._norm = load.norm(f"{at}norm.weight", hidden)
        self._qkv = tuple(load.matrix(f"{at}{name}.weight", rows[name], hidden) for name in rows)
        self._qkv_bias = load.bias({f"{at}{name}.bias": rows[name] for name in rows})
        self._output = (load.matrix(f"{at}output.weight", hidden, width),)
        self._output_bias = load.bias({f"{at}output.bias": hidden})
        self._post_norm = load.optional_norm(f"blk.{layer}.post_attention_norm.weight", hidden)
        self._residual_scale = config.residual_scale
        self.spec = AttentionSpec(
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=dim,
            scale=config.scale,
            window=config.window,
            cache_type=cache_type,
            q_norm=load.optional_norm(f"{at}q_norm.weight", dim),
            k_norm=load.optional_norm(f"{at}k_norm.weight", dim),
            sinks=load.array(f"{at}sinks.weight") if config.sinks else None,
            gated=config.gated,
        )
        self.pool = load.ops.page_pool(self.spec)
        load.ops.prepare(self._qkv, self._output)

    def forward(self, x: Array, rotation: Array | None, plan: Plan, keep: Rows | None) -> Array:
        """Every row enters the cache. With `keep`, only those rows go on."""
        ops = self._ops
        qkv = ops.linear(x, self._qkv, self._norm, self._qkv_bias)
        mixed = ops.attend(qkv, self.spec, rotation, plan)
        if keep is not None:
            mixed, x = ops.select(mixed, keep), ops.select(x, keep)
        if self._post_norm:
            result = ops.linear(mixed, self._output, None, self._output_bias)
            return ops.add_normed(x, result, self._post_norm)
        return ops.linear(
            mixed, self._output, None, self._output_bias, x, scale=self._residual_scale
        )
