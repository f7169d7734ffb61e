"""Multi-head latent attention."""

from pipeline.kernels.interface import Array, Matrix, Norm
from pipeline.model.config.attention import LatentConfig
from pipeline.model.loader import Loader
from pipeline.model.state.layer import KVState, LayerState

from .base import Mixer, Output, StepValues, load_mixer, own_config
from .rope import load_rope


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
        load.ops.prepare(*(one for _, one, _ in self._q_steps), self._kv, *zip(self._absorbed))

    def new_states(self) -> list[LayerState]:
        return [KVState(self.pool)]

    def mix(self, x: Array, step: StepValues) -> Array:
        ops, q = self._ops, x
        rotation, plan = step.rotations[self.ropes[0].key], step.plans[self._layer, 0]
        for norm, matrix, bias in self._q_steps:
            q = ops.linear(q, matrix, norm, bias)
        kv = ops.linear(x, self._kv, self._norm, self._kv_bias)
        return ops.attend_latent(q, kv, self._absorbed, self.spec, rotation, plan)


load_mixer.register(LatentConfig, LatentAttention)
