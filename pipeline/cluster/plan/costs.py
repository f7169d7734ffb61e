"""What each layer of a model costs in memory and in work, from its headers alone."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.block_types import FLOAT_TYPES, WEIGHT_TYPES
from pipeline.kernels.interface import PAGE_TOKENS
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import (
    EMBEDDING,
    OUTPUT,
    BlockConfig,
    MixerConfig,
    ModelConfig,
    PartConfig,
    Shape,
)
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.copies import loaded_type
from pipeline.model.files.tensor import Tensor, row_bytes
from pipeline.model.slices import Index, output_name, own_config, share_held, slices_of
from pipeline.model.state.layer import MAX_SNAPSHOTS, SNAPSHOT_EVERY, pages_for
from pipeline.placement import Assignment, Share, place_layers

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
    position_read: int = 0  # bytes, for each position that it sees
    lasting_bytes: int = 0  # of cache, for every position, whatever the window

    def cache(self, context: int) -> int:
        kept = min(context, self.window + _WINDOW_SLACK) if self.window else context
        pages = self.position_bytes * pages_for(kept) + self.lasting_bytes * pages_for(context)
        return self.state + PAGE_TOKENS * pages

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
    illegal_cuts: frozenset[int] = frozenset()  # as in the config
    vectors: int = 1  # of `hidden` values, that a token is on a link

    @property
    def most_stages(self) -> int:
        return len(self.layers) - len(self.illegal_cuts)

    def place(self, ranks: int, shares: Sequence[float] | None, ends: float = 0) -> list[range]:
        """As `place_layers`, with that load on each of the ring's ends."""
        return place_layers(len(self.layers), ranks, shares, ends, ends, self.illegal_cuts)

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
    tied: Numbers  # layers that cannot be cut from the one before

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
        added = checkpoint.adapters.size([name]) if checkpoint.adapters else 0
        return int(height * row_bytes(kind, shape[-1]) * _WIDENED.get(kind, 1)) + added

    sizes = [
        {name: size(name, shape) for name, shape in _in_memory(config, layer).items()}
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
    widths = (getattr(block.feed_forward, "width", 0) for block in reversed(config.blocks))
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
        width=next((w for w in widths if w), config.hidden),
        weight_type=weight_type,
        sliced=None if share else lru_cache(256)(partial(_costs, checkpoint, type_of, cache_type)),
        illegal_cuts=config.illegal_cuts,
        vectors=config.width // config.hidden,
    )


def _in_memory(config: ModelConfig, layer: int) -> dict[str, Shape]:
    tables = config.blocks[layer].tables()
    return {name: one for name, one in config.layer_tensors(layer).items() if name not in tables}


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
    mixer: MixerConfig,
    cache_type: str,
    float_ops: float,
) -> LayerCost:
    """`rows` and `mixer` are the rank's own."""
    block, shapes = config.blocks[layer], _in_memory(config, layer)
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
    own = mixer.cost(cache_type)
    replay = (
        own.state_bytes * MAX_SNAPSHOTS + 4 * config.hidden * (1 + own.more_rows) * SNAPSHOT_EVERY
    )
    return LayerCost(
        dense=sum(sizes.values()) - experts,
        ops=2 * weights + own.ops * float_ops,
        position_bytes=own.position_bytes,
        position_ops=own.position_ops * float_ops,
        window=own.window,
        state=own.state_bytes + replay if own.state_bytes else 0,
        experts=experts,
        expert_count=count,
        experts_used=used,
        position_read=own.position_read,
        lasting_bytes=own.lasting_bytes,
    )


def _gathered(block: BlockConfig, hidden: int, weight_type: str) -> int:
    """Two of a layer's four gathers are a quantised product's input, which has 9 bits a value."""
    inner = [size for part in block.parts if (size := part.inner(hidden))]
    outputs = len(inner) + bool(getattr(block.feed_forward, "shared_width", 0))
    return int(sum(inner) * (4 if weight_type in FLOAT_TYPES else 9 / 8)) + 4 * hidden * outputs


def _width(part: PartConfig, hidden: int) -> int:
    results = part.used * hidden if isinstance(part, ExpertsConfig) else 0
    return part.inner(hidden) + results or hidden
