"""Qwen3.8-Flash-Next: Qwen3.5's layers with four streams, an indexer and n-gram embeddings."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from itertools import accumulate, count, islice, pairwise
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels.interface import Bytes
from pipeline.model.config import MixerConfig, ModelConfig
from pipeline.model.config.attention import AttentionConfig
from pipeline.model.config.ngrams import MAX_PARTS, NGRAM_TABLE, NgramConfig, NgramDeltaNetConfig
from pipeline.model.config.pooled import MAX_SIZE, IndexedAttentionConfig, PooledIndexerConfig
from pipeline.model.config.recurrent import MAX_TAPS, DeltaNetConfig
from pipeline.model.config.streams import SITES, GatedStreamsConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.rules import Rule, Rules, joined, plus_one, stored
from pipeline.model.files.settings import Settings
from pipeline.model.files.tensor import Tensor
from pipeline.model.files.transformers_config import JsonKeys

from . import hyper_connected as shared
from . import qwen3_5, qwen_hybrid

_SPARSE = "indexed_attention", "qwen_sparse_attention"
_MAX_HEADS = 64  # for each length of n-gram
_WORD = 2**64
_JSON = next(one for one in qwen3_5.READERS if isinstance(one, Safetensors))
_GGUF = next(one for one in qwen3_5.READERS if isinstance(one, Gguf))


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("quantization", ({},), "norms that MLX may have changed")
    keys.expect("indexer_kv_heads", (1,), "an indexer with several keys a token")
    keys.expect("output_gate_type", ("sigmoid", "silu"), "a delta net with an unknown gate")
    kinds = keys.layer_types("linear_attention", "full_attention", *_SPARSE)
    kinds = kinds and ["full_attention" if kind in _SPARSE else kind for kind in kinds]
    as_before = {**keys.values, "layer_types": kinds, "output_gate_type": None}
    base = _JSON.config(replace(keys, values=as_before))
    names = "indexer_n_heads", "indexer_head_dim", "indexer_budget"
    pooled = shared.indexer(
        keys, names, keys.integer("indexer_compress_ratio", high=MAX_SIZE), False
    )
    streams = GatedStreamsConfig(
        shared.stream_count(keys, "hc_count"), False, keys.integer("hc_lowrank")
    )
    ngrams = {
        layer - 1: _json_ngrams(keys, streams.count)
        for layer in _ngram_layers(keys, "ple_layer_ids")
    }
    return _model(keys, base, streams, pooled, ngrams, keys.get("output_gate_type") == "sigmoid")


def _json_ngrams(keys: JsonKeys, streams: int) -> NgramConfig:
    """The constants are worked out as transformers does. The stored ones must prove to be those."""
    length = keys.integer("ngram_size", low=2, high=MAX_TAPS)
    heads = (length - 1) * keys.integer("heads_per_ngram", high=_MAX_HEADS)
    dim, rest = divmod(keys.integer("ple_embed_dim", keys.hidden), heads)
    if rest:
        raise keys.invalid("ple_embed_dim", f"a multiple of the {heads} heads")
    seed, bound = keys.integer("seed", low=0), (_WORD // 2 - 1) // keys.integer("vocab_size") // 2
    ends = keys.get("eos_token_id")
    first_end = Settings(
        {"eos_token_id": ends[0] if isinstance(ends, list) and ends else ends}, keys.label
    )
    return NgramConfig(
        multipliers=tuple(2 * (_splitmix(seed, n + 2) % bound) + 1 for n in range(length)),
        sizes=tuple(
            islice(filter(_is_prime, count(keys.integer("ngram_vocab_size_base", low=2))), heads)
        ),
        dim=dim,
        separator=first_end.integer("eos_token_id", low=0, high=2**31 - 1),
        taps=keys.integer("ple_conv_kernel_size"),
        streams=streams,
        hidden=keys.hidden,
        parts=keys.integer("split_ngram_parts", high=MAX_PARTS),
    )


def _splitmix(seed: int, steps: int) -> int:
    """The output of SplitMix64 after so many steps."""
    value = (seed + steps * 0x9E3779B97F4A7C15) % _WORD
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        value = (value ^ value >> shift) * factor % _WORD
    return value ^ value >> 31


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    base, key = qwen_hybrid.from_gguf(keys, tiled=True), "attention.compress_ratios"
    # Beside a later transformers, the converter gives the ratio only for the draft layer.
    stated = keys.get(key) if isinstance(keys.get(key), list) else ()
    rates = {rate for rate in stated if type(rate) is int and rate}
    if len(rates) != 1 or not 0 < max(rates) <= MAX_SIZE:
        raise keys.invalid(key, "one ratio, and zeros for the layers with no attention")
    pooled = shared.indexer(keys, shared.GGUF_INDEXER, rates.pop(), False)
    streams = GatedStreamsConfig(
        shared.stream_count(keys, ""), False, keys.integer("hyper_connection.low_rank")
    )
    ngrams = {
        layer: _gguf_ngrams(keys, streams.count) for layer in _ngram_layers(keys, "ple.layers")
    }
    return _model(keys, base, streams, pooled, ngrams, True)


def _gguf_ngrams(keys: GgufKeys, streams: int) -> NgramConfig:
    length = keys.integer("ple.ngram_size", low=2, high=MAX_TAPS)
    heads = (length - 1) * keys.integer("ple.heads_per_ngram", high=_MAX_HEADS)

    def numbers(key: str, wanted: int, limit: int) -> tuple[int, ...]:
        values = keys.get(key)
        if (
            not isinstance(values, list)
            or len(values) != wanted
            or not all(type(one) is int and 0 <= one < limit for one in values)
        ):
            raise keys.invalid(key, f"a list of {wanted} whole numbers")
        return tuple(values)

    sizes = numbers("ple.head_vocab_sizes", heads, 2**32)
    if numbers("ple.head_offsets", heads, 2**62) != _offsets(sizes):
        raise keys.unsupported("heads of n-grams that do not lie end to end")
    return NgramConfig(
        multipliers=numbers("ple.layer_multipliers", length, 2**62),
        sizes=sizes,
        dim=keys.integer("embedding_length_per_layer_input"),
        separator=keys.integer("ple.eos_token_id", low=0, high=2**31 - 1),
        taps=keys.integer("ple.conv_kernel"),
        streams=streams,
        hidden=keys.hidden,
    )


def _offsets(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(accumulate(sizes[:-1], initial=0))


def _ngram_layers(keys: Settings, key: str) -> list[int]:
    layers = keys.get(key, [])
    if not isinstance(layers, list) or not all(type(layer) is int for layer in layers):
        raise keys.invalid(key, "a list of layers")
    if len(layers) > 1:
        raise keys.unsupported("n-gram embeddings in more than one layer")
    return layers


def _model(
    keys: JsonKeys | GgufKeys,
    base: ModelConfig,
    streams: GatedStreamsConfig,
    pooled: PooledIndexerConfig,
    ngrams: dict[int, NgramConfig],
    sigmoid_gate: bool,
) -> ModelConfig:
    def own(layer: int, mixer: MixerConfig) -> MixerConfig:
        if isinstance(mixer, AttentionConfig):
            return IndexedAttentionConfig(**_fields_of(mixer), pooled=pooled)
        values = _fields_of(mixer) | {"sigmoid_gate": sigmoid_gate}
        return (
            NgramDeltaNetConfig(**values, ngrams=ngrams[layer])
            if layer in ngrams
            else DeltaNetConfig(**values)
        )

    parts = [
        (own(layer, block.mixer), block.feed_forward) for layer, block in enumerate(base.blocks)
    ]
    if sum(isinstance(mixer, NgramDeltaNetConfig) for mixer, _ in parts) < len(ngrams):
        raise keys.unsupported("n-gram embeddings in a layer that has no delta net")
    return shared.model(keys, streams, parts, final_norm=False)


def _fields_of(config: Any) -> dict[str, Any]:
    return {one.name: getattr(config, one.name) for one in fields(config)}


def _table(ngrams: NgramConfig, *parts: Tensor) -> Tensor:
    """The parts end to end, without the rows that pad the last."""
    first, starts, rows = (
        parts[0],
        list(accumulate((one.height for one in parts), initial=0)),
        sum(ngrams.sizes),
    )
    for part in parts:
        if part.type != first.type or part.shape[1:] != (ngrams.dim,) or starts[-1] < rows:
            raise part.misshapen(f"a part of [{rows}, {ngrams.dim}], of one type")

    def read(start: int, stop: int) -> Bytes:
        edges = [start, *starts[bisect_right(starts, start) : bisect_right(starts, stop - 1)], stop]
        pieces = ((bisect_right(starts, a) - 1, a, b) for a, b in pairwise(edges) if a < b)
        return np.concatenate([parts[n].read(a - starts[n], b - starts[n]) for n, a, b in pieces])

    return replace(first, shape=(rows, ngrams.dim), read=read)


def _checked(ngrams: NgramConfig, weight: Tensor, *constants: Tensor) -> Tensor:
    """A small weight, whose reading also holds the stored constants of the hash to the config's."""

    def read(start: int, stop: int) -> Bytes:
        wanted = ngrams.multipliers, ngrams.sizes, _offsets(ngrams.sizes)
        for tensor, values in zip(constants, wanted, strict=True):
            if tensor.shape != (len(values),) or tuple(shared.integers(tensor, 0, 1)[0]) != values:
                raise InputError(
                    f"{tensor.label} is not what config.json implies, so the n-grams would find "
                    "the wrong rows. Check that all the files come from one model."
                )
        return weight.read(start, stop)

    return replace(weight, read=read)


