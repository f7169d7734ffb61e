"""The parts of a layer: a mixer, then a feed-forward part. Each adds to the residual stream."""

import math
from collections.abc import Generator
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.kernels.interface import (
    Activation,
    Array,
    AttentionSpec,
    ExpertBiases,
    Floats,
    Matrix,
    Mlp,
    Norm,
    Part,
    Plan,
    Routes,
    Routing,
    ScanSpec,
)

from .config import ROPE_FREQS, PartConfig
from .config.attention import LONG_FACTORS, SHORT_FACTORS, AttentionConfig, LatentConfig, RopeConfig
from .config.feed_forward import ExpertsConfig, MlpConfig
from .config.recurrent import DeltaNetConfig, RecurrentConfig
from .experts import ExpertStore, ResidentExperts, SharedStore, SlicedExperts, StoreMaker
from .loader import Loader
from .slices import row_edges
from .state.layer import KVState, LayerState, RecurrentState

Config = TypeVar("Config", bound=PartConfig)
Doubles = NDArray[np.float64]
Steps: TypeAlias = Generator[list[Part], list[Array], Array]  # yields what a group is to gather

_ROPE_TABLE = 16  # positions


class Rope:
    """Computes the rotary embedding's angles for given positions.

    `divisors` slow each frequency. Longrope has two rows of them: the short and the long.
    """

    def __init__(self, config: RopeConfig, head_dim: int, divisors: Floats | None = None) -> None:
        self._config, dims = config, config.dims or head_dim
        # Equal for ropes that turn alike.
        self.key = repr((config, dims, None if divisors is None else divisors.tolist()))
        self._exponents = np.arange(0, dims, 2) / dims
        plain = config.theta**-self._exponents
        kept = _share_unscaled(config, plain)
        self._frequencies = plain * (kept + (1 - kept) / config.factor)
        if divisors is not None:
            self._frequencies = self._frequencies / divisors
        self._table_first, self._table = -1, np.empty((0, dims), np.float32)

    def rotation_at(self, position: int) -> Floats:
        """One position's row with no excess, from a table of its neighbours.

        Between two layers numpy's code has left the processor's caches, so that working out the
        angles in each decode step would cost a small model several percent.
        """
        first = position - position % _ROPE_TABLE
        if first != self._table_first:
            positions = np.arange(first, first + _ROPE_TABLE, dtype=np.float64)
            self._table_first, self._table = first, self.rotation(positions)
        return self._table[position - first : position - first + 1]

    def rotation(self, positions: Doubles, excess: ArrayLike = 0) -> Floats:
        """`[tokens, dims]`: cosines, then sines. `excess` is the batch's `excess_by_row`.

        A row depends on its own position and excess alone.
        """
        config, frequencies = self._config, self._frequencies
        if config.scaling == "longrope":
            frequencies = frequencies[np.minimum(excess, 1)]
        angles = positions[:, None] * frequencies
        if config.scaling == "dynamic":
            # Theta is that of the whole prompt, and grows with each token of the reply.
            lengths = np.maximum(positions + 1, np.add(excess, config.original_context))
            growth = 1 + config.factor * (lengths[:, None] / config.original_context - 1)
            dims = 2 * len(self._exponents)
            angles *= growth ** (-self._exponents * dims / (dims - 2))
        both = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        return np.asarray(both * config.attention_factor, np.float32)


def _load_rope(load: Loader, config: RopeConfig, head_dim: int) -> Rope:
    checkpoint, pairs = load.checkpoint, (config.dims or head_dim) // 2
    if config.scaling != "longrope":
        divisors = checkpoint.vector(ROPE_FREQS, pairs) if checkpoint.has(ROPE_FREQS) else None
        return Rope(config, head_dim, divisors)
    if config.long_factors:
        return Rope(config, head_dim, np.array([config.short_factors, config.long_factors], "f4"))
    stored = [checkpoint.vector(name, pairs) for name in (SHORT_FACTORS, LONG_FACTORS)]
    return Rope(config, head_dim, np.stack(stored))


