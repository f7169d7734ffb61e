"""Which rows of each tensor a member of a tensor-parallel group holds.

Every matrix is cut by output rows, so no sum crosses a machine, and members only gather. A layer
gathers four times: the mixer's heads, its output, the hidden values of the MLP, and its output.

A member whose share of something is nothing runs the first piece, and its result is not used. So
every member has every layer's state, and makes the same calls. A part that has no way to be cut
is whole on every member, and gathers nothing.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, singledispatch
from itertools import accumulate
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from pipeline.placement import Assignment, Share

from .checkpoint import Checkpoint
from .config import (
    EMBEDDING,
    OUTPUT,
    OUTPUT_NORM,
    BlockConfig,
    MixerConfig,
    ModelConfig,
    PartConfig,
)
from .config.attention import AttentionConfig, LatentConfig
from .config.feed_forward import ExpertsConfig, MlpConfig
from .config.ngrams import NgramDeltaNetConfig
from .config.pooled import CompressedConfig, IndexedAttentionConfig
from .config.recurrent import DeltaNetConfig, KdaConfig, MambaConfig, RecurrentConfig

Index: TypeAlias = NDArray[np.intp]
Edges: TypeAlias = tuple[int, ...]  # member i has the columns from edges[i] to edges[i + 1]

_BLOCK = 32  # rows in a task of a product, and values that are rounded together
_FIRST = np.zeros(1, np.intp)


class Slice(NamedTuple):
    """One member's part of a mixer or a feed-forward part."""

    config: PartConfig  # with the member's own numbers of heads
    matrices: dict[str, Index]  # rows, by the name within a layer; of experts, each one's
    vectors: dict[str, Index]  # small tensors, along their first axis; of a bias, the last
    inner: Edges  # of the heads' results, or the hidden values
    shared: Edges = ()  # the same for a shared expert
    repeats: int = 1  # the members' heads take this many turns in a row of results
    state: tuple[Index, ...] = ()  # cached heads; or a scan's heads, and its channels; or all
    norms_later: bool = False  # the scan's norm spans members, and so follows the gather


