"""Causal attention over a paged cache."""

from ...kernels.interface import Array, AttentionSpec, Run
from ..config.attention import AttentionConfig
from ..loader import Loader


class Attention:
    def __init__(self, load: Loader, layer: int, config: AttentionConfig, cache_type: str) -> None:
        at = f"blk.{layer}.attn_"
        hidden, dim = load.config.hidden, config.head_dim
        rows = {"q": config.heads * dim, "k": config.kv_heads * dim, "v": config.kv_heads * dim}
        self.rope = config.rope, dim
        self._ops = load.ops
        self._norm = load.norm(f"{at}norm.weight", hidden)
        self._qkv = tuple(load.matrix(f"{at}{name}.weight", rows[name], hidden) for name in rows)
        self._qkv_bias = load.bias({f"{at}{name}.bias": rows[name] for name in rows})
        self._output = (load.matrix(f"{at}output.weight", hidden, rows["q"]),)
        self._output_bias = load.bias({f"{at}output.bias": hidden})
        self.spec = AttentionSpec(
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=dim,
            scale=config.scale,
            window=config.window,
            cache_type=cache_type,
            q_norm=load.optional_norm(f"{at}q_norm.weight", dim),
            k_norm=load.optional_norm(f"{at}k_norm.weight", dim),
        )

    def forward(self, x: Array, rotation: Array, runs: list[Run], keep: list[int] | None) -> Array:
        """Every row enters the cache. With `keep`, only those rows go on."""
        ops = self._ops
        qkv = ops.linear(x, self._qkv, self._norm, self._qkv_bias)
        mixed = ops.attend(qkv, self.spec, rotation, runs)
        if keep is not None:
            mixed, x = ops.select(mixed, keep), ops.select(x, keep)
        return ops.linear(mixed, self._output, None, self._output_bias, x)