def _json_rules(mixer: MixerConfig, feed_forward: object) -> Rules:
    rules = dict(_JSON.layer(mixer, feed_forward))
    modules = "attn_hyper_connection", "mlp_hyper_connection", "/model.hyper_connection_mixer"
    for site, module in zip((*SITES, "hc_output"), modules, strict=True):
        rules |= {
            f"{site}_{way}": stored(f"{module}.input_mix_weight_{way}") for way in ("down", "up")
        }
        rules[f"{site}_norm"] = plus_one(f"{module}.hc_norm")
        rules[f"{site}_inject"] = stored(f"{module}.block_inject_weight")
    if isinstance(mixer, IndexedAttentionConfig):
        dim, both = mixer.pooled.keys.dim, stored("self_attn.indexer.index_qk_proj")
        for number, name in enumerate("qk"):
            rules[f"indexer.{name}_proj"] = both.part(number, mixer.pooled.heads * dim, dim)
            rules[f"indexer.{name}_norm"] = plus_one(f"self_attn.indexer.{name}_layernorm")
    if isinstance(mixer, NgramDeltaNetConfig):
        ngrams, at = mixer.ngrams, "ple.ple_embedding."
        rules |= {f"ple_{name}": stored(f"ple.{name}_proj") for name in ("key", "value")}
        rules |= {
            f"ple_norm_{name}": plus_one(f"ple.norm_{name}") for name in ("key", "query", "conv")
        }
        constants = (
            at + name
            for name in ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
        )
        rules["ple_conv1d.weight"] = joined(
            partial(_checked, ngrams), "ple.conv1d.weight", *constants
        )
        shards = (f"{at}ngram_embedding.shard_{n}.weight" for n in range(ngrams.parts))
        table = partial(_table, ngrams)
        rules[NGRAM_TABLE] = joined(table, *shards) | joined(table, f"{at}ngram_embedding.weight")
    return rules