def edges_of(units: int, weights: Sequence[int]) -> Edges:
    """`units` in proportion to the weights, with at least one for each if there are enough."""
    total, count = sum(weights), len(weights)
    edges = [(2 * units * part + total) // (2 * total) for part in accumulate(weights, initial=0)]
    for i in range(1, count) if units >= count else ():
        edges[i] = min(max(edges[i], edges[i - 1] + 1), units - count + i)
    return tuple(edges)


def row_edges(rows: int, share: Share) -> Edges:
    blocks = edges_of(-(-rows // _BLOCK), share.weights)
    return tuple(min(edge * _BLOCK, rows) for edge in blocks)


def _own(edges: Edges, share: Share, least: int = 1) -> Index:
    start, stop = edges[share.member : share.member + 2]
    return np.arange(start, stop) if start < stop else np.arange(min(least, edges[-1]))


def _own_rows(rows: int, share: Share) -> Index:
    return _own(row_edges(rows, share), share, _BLOCK)


def _spread(units: Index, size: int) -> Index:
    return (units[:, None] * size + np.arange(size)).ravel()


def _scaled(edges: Edges, size: int) -> Edges:
    return tuple(edge * size for edge in edges)


def _end_to_end(*parts: tuple[Index, int]) -> Index:
    """Indices into arrays of the given lengths, as one index into them all."""
    starts = accumulate((length for _, length in parts), initial=0)
    return np.concatenate([index + start for (index, _), start in zip(parts, starts, strict=False)])


def _with_biases(rows: dict[str, Index]) -> tuple[dict[str, Index], dict[str, Index]]:
    weights = {f"{name}.weight": index for name, index in rows.items()}
    return weights, {f"{name}.bias": index for name, index in rows.items()}


@singledispatch
def _cut(config: PartConfig, hidden: int, share: Share) -> Slice | None:
    return None


def _query_edges(config: AttentionConfig, weights: Sequence[int]) -> Edges:
    """A member has whole KV heads, or else some queries of one, which several members cache."""
    group = config.heads // config.kv_heads
    if len(weights) <= config.kv_heads:
        return _scaled(edges_of(config.kv_heads, weights), group)
    teams, edges = edges_of(len(weights), [1] * config.kv_heads), [0]
    for head in range(config.kv_heads):
        within = edges_of(group, weights[teams[head] : teams[head + 1]])
        edges += [head * group + edge for edge in within[1:]]
    return tuple(edges)


@_cut.register
def _attention(config: AttentionConfig, hidden: int, share: Share) -> Slice | None:
    if config.whole_norms:
        return None
    edges, dim = _query_edges(config, share.weights), config.head_dim
    heads = _own(edges, share)
    kv_heads = np.unique(heads // (config.heads // config.kv_heads))
    rows = {"attn_q": _spread(heads, dim * (1 + config.gated))}
    rows |= dict.fromkeys(("attn_k", "attn_v"), _spread(kv_heads, dim))
    matrices, vectors = _with_biases(rows | {"attn_output": _own_rows(hidden, share)})
    return Slice(
        replace(config, heads=len(heads), kv_heads=len(kv_heads)),
        matrices,
        vectors | {"attn_sinks.weight": heads},
        _scaled(edges, dim),
        state=(_end_to_end(*[(kv_heads, config.kv_heads)] * 2),) if config.source is None else (),
    )


@_cut.register
def _latent(config: LatentConfig, hidden: int, share: Share) -> Slice | None:
    """All heads attend to one cached vector, so each member makes and keeps that."""
    edges = edges_of(config.heads, share.weights)
    heads = _own(edges, share)
    rows = {
        "attn_q_b" if config.q_rank else "attn_q": _spread(
            heads, config.plain_dim + config.rope_dim
        ),
        "attn_k_b": _spread(heads, config.kv_rank),
        "attn_v_b": _spread(heads, config.value_dim),
        "attn_output": _own_rows(hidden, share),
    }
    own = replace(config, heads=len(heads))
    return Slice(own, *_with_biases(rows), _scaled(edges, config.value_dim))


@_cut.register
def _recurrent(config: RecurrentConfig, hidden: int, share: Share) -> Slice | None:
    """By key head. A Mamba layer with only one is cut by head, and each member has that key."""
    each, repeats = config.heads // config.key_heads, 1
    by_head = isinstance(config, MambaConfig) and config.key_heads == 1
    edges = edges_of(config.heads if by_head else config.key_heads, share.weights)
    key_heads = heads = _own(edges, share)
    if by_head:
        key_heads = _FIRST
    elif isinstance(config, DeltaNetConfig) and config.tiled:
        heads, repeats = _end_to_end(*[(key_heads, config.key_heads)] * each), each
    else:
        heads, edges = _spread(key_heads, each), _scaled(edges, each)
    keys = _spread(key_heads, config.key_dim), config.keys
    values = _spread(heads, config.value_dim), config.values
    if isinstance(config, DeltaNetConfig):
        channels = _end_to_end(keys, keys, values)
        rows = {"attn_qkv": channels, "attn_gate": values[0], "ssm_beta": heads, "ssm_alpha": heads}
    else:
        channels = _end_to_end(values, keys, keys)
        rows = {"ssm_in": _end_to_end(values, (channels, config.channels), (heads, config.heads))}
    matrices, vectors = _with_biases(rows | {"ssm_out": _own_rows(hidden, share)})
    vectors |= dict.fromkeys(("ssm_conv1d.weight", "ssm_conv1d.bias"), channels)
    vectors |= dict.fromkeys(("ssm_dt.bias", "ssm_a", "ssm_d"), heads)
    if isinstance(config, MambaConfig):
        vectors["ssm_norm.weight"] = key_heads
    return Slice(
        replace(config, heads=len(heads), key_heads=len(key_heads)),
        matrices,
        vectors,
        _scaled(edges, config.value_dim),
        repeats=repeats,
        state=(heads, channels),
        norms_later=by_head,
    )


@_cut.register
def _kda(config: KdaConfig, hidden: int, share: Share) -> Slice | None:
    edges = edges_of(config.heads, share.weights)
    heads = _own(edges, share)
    keys, values = _spread(heads, config.key_dim), _spread(heads, config.value_dim)
    channels = _end_to_end((keys, config.keys), (keys, config.keys), (values, config.values))
    rows = dict.fromkeys(("attn_q", "attn_k", "ssm_f_b"), keys)
    rows |= dict.fromkeys(("attn_v", "ssm_g_b"), values)
    rows |= {"ssm_beta": heads, "attn_output": _own_rows(hidden, share)}
    return Slice(
        replace(config, heads=len(heads), key_heads=len(heads)),
        _with_biases(rows)[0],
        {"ssm_conv1d.weight": channels, "ssm_dt.bias": keys, "ssm_a": heads},
        _scaled(edges, config.value_dim),
        state=(heads, channels),
    )


@_cut.register
def _compressed(config: CompressedConfig, hidden: int, share: Share) -> Slice | None:
    """By group of heads. Each member makes and keeps all that is cached."""
    edges = edges_of(config.groups, share.weights)
    groups = _own(edges, share)
    heads = _spread(groups, config.heads // config.groups)
    rows = {
        "attn_q_b": _spread(heads, config.head_dim),
        "attn_output_a": _spread(groups, config.group_rank),
        "attn_output_b": _own_rows(hidden, share),
    }
    own = replace(config, heads=len(heads), groups=len(groups))
    sinks = {"attn_sinks.weight": heads}
    return Slice(own, _with_biases(rows)[0], sinks, _scaled(edges, config.group_rank))


@_cut.register
def _with_other_states(
    config: IndexedAttentionConfig | NgramDeltaNetConfig, hidden: int, share: Share
) -> Slice | None:
    """A dump cannot be gathered from states of which only one is cut."""
    return None


@_cut.register
def _feed_forward(config: MlpConfig | ExpertsConfig, hidden: int, share: Share) -> Slice | None:
    """Every member routes for itself, and has its rows of every expert."""
    widths = {"": config.width}
    if isinstance(config, ExpertsConfig):
        widths = {"_exps": config.width}
        widths |= {"_shexp": config.shared_width} if config.shared_width else {}
    rows = {}
    for suffix, width in widths.items():
        rows[f"ffn_gate{suffix}"] = rows[f"ffn_up{suffix}"] = _own_rows(width, share)
        rows[f"ffn_down{suffix}"] = _own_rows(hidden, share)
    if isinstance(config, ExpertsConfig) and config.latent:
        rows["ffn_down_exps"] = _own_rows(config.latent, share)
    inner, *shared = (row_edges(width, share) for width in widths.values())
    return Slice(config, *_with_biases(rows), inner, shared[0] if shared else ())


@lru_cache(1024)
def slice_of(config: PartConfig, hidden: int, share: Share) -> Slice | None:
    """None for a part that every member has whole."""
    return _cut(config, hidden, share)


def own_config(config: ModelConfig, share: Share | None) -> ModelConfig:
    """The model with only a member's own heads, from which the size of its state follows."""
    if not share:
        return config

    def own(block: BlockConfig) -> BlockConfig:
        mixer = slice_of(block.mixer, config.hidden, share)
        return replace(block, mixer=cast(MixerConfig, mixer.config)) if mixer else block

    return replace(config, blocks=tuple(map(own, config.blocks)))


def output_name(checkpoint: Checkpoint) -> str:
    return OUTPUT if checkpoint.has(OUTPUT) else EMBEDDING


def slices_of(
    checkpoint: Checkpoint, assignment: Assignment
) -> tuple[dict[str, Index], dict[str, Index]]:
    """The rows that a rank has of each matrix and small tensor, where those are not all of it."""
    config, share = checkpoint.config, assignment.share
    matrices: dict[str, Index] = {}
    vectors: dict[str, Index] = {}
    if cut := assignment.output_cut:
        rows = (cut, config.vocabulary) if assignment.windows[0].start else (0, cut)
        matrices[output_name(checkpoint)] = np.arange(*rows)
    if not share:
        return matrices, vectors
    for layer in assignment.layers:
        parts = config.blocks[layer].parts
        for own in filter(None, (slice_of(part, config.hidden, share) for part in parts)):
            matrices |= {f"blk.{layer}.{name}": rows for name, rows in own.matrices.items()}
            vectors |= {f"blk.{layer}.{name}": rows for name, rows in own.vectors.items()}
    if assignment.shares_output:
        matrices[output_name(checkpoint)] = _own_rows(config.vocabulary, share)
    return matrices, vectors


def tensors_for(
    checkpoint: Checkpoint, assignment: Assignment
) -> tuple[list[str], dict[str, Index]]:
    """The tensors that a worker needs, and its rows of those that it needs only a slice of."""
    names = checkpoint.layer_tensors(assignment.layers)
    if assignment.shares_output:
        checkpoint.fetch(checkpoint.end_tensors())  # only then is it known whether they are tied
        names += filter(checkpoint.has, (OUTPUT_NORM, output_name(checkpoint)))
    return names, slices_of(checkpoint, assignment)[0]


def share_held(name: str, shape: tuple[int, ...], rows: Index | None) -> float:
    """How much of a matrix these rows are."""
    if rows is None:
        return 1.0
    return len(rows) / (shape[1] if "_exps." in name else math.prod(shape[:-1]))
