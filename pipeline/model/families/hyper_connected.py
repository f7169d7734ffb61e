"""What the families with several residual streams share."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.kernels.interface import MAX_STREAMS, Bytes
from pipeline.model.config import BlockConfig, MixerConfig, ModelConfig, PartConfig
from pipeline.model.config.pooled import MAX_CHOSEN, MAX_SIZE, EntriesConfig, PooledIndexerConfig
from pipeline.model.config.streams import MAX_ROUNDS, SITES, SinkhornConfig, StreamsConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.rules import Rules, stored
from pipeline.model.files.tensor import Tensor
from pipeline.model.files.transformers_config import JsonKeys

GGUF_INDEXER = tuple(f"attention.indexer.{key}" for key in ("head_count", "key_length", "top_k"))
JSON_INDEXER = "index_n_heads", "index_head_dim", "index_topk"
_SINKHORN_PARTS = "fn", "base", "scale"


def model(
    keys: JsonKeys | GgufKeys,
    streams: StreamsConfig,
    parts: Iterable[tuple[MixerConfig, PartConfig]],
    **changes: Any,
) -> ModelConfig:
    blocks = [BlockConfig(*pair, ending=streams) for pair in parts]
    blocks[-1] = replace(blocks[-1], ending=replace(streams, is_last=True))
    for layer, block in enumerate(blocks):
        if not block.mixer.is_possible:
            raise keys.unsupported(f"sizes or a rope that do not fit each other in layer {layer}")
    return keys.model(blocks, streams=streams.count, **changes)


def stream_count(keys: JsonKeys | GgufKeys, key: str) -> int:
    return keys.integer(
        key if isinstance(keys, JsonKeys) else "hyper_connection.count", low=2, high=MAX_STREAMS
    )


def sinkhorn(keys: JsonKeys | GgufKeys, collapses_by_mean: bool) -> SinkhornConfig:
    is_json = isinstance(keys, JsonKeys)
    rounds = "hc_sinkhorn_iters" if is_json else "hyper_connection.sinkhorn_iterations"
    eps = keys.number("hc_eps") if is_json else keys.decimal("hyper_connection.epsilon")
    count = stream_count(keys, "hc_mult")
    return SinkhornConfig(
        count, False, keys.integer(rounds, high=MAX_ROUNDS), eps, collapses_by_mean
    )


def indexer(
    keys: JsonKeys | GgufKeys,
    names: tuple[str, ...],
    rate: int,
    weighted: bool,
    overlaps: bool = False,
) -> PooledIndexerConfig:
    """`names` are the keys for its heads, their size, and how much it chooses: entries if those
    overlap, and otherwise positions."""
    heads, dim = (keys.integer(name, high=MAX_SIZE) for name in names[:2])
    chosen, rest = divmod(keys.integer(names[2], high=MAX_CHOSEN), 1 if overlaps else rate)
    if rest:
        raise keys.invalid(names[2], f"a multiple of {rate}")
    return PooledIndexerConfig(heads, EntriesConfig(dim, rate, weighted, overlaps), chosen)


def swiglu_limit(keys: JsonKeys | GgufKeys) -> float:
    if isinstance(keys, JsonKeys):
        return keys.number("swiglu_limit")
    limits = keys.get(key := "swiglu_clamp_exp")
    limit = limits[0] if isinstance(limits, list) and limits else limits
    if type(limit) is not float or not 0 < limit < 1e30:
        raise keys.invalid(key, "a list of positive numbers")
    for own in limits, keys.get("swiglu_clamp_shexp", limits):
        if own != limit and not (isinstance(own, list) and all(one == limit for one in own)):
            raise keys.unsupported("MLPs that are clamped at different limits")
    return float(str(np.float32(limit)))


def whole_numbers(tensor: Tensor) -> Tensor:
    """Stored integers as floats, which hold those under 2^24 exactly."""
    if tensor.type not in ("I32", "I64"):
        return tensor

    def read(start: int, stop: int) -> Bytes:
        return integers(tensor, start, stop).astype("<f4").view(np.uint8)

    return replace(tensor, type="F32", read=read)


def integers(tensor: Tensor, start: int, stop: int) -> NDArray[np.integer]:
    """Rows of a tensor of I32 or I64."""
    data, size = (
        np.ascontiguousarray(tensor.read(start, stop)),
        {"I32": 4, "I64": 8}.get(tensor.type),
    )
    if not size or data.shape[1] != size * tensor.shape[-1]:
        raise InputError(f"{tensor.label} does not hold integers. Download the model again.")
    return data.view(f"<i{size}")


def sinkhorn_rules(suffix: str, *last: str) -> Rules:
    """`last` has the patterns for the names of the tensors that collapse the streams."""
    own = {
        f"{site}_{part}": stored(f"{site}_{part}{suffix}")
        for site in SITES
        for part in _SINKHORN_PARTS
    }
    return own | {
        f"hc_output_{part}": stored(*(one.format(part) for one in last)) for part in _SINKHORN_PARTS
    }