def _gguf_rules(mixer: MixerConfig, feed_forward: object) -> Rules:
    rules = dict(_GGUF.layer(mixer, feed_forward))
    if isinstance(mixer, NgramDeltaNetConfig):
        rules[NGRAM_TABLE] = joined(partial(_table, mixer.ngrams), "/per_layer_token_embd.weight")
    return rules


def _gguf_streams(streams: GatedStreamsConfig) -> Rules:
    """Later converters join the two matrices that read the normed streams."""
    rules: dict[str, Rule] = {
        f"hc_output_{n}": stored(f"/output_hc_{n}") for n in ("norm", "down", "up")
    }
    for site in SITES:
        for number, name in enumerate((f"{site}_down", f"{site}_inject")):
            both = stored(f"{site}_down_inject").part(number, streams.rank, streams.count)
            rules[name] = stored(name) | both
    return rules


_DEFAULTS = {
    **_JSON.defaults,
    "partial_rotary_factor": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "ple_conv_kernel_size": 4,
    "split_ngram_parts": 512,
    "seed": 1234,
}

READERS = (
    *(
        Safetensors(name, _from_json, _json_rules, defaults=_DEFAULTS)
        for name in ("qwen4_exp", "qwen4_exp_text")
    ),
    Gguf("qwen4exp", _from_gguf, _gguf_rules, rope_tensors=(), ending=_gguf_streams),
)
