"""Multi-head latent attention, on its compact cache.

A head's key is `k_b.T @ latent` and its value `v_b @ latent`. Neither is ever made: k_b goes onto
the query and v_b onto the result, so that all heads attend to the cached latents themselves.
"""

from pipeline.kernels.interface import Array, AttentionSpec, Matrix, Norm, Plan, Rows
from pipeline.model.config.attention import LatentConfig
from pipeline.model.loader import Loader
from pipeline.model.rope import load_rope


class LatentAttention:
    """A layer's attention whose keys and values come from one cached vector a token."""

    def __init__(self, load: Loader, layer: int, config: LatentConfig, cache_type: str) -> None:
        at, hidden = f"blk.{layer}.attn_", load.config.hidden
        heads, rank = config.heads, config.kv_rank

        def product(name: str, rows: int, columns: int) -> tuple[tuple[Matrix], Array | None]:
            matrix = load.matrix(f"{at}{name}.weight", rows, columns)
            return (matrix,), load.bias({f"{at}{name}.bias": rows})

        def inner_norm(name: str) -> Norm:
            return Norm(load.array(f"{at}{name}.weight"), config.norm_eps)

        self.rope = load_rope(load, config.rope, config.rope_dim)
        self._ops = load.ops
        self._norm = load.norm(f"{at}norm.weight", hidden)
        q_rows = heads * (config.plain_dim + config.rope_dim)
        if config.q_rank:
            self._q_steps = [
                (self._norm, *product("q_a", config.q_rank, hidden)),
                (inner_norm("q_a_norm"), *product("q_b", q_rows, config.q_rank)),
            ]
        else:
            self._q_steps = [(self._norm, *product("q", q_rows, hidden))]
        self._kv, self._kv_bias = product("kv_a_mqa", rank + config.rope_dim, hidden)
        self._absorbed = (
            load.matrix(f"{at}k_b.weight", heads * rank, config.plain_dim, sensitive=True),
            load.matrix(f"{at}v_b.weight", heads * config.value_dim, rank, sensitive=True),
        )
        self._output, self._output_bias = product("output", hidden, heads * config.value_dim)
        self.spec = AttentionSpec(
            heads=heads,
            kv_heads=1,
            head_dim=rank + config.rope_dim,
            scale=config.scale,
            window=config.window,
            cache_type=cache_type,
            k_norm=inner_norm("kv_a_norm"),
            latent=rank,
        )
        self.pool = load.ops.page_pool(self.spec)
        load.ops.prepare(
            *(matrix for _, matrix, _ in self._q_steps),
            self._kv,
            *zip(self._absorbed),
            self._output,
        )

    def forward(self, x: Array, rotation: Array | None, plan: Plan, keep: Rows | None) -> Array:
        """Every row enters the cache. With `keep`, only those rows go on."""
        ops, q = self._ops, x
        for norm, matrix, bias in self._q_steps:
            q = ops.linear(q, matrix, norm, bias)
        kv = ops.linear(x, self._kv, self._norm, self._kv_bias)
        mixed = ops.attend_latent(q, kv, self._absorbed, self.spec, rotation, plan)
        if keep is not None:
            mixed, x = ops.select(mixed, keep), ops.select(x, keep)
        return ops.linear(mixed, self._output, None, self._output_bias, x)
