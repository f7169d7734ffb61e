"""What each layer of a model costs in memory and in work, from its headers alone."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.block_types import FLOAT_TYPES, WEIGHT_TYPES
from pipeline.kernels.interface import PAGE_TOKENS, AttentionSpec
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import EMBEDDING, OUTPUT, BlockConfig, ModelConfig, PartConfig, Shape
from pipeline.model.config.attention import AttentionConfig, LatentConfig
from pipeline.model.config.feed_forward import ExpertsConfig, MlpConfig
from pipeline.model.config.recurrent import RecurrentConfig
from pipeline.model.files.copies import loaded_type
from pipeline.model.files.tensor import Tensor, row_bytes
from pipeline.model.slices import Index, output_name, own_config, share_held, slices_of
from pipeline.model.state.layer import MAX_SNAPSHOTS, SNAPSHOT_EVERY
from pipeline.placement import Assignment, Share

Numbers: TypeAlias = NDArray[np.float64]

_WIDENED = {"Q3_K": 1.04, "Q4_K": 1.03, "Q5_K": 1.03, "IQ4_XS": 1.02}  # by repacking
_FLOAT_OPS = 4  # one of attention's float operations takes as long as this many on int8
_WINDOW_SLACK = 512 + PAGE_TOKENS  # a sliding window keeps a chunk until it is committed


class LayerCost(NamedTuple):
    """One layer's memory and arithmetic."""

    dense: int  # bytes in memory, apart from the routed experts
    ops: float  # for a token, in its products
    position_bytes: int = 0  # of cache, for each position that it keeps
    position_ops: float = 0  # for a token, for each position that it sees
    window: int = 0  # the most positions that it sees; 0 for all
    state: int = 0  # bytes that a sequence takes, however long
    experts: int = 0  # bytes of all its routed experts
    expert_count: int = 1
    experts_used: int = 1
    gathered: int = 0  # bytes that a group exchanges for a token

    def cache(self, context: int) -> int:
        kept = min(context, self.window + _WINDOW_SLACK) if self.window else context
        return self.state + self.position_bytes * PAGE_TOKENS * -(-kept // PAGE_TOKENS)

    def experts_read(self, tokens: float) -> float:
        """Bytes of the experts that a batch needs, if its tokens choose at random.

        Real text has favourites, so decode from an expert cache is usually faster than predicted.
        """
        return self.experts * (1 - float((1 - self.experts_used / self.expert_count) ** tokens))


class ModelCosts(NamedTuple):
    """A model's memory and arithmetic, by layer."""

    layers: tuple[LayerCost, ...]
    ends: int  # bytes of the embedding and the output matrix, which only the head holds
    output: int  # bytes of the output matrix
    hidden: int
    vocabulary: int
    context: int  # the model's own limit
    widest: int = 0  # float32 values that a token takes on its way through a layer
    width: int = 0  # of an MLP, or of an expert
    weight_type: str = "Q4_0"  # the one that most of its weights have
    sliced: "Callable[[Share], ModelCosts] | None" = None  # the same for one member of a group

    def of(self, share: Share | None) -> "ModelCosts":
        return self.sliced(share) if share and self.sliced else self

    @property
    def size(self) -> int:
        return self.ends + sum(layer.dense + layer.experts for layer in self.layers)

    @property
    def sparsity(self) -> float:
        return max(layer.expert_count / layer.experts_used for layer in self.layers)


class Sums(NamedTuple):
    """Totals over sets of layers. Each figure is an array, with an entry for each set."""

    layers: Numbers
    dense: Numbers
    experts: Numbers
    ops: Numbers  # for a token, with attention at DEPTH
    cache_read: Numbers  # by a token at DEPTH
    cache: Numbers  # held at the planned context
    experts_for_batch: Numbers  # bytes read
    experts_for_chunk: Numbers
    expert_ops: Numbers  # the part of `ops` that is the routed experts'
    pool_step: Numbers  # the least by which a GPU's cache grows

    def without(self, other: "Sums") -> "Sums":
        return Sums(*(a - b for a, b in zip(self, other, strict=True)))


def model_costs(checkpoint: Checkpoint, quant: str | None, cache_type: str) -> ModelCosts:
    return _costs(checkpoint, cache(_types(checkpoint, quant)), cache_type, None)


def _costs(
    checkpoint: Checkpoint,
    type_of: Callable[[str, Shape], str],
    cache_type: str,
    share: Share | None,
) -> ModelCosts:
    config, by_type = checkpoint.config, Counter[str]()
    rows, _ = slices_of(checkpoint, Assignment((range(config.layers),), share=share))

    def size(name: str, shape: Shape, whole: bool = False) -> int:
        if len(shape) == 1 or not checkpoint.has(name) or name.endswith(".bias"):
            return 4 * math.prod(shape)
        kind = type_of(name, shape)
        by_type[kind] += math.prod(shape)
        height = math.prod(shape[:-1]) * (1 if whole else share_held(name, shape, rows.get(name)))
        return int(height * row_bytes(kind, shape[-1]) * _WIDENED.get(kind, 1))

    sizes = [
        {name: size(name, shape) for name, shape in config.layer_tensors(layer).items()}
        for layer in range(config.layers)
    ]
    weight_type = by_type.most_common(1)[0][0]
    float_ops = 1 if weight_type in FLOAT_TYPES else _FLOAT_OPS
    own = own_config(config, share)
    layers = [
        _layer(config, i, sized, rows, own.blocks[i].mixer, cache_type, float_ops)._replace(
            gathered=_gathered(config.blocks[i], config.hidden, weight_type)
        )
        for i, sized in enumerate(sizes)
    ]
    shape = config.vocabulary, config.hidden
    output = size(output_name(checkpoint), shape)
    embedding = 0 if share and share.member else size(EMBEDDING, shape, whole=True)
    return ModelCosts(
        layers=tuple(layers),
        ends=embedding + output if checkpoint.has(OUTPUT) else embedding or output,
        output=output,
        hidden=config.hidden,
        vocabulary=config.vocabulary,
        context=config.context,
        widest=max(_width(block.feed_forward, config.hidden) for block in config.blocks),
        width=getattr(config.blocks[-1].feed_forward, "width", config.hidden),
        weight_type=weight_type,
        sliced=None if share else lru_cache(256)(partial(_costs, checkpoint, type_of, cache_type)),
    )


def _types(checkpoint: Checkpoint, quant: str | None) -> Callable[[str, Shape], str]:
    """A tensor's type in memory. If its file is absent, an earlier layer's type stands in."""
    stored: dict[str, str | None] = {}

    def type_of(name: str, shape: Shape) -> str:
        role = name.split(".", 2)[2] if name.startswith("blk.") else name
        if (
            checkpoint.format == "gguf"
            or checkpoint.weights.scheme.is_packed
            or not stored.get(role)
        ):
            stored[role] = checkpoint.stored_type(name) or stored.get(role)
        kind = stored[role] or ""
        known = kind if kind in WEIGHT_TYPES else "MXFP4" if kind == "U8" else "BF16"
        unread = Tensor(name, known, shape, NotImplemented, widened=kind.startswith("F8"))
        return loaded_type(name, unread, quant)

    return type_of


def _layer(
    config: ModelConfig,
    layer: int,
    sizes: dict[str, int],
    rows: dict[str, Index],
    mixer: PartConfig,
    cache_type: str,
    float_ops: float,
) -> LayerCost:
    """`rows` and `mixer` are the rank's own."""
    block, shapes = config.blocks[layer], config.layer_tensors(layer)
    routed = {name for name in sizes if name.endswith("_exps.weight")}
    part = block.feed_forward
    count, used = (part.count, part.used) if isinstance(part, ExpertsConfig) else (1, 1)
    weights = sum(
        math.prod(shape)
        * (used / count if name in routed else 1)
        * share_held(name, shape, rows.get(name))
        for name, shape in shapes.items()
    )
    experts = sum(sizes[name] for name in routed)
    cost = LayerCost(sum(sizes.values()) - experts, 2 * weights)
    cost = cost._replace(experts=experts, expert_count=count, experts_used=used)

    if isinstance(mixer, RecurrentConfig):
        memory = mixer.heads * mixer.key_dim * mixer.value_dim
        state = scan_state_bytes(mixer) * (1 + MAX_SNAPSHOTS) + 4 * config.hidden * SNAPSHOT_EVERY
        return cost._replace(state=state, ops=cost.ops + 6 * memory * float_ops)
    spec = attention_spec(mixer, cache_type)
    return cost._replace(
        position_bytes=spec.position_bytes,
        position_ops=2 * spec.heads * (spec.head_dim + spec.value_dim) * float_ops,
        window=spec.window,
    )


def _gathered(block: BlockConfig, hidden: int, weight_type: str) -> int:
    """Two of a layer's four gathers are a quantised product's input, which has 9 bits a value."""
    shapes, part = block.tensors(hidden), block.feed_forward
    inner, outer = (shapes.get("attn_output.weight") or shapes["ssm_out.weight"])[1], 2 * hidden
    if isinstance(part, ExpertsConfig):
        inner += part.used * part.width + part.shared_width
        outer += hidden * bool(part.shared_width)
    else:
        inner += _width(part, hidden)
    return int(inner * (4 if weight_type in FLOAT_TYPES else 9 / 8)) + 4 * outer


def scan_state_bytes(mixer: RecurrentConfig) -> int:
    return 4 * (mixer.heads * mixer.key_dim * mixer.value_dim + (mixer.taps - 1) * mixer.channels)


def attention_spec(mixer: PartConfig, cache_type: str) -> AttentionSpec:
    match mixer:
        case AttentionConfig(heads=heads, kv_heads=kv_heads, head_dim=dim, window=window):
            return AttentionSpec(heads, kv_heads, dim, 1, window, cache_type)
        case LatentConfig(heads=heads, kv_rank=rank, rope_dim=rope_dim):
            return AttentionSpec(heads, 1, rank + rope_dim, 1, 0, cache_type, latent=rank)
    raise TypeError(f"no mixer is described by a {type(mixer).__name__}")


def _width(part: PartConfig, hidden: int) -> int:
    if isinstance(part, ExpertsConfig):
        return part.used * (part.width + hidden) + part.shared_width
    return part.width if isinstance(part, MlpConfig) else hidden