def _share_unscaled(config: RopeConfig, frequencies: Doubles) -> Doubles:
    """For each frequency, 1 where it stays as trained and 0 where the factor slows it in full."""
    if config.scaling == "llama3":
        turns = config.original_context * frequencies / (2 * math.pi)
        low, high = config.low_freq_factor, config.high_freq_factor
        return np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    if config.scaling == "yarn":
        pairs = len(frequencies)
        # The pairs that make beta_fast and beta_slow turns within the original context.
        low, high = (
            pairs * math.log(config.original_context / (2 * math.pi * turns), config.theta)
            for turns in (config.beta_fast, config.beta_slow)
        )
        if config.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        ramp = (np.arange(pairs, dtype=np.float64) - low) / (high - low or 0.001)
        return 1 - np.clip(ramp, 0, 1)
    return np.full_like(frequencies, config.scaling != "linear")


def _own(load: Loader, config: Config) -> Config:
    """The config with the heads that this rank has."""
    own = load.slice(config)
    return cast(Config, own.config) if own else config


class Output:
    """The product that ends a mixer or an MLP, whose result joins the residual stream."""

    def __init__(
        self,
        load: Loader,
        config: PartConfig,
        name: str,
        columns: int,
        scale: float = 1.0,
        post_norm: Norm | None = None,
        norm: Norm | None = None,
    ) -> None:
        hidden = load.config.hidden
        self.matrix = load.matrix(f"{name}.weight", hidden, columns)
        self._ops, self._bias = load.ops, load.bias({f"{name}.bias": hidden})
        self._scale, self._post_norm, self._norm = 1.0 if post_norm else scale, post_norm, norm
        load.ops.prepare((self.matrix,))
        if load.share and (own := load.slice(config)):
            is_rounded = load.is_quantised(f"{name}.weight") and not norm
            self._input = Part(None, own.inner, own.repeats, is_rounded)
            self._edges = row_edges(hidden, load.share)

    def add(self, values: Array, x: Array) -> Array:
        ops, matrices = self._ops, (self.matrix,)
        if self._post_norm:
            return ops.add_normed(
                x, ops.linear(values, matrices, None, self._bias), self._post_norm
            )
        return ops.linear(values, matrices, None, self._bias, x, scale=self._scale)

    def add_in_group(self, values: Array, x: Array) -> Steps:
        """`values` are this member's columns of the input."""
        [values] = yield [self._input._replace(own=values)]
        y = self._ops.linear(values, (self.matrix,), self._norm, self._bias, scale=self._scale)
        [y] = yield [Part(y, self._edges, add_to=None if self._post_norm else x)]
        return self._ops.add_normed(x, y, self._post_norm) if self._post_norm else y


class Attention:
    """A layer's causal attention over a paged cache, with its norms and projections."""

    def __init__(self, load: Loader, layer: int, config: AttentionConfig, cache_type: str) -> None:
        at = f"blk.{layer}.attn_"
        hidden, dim = load.config.hidden, config.head_dim
        rows = {"q": config.heads * dim, "k": config.kv_heads * dim, "v": config.kv_heads * dim}
        width = rows["q"]
        rows["q"] *= 1 + config.gated
        self.rope = _load_rope(load, config.rope, dim) if config.rope else None
        self._ops = load.ops
        self._norm = load.norm(f"{at}norm.weight", hidden)
        self._qkv = tuple(load.matrix(f"{at}{name}.weight", rows[name], hidden) for name in rows)
        self._qkv_bias = load.bias({f"{at}{name}.bias": rows[name] for name in rows})
        post_norm = load.optional_norm(f"blk.{layer}.post_attention_norm.weight", hidden)
        self.output = Output(load, config, f"{at}output", width, config.residual_scale, post_norm)
        self.spec = AttentionSpec(
            heads=_own(load, config).heads,
            kv_heads=_own(load, config).kv_heads,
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
        load.ops.prepare(self._qkv)

    def mix(self, x: Array, rotation: Array | None, plan: Plan) -> Array:
        """The heads' results, which `output` takes. Every row enters the cache."""
        qkv = self._ops.linear(x, self._qkv, self._norm, self._qkv_bias)
        return self._ops.attend(qkv, self.spec, rotation, plan)


class LatentAttention:
    """Multi-head latent attention, whose keys and values come from one cached vector a token.

    A head's key is `k_b.T @ latent` and its value `v_b @ latent`. Neither is ever made: k_b goes
    onto the query and v_b onto the result, so that all heads attend to the cached latents.
    """

    def __init__(self, load: Loader, layer: int, config: LatentConfig, cache_type: str) -> None:
        at, hidden = f"blk.{layer}.attn_", load.config.hidden
        heads, rank = config.heads, config.kv_rank

        def product(name: str, rows: int, columns: int) -> tuple[tuple[Matrix], Array | None]:
            matrix = load.matrix(f"{at}{name}.weight", rows, columns)
            return (matrix,), load.bias({f"{at}{name}.bias": rows})

        def inner_norm(name: str) -> Norm:
            return Norm(load.array(f"{at}{name}.weight"), config.norm_eps)

        self.rope = _load_rope(load, config.rope, config.rope_dim)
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
            load.matrix(f"{at}k_b.weight", heads * rank, config.plain_dim),
            load.matrix(f"{at}v_b.weight", heads * config.value_dim, rank),
        )
        self.output = Output(load, config, f"{at}output", heads * config.value_dim)
        self.spec = AttentionSpec(
            heads=_own(load, config).heads,
            kv_heads=1,
            head_dim=rank + config.rope_dim,
            scale=config.scale,
            window=config.window,
            cache_type=cache_type,
            k_norm=inner_norm("kv_a_norm"),
            latent=rank,
        )
        self.pool = load.ops.page_pool(self.spec)
        load.ops.prepare(*(one for _, one, _ in self._q_steps), self._kv, *zip(self._absorbed))

    def mix(self, x: Array, rotation: Array | None, plan: Plan) -> Array:
        ops, q = self._ops, x
        for norm, matrix, bias in self._q_steps:
            q = ops.linear(q, matrix, norm, bias)
        kv = ops.linear(x, self._kv, self._norm, self._kv_bias)
        return ops.attend_latent(q, kv, self._absorbed, self.spec, rotation, plan)


