"""The parts of a layer: a mixer, then a feed-forward part. Each adds to the residual stream."""

from typing import NamedTuple

from ..kernels.interface import Array, AttentionSpec, Run
from .loader import Loader
from .state import KVState


class Attention:
    def __init__(self, load: Loader, layer: int, cache_type: str) -> None:
        config, at = load.config, f"blk.{layer}.attn_"
        hidden, dim = config.hidden, config.head_dim
        rows = {"q": config.heads * dim, "k": config.kv_heads * dim, "v": config.kv_heads * dim}
        self._ops = load.ops
        self._norm = load.norm(f"{at}norm.weight", hidden)
        self._qkv = tuple(load.matrix(f"{at}{name}.weight", rows[name], hidden) for name in rows)
        self._qkv_bias = load.bias({f"{at}{name}.bias": rows[name] for name in rows})
        self._output = (load.matrix(f"{at}output.weight", hidden, rows["q"]),)
        self._output_bias = load.bias({f"{at}output.bias": hidden})
        self._spec = AttentionSpec(
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=dim,
            scale=dim**-0.5,
            window=config.windows[layer],
            cache_type=cache_type,
            q_norm=load.optional_norm(f"{at}q_norm.weight", dim),
            k_norm=load.optional_norm(f"{at}k_norm.weight", dim),
        )

    def new_state(self) -> KVState:
        return KVState(self._ops, self._spec)

    def forward(self, x: Array, rotation: Array, runs: list[Run], keep: list[int] | None) -> Array:
        """Every row enters the cache. With `keep`, only those rows go on."""
        ops = self._ops
        qkv = ops.linear(x, self._qkv, self._norm, self._qkv_bias)
        mixed = ops.attend(qkv, self._spec, rotation, runs)
        if keep is not None:
            mixed, x = ops.select(mixed, keep), ops.select(x, keep)
        return ops.linear(mixed, self._output, None, self._output_bias, x)


class GatedMlp:
    def __init__(self, load: Loader, layer: int) -> None:
        hidden, inner, at = load.config.hidden, load.config.feed_forward, f"blk.{layer}.ffn_"
        self._ops = load.ops
        self._norm = load.norm(f"{at}norm.weight", hidden)
        self._gate = load.matrix(f"{at}gate.weight", inner, hidden)
        self._up = load.matrix(f"{at}up.weight", inner, hidden)
        self._down = load.matrix(f"{at}down.weight", hidden, inner)

    def forward(self, x: Array) -> Array:
        return self._ops.gated_mlp(x, self._norm, self._gate, self._up, self._down)


class Block(NamedTuple):
    mixer: Attention
    feed_forward: GatedMlp
