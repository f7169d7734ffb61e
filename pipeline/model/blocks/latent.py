"""Multi-head latent attention."""

from pipeline.kernels.interface import Array, Choice, Matrix, Norm, Plan
from pipeline.model.config.attention import IndexerConfig, LatentConfig
from pipeline.model.loader import Loader
from pipeline.model.state.layer import KVState, LayerState

from .base import Mixer, Output, StepValues, load_mixer, own_config
from .rope import load_rope

_INDEXER_EPS = 1e-6


class Indexer:
    """Chooses each token's positions, from a cache of one short key for each."""

    def __init__(
        self, load: Loader, layer: int, config: IndexerConfig, q_rank: int, cache_type: str
    ) -> None:
        ops, at, hidden = load.ops, f"blk.{layer}.indexer.", load.config.hidden
        self._ops, self._config, self._spec = ops, config, config.spec(cache_type)
        self._q = (load.matrix(f"{at}attn_q_b.weight", config.heads * config.dim, q_rank),)
        self._k = (load.matrix(f"{at}attn_k.weight", config.dim, hidden),)
        self._weights = (load.matrix(f"{at}proj.weight", config.heads, hidden),)
        self._k_norm = Norm(load.array(f"{at}k_norm.weight"), _INDEXER_EPS)
        self._k_bias = load.array(f"{at}k_norm.bias")
        self.pool = ops.page_pool(self._spec)
        ops.prepare(self._q, self._k, self._weights)

    def choose(
        self, x: Array, x_norm: Norm, q: Array, q_norm: Norm, rotation: Array, plan: Plan
    ) -> Array:
        """`q` is the queries' short vector. Only the scores' order counts, so none is scaled."""
        ops, dim = self._ops, self._config.dim
        k = ops.normed_parts(ops.linear(x, self._k, x_norm), dim, self._k_norm, self._k_bias)
        ops.store(ops.rotated(k, dim, 0, rotation), self._spec, plan)
        q = ops.rotated(ops.linear(q, self._q, q_norm), dim, 0, rotation)
        weights = ops.linear(x, self._weights, x_norm)
        return ops.choose_positions(q, weights, self._spec, plan, Choice(self._config.top_k))


class LatentAttention(Mixer):
    """Multi-head latent attention, whose keys and values come from one cached vector a token.

    A head's key is `k_b.T @ latent` and its value `v_b @ latent`. Neither is ever made: k_b goes
    onto the query and v_b onto the result, so that all heads attend to the cached latents.
    """

    def __init__(self, config: LatentConfig, load: Loader, layer: int, cache_type: str) -> None:
        at, hidden = f"blk.{layer}.attn_", load.config.hidden
        heads, rank = config.heads, config.kv_rank

        def product(name: str, rows: int, columns: int) -> tuple[tuple[Matrix], Array | None]:
            matrix = load.matrix(f"{at}{name}.weight", rows, columns)
            return (matrix,), load.bias({f"{at}{name}.bias": rows})

        def inner_norm(name: str) -> Norm:
            return Norm(load.array(f"{at}{name}.weight"), config.norm_eps)

        self.ropes = [load_rope(load, config.rope, config.rope_dim)]
        self._ops, self._layer = load.ops, layer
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
            load.matrix(f"{at}k_b.weight", heads * rank, config.plain_dim),
            load.matrix(f"{at}v_b.weight", heads * config.value_dim, rank),
        )
        self.output = Output(load, config, f"{at}output", heads * config.value_dim)
        spec = own_config(load, config).spec(cache_type)
        self.spec = spec._replace(k_norm=inner_norm("kv_a_norm"))
        self.pool = load.ops.page_pool(self.spec)
        self._source, self._indexer = config.source, None
        if config.indexer:
            self._indexer = Indexer(load, layer, config.indexer, config.q_rank, cache_type)
        load.ops.prepare(*(one for _, one, _ in self._q_steps), self._kv, *zip(self._absorbed))

    def new_states(self) -> list[LayerState]:
        return [KVState(part.pool) for part in (self, self._indexer) if part]

    def mix(self, x: Array, step: StepValues) -> Array:
        ops, q = self._ops, x
        rotation, plan = step.rotations[self.ropes[0].key], step.plans[self._layer, 0]
        for norm, matrix, bias in self._q_steps:
            short, q = q, ops.linear(q, matrix, norm, bias)
        chosen = None if self._source is None else step.shared[self._source]
        if self._indexer:
            own = step.plans[self._layer, 1]
            chosen = self._indexer.choose(x, self._norm, short, norm, rotation, own)
            step.shared[self._layer] = chosen
        kv = ops.linear(x, self._kv, self._norm, self._kv_bias)
        return ops.attend_latent(q, kv, self._absorbed, self.spec, rotation, plan, chosen)


load_mixer.register(LatentConfig, LatentAttention)