class Recurrent:
    """A gated delta net or Mamba-2, which keeps a state of fixed size for each sequence."""

    rope = None

    def __init__(self, load: Loader, layer: int, config: RecurrentConfig) -> None:
        ops, at, hidden = load.ops, f"blk.{layer}.", load.config.hidden
        shapes, delta = config.tensors(hidden), isinstance(config, DeltaNetConfig)

        def optional(name: str) -> Array | None:
            return load.array(at + name) if name in shapes else None

        self._ops = ops
        self._norm = load.norm(f"{at}attn_norm.weight", hidden)
        self._inputs = tuple(
            load.matrix(f"{at}{name}.weight", shapes[f"{name}.weight"][0], hidden)
            for name in (
                ["attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"] if delta else ["ssm_in"]
            )
        )
        self._input_bias = optional("ssm_in.bias")
        norm = Norm(ops.upload(load.floats(f"{at}ssm_norm.weight").ravel()), load.config.norm_eps)
        later = norm if (own := load.slice(config)) and own.norms_later else None
        scale = config.residual_scale
        self.output = Output(load, config, f"{at}ssm_out", config.values, scale, norm=later)
        self.spec = ScanSpec(
            rule="delta" if delta else "mamba",
            heads=_own(load, config).heads,
            key_heads=_own(load, config).key_heads,
            key_dim=config.key_dim,
            value_dim=config.value_dim,
            taps=config.taps,
            tiled=isinstance(config, DeltaNetConfig) and config.tiled,
            conv=ops.upload(load.floats(f"{at}ssm_conv1d.weight").T),
            conv_bias=optional("ssm_conv1d.bias"),
            step_bias=load.array(f"{at}ssm_dt.bias"),
            rate=load.array(f"{at}ssm_a"),
            skip=optional("ssm_d"),
            norm=None if later else norm,
        )
        self.pool = ops.scan_pool(self.spec)
        ops.prepare(self._inputs)

    def project(self, x: Array) -> Array:
        """The rows that the scan takes. Leaves `x` as it is."""
        return self._ops.linear(x, self._inputs, self._norm, self._input_bias)

    def mix(self, x: Array, rotation: Array | None, plan: Plan) -> Array:
        """Every row advances its sequence's state."""
        return self._ops.scan(self.project(x), self.spec, plan)


def _load_mlp(load: Loader, layer: int, width: int, activation: Activation, suffix: str) -> Mlp:
    hidden, at = load.config.hidden, f"blk.{layer}.ffn_"
    mlp = Mlp(
        load.matrix(f"{at}gate{suffix}.weight", width, hidden),
        load.matrix(f"{at}up{suffix}.weight", width, hidden),
        load.matrix(f"{at}down{suffix}.weight", hidden, width),
        activation,
    )
    load.ops.prepare((mlp.gate, mlp.up), (mlp.down,))
    return mlp


class GatedMlp:
    """A layer's dense feed-forward part: gate, up and down."""

    stays_on_device, replays = True, None

    def __init__(self, load: Loader, layer: int, config: MlpConfig) -> None:
        hidden, at = load.config.hidden, f"blk.{layer}."
        self._ops = load.ops
        self._norm = load.norm(f"{at}ffn_norm.weight", hidden)
        self._mlp = _load_mlp(load, layer, config.width, Activation(config.activation), "")
        self._scale = config.residual_scale
        self._post_norm = post_norm = load.optional_norm(f"{at}post_ffw_norm.weight", hidden)
        if load.share:
            self._down = Output(load, config, f"{at}ffn_down", config.width, self._scale, post_norm)

    def forward(self, x: Array) -> Array:
        ops = self._ops
        if self._post_norm:
            return ops.add_normed(x, ops.gated_mlp(x, self._mlp, self._norm, None), self._post_norm)
        return ops.gated_mlp(x, self._mlp, self._norm, x, self._scale)

    def forward_in_group(self, x: Array) -> Steps:
        return self._down.add_in_group(self._ops.gated(x, self._mlp, self._norm), x)


class SharedExpert:
    """The MLP that every token uses beside its routed experts, perhaps behind a gate."""

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig) -> None:
        activation = Activation(config.activation, config.clamp)
        self._ops, self._scale = load.ops, config.residual_scale
        self._mlp = _load_mlp(load, layer, config.shared_width, activation, "_shexp")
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

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig, store: ExpertStore) -> None:
        self._ops = load.ops
        self._router = Router(load, layer, config)
        self._store = store
        self.stays_on_device = isinstance(store, ResidentExperts | SharedStore)
        self.replays = store.replays if isinstance(store, SharedStore) else None
        self._store.foresee(self._router.guess)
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

    def forward(self, x: Array) -> Array:
        h = self._ops.normed(x, self._router.norm)
        x = self._store.run(h, self._router.route(h), x)
        return self._shared.run(h, x) if self._shared else x

    def forward_in_group(self, x: Array) -> Steps:
        """The shared expert's values travel with the routed ones'."""
        store, shared = cast(SlicedExperts, self._store), self._shared
        h = self._ops.normed(x, self._router.norm)
        routes = self._router.route(h)
        own = [store.gated(h, routes), *([shared.gated(h)] if shared else [])]
        hidden = yield [part._replace(own=one) for part, one in zip(self._hidden, own, strict=True)]
        own = [
            store.project(hidden[0], routes),
            *([shared.project(h, hidden[1])] if shared else []),
        ]
        return (yield [Part(one, self._edges, add_to=x) for one in own])[-1]


Mixer: TypeAlias = Attention | LatentAttention | Recurrent


class Block(NamedTuple):
    """One layer: a mixer and a feed-forward part."""

    mixer: Mixer
    feed_forward: GatedMlp | Experts

    def finish_in_group(self, mixed: Array, x: Array) -> Steps:
        """All that follows the mixer's heads. No row of it depends on another."""
        x = yield from self.mixer.output.add_in_group(mixed, x)
        return (yield from self.feed_forward.forward_in_group(x))


def load_block(load: Loader, layer: int, cache_type: str, stores: StoreMaker) -> Block:
    config = load.config.blocks[layer]
    mixer, part = _load_mixer(load, layer, config.mixer, cache_type), config.feed_forward
    match part:
        case MlpConfig():
            return Block(mixer, GatedMlp(load, layer, part))
        case ExpertsConfig():
            return Block(mixer, Experts(load, layer, part, stores(load, layer, part)))
    raise TypeError(f"no feed-forward part is described by a {type(part).__name__}")


def new_state(load: Loader, mixer: Mixer) -> LayerState:
    if isinstance(mixer, Recurrent):
        return RecurrentState(load.ops, mixer.pool, load.config.hidden, mixer.project)
    return KVState(mixer.pool)


def forgets_after(mixer: PartConfig) -> float:
    """The position up to which a commit frees none of its state."""
    if isinstance(mixer, AttentionConfig) and mixer.window:
        return mixer.window
    return 0 if isinstance(mixer, RecurrentConfig) else math.inf


def _load_mixer(load: Loader, layer: int, config: PartConfig, cache_type: str) -> Mixer:
    match config:
        case AttentionConfig():
            return Attention(load, layer, config, cache_type)
        case LatentConfig():
            return LatentAttention(load, layer, config, cache_type)
        case RecurrentConfig():
            return Recurrent(load, layer, config)
    raise TypeError(f"no mixer is described by a {type(config).__name__}")
