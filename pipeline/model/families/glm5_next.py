"""GLM-5.3-Flash: four streams, and KDA with sparse latent attention in every few layers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.model.config import MixerConfig, ModelConfig
from pipeline.model.config.attention import RopeConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.config.pooled import MAX_SIZE, PooledLatentConfig
from pipeline.model.config.recurrent import MAX_SCAN_SIZE, MAX_TAPS, KdaConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.rules import Rule, Rules, joined, stored
from pipeline.model.files.settings import Settings
from pipeline.model.files.tensor import Tensor
from pipeline.model.files.transformers_config import JsonKeys

from . import deepseek
from . import hyper_connected as shared

_NO_TAIL = "an indexer that may leave out the latest positions"
_SPARSE = "indexed_attention", "deepseek_sparse_attention", "full_attention"


def _kda(heads: int, dim: int, taps: int, keys: Settings, key: str, bound: object) -> KdaConfig:
    if bound is not None and not (isinstance(bound, int | float) and -1e30 < bound < 0):
        raise keys.invalid(key, "a negative number")
    return KdaConfig(heads, heads, dim, dim, taps, lower_bound=-float(bound) if bound else 0.0)


def _json_kda(keys: JsonKeys) -> KdaConfig:
    given = keys.get("linear_attn_config", {})
    if not isinstance(given, dict):
        raise keys.invalid("linear_attn_config", "an object")
    own = Settings(given, keys.label)
    heads, dim = (
        own.integer(key, keys.integer(f"linear_{key}"), high=MAX_SCAN_SIZE)
        for key in ("num_heads", "head_dim")
    )
    taps = own.integer(
        "short_conv_kernel_size", keys.integer("linear_conv_kernel_dim"), high=MAX_TAPS
    )
    bound = given.get("gate_lower_bound", keys.get("linear_lower_bound"))
    if (
        bound is None
        and keys.get("linear_attn_config") is not None
        and given.get("safe_gate", True)
    ):
        bound = -5.0
    return _kda(heads, dim, taps, own, "gate_lower_bound", bound)


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("qk_rope_head_dim", (0,), "a rope in GLM-5.3-Flash's attention")
    keys.expect("index_kpool_always_select_tail", (True,), _NO_TAIL)
    keys.expect("index_kpool_compress", (True,), "an indexer whose keys are not pooled")
    keys.expect("mhc", (True,), "a single residual stream")
    sizes = "num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"
    latent = _latent(keys, sizes, keys.number("rms_norm_eps"), shared.JSON_INDEXER, "index_kpool")
    latent = replace(latent, biases=bool(keys.get("attention_bias")))
    kinds = keys.layer_types("linear_attention", *_SPARSE)
    attends = [kinds[layer] in _SPARSE if kinds else layer % 4 == 3 for layer in range(keys.layers)]
    if not (indexers := keys.layer_types("full", "shared", key="indexer_types")):
        keys.expect("index_topk_freq", (1,), "shared indexers that indexer_types does not list")
        keys.expect("index_topk_pattern", (), "shared indexers that indexer_types does not list")
    chooses = [not indexers or indexers[layer] == "full" for layer in range(keys.layers)]
    mlps = keys.layer_types("dense", "sparse", key="mlp_layer_types")
    dense = keys.integer("first_k_dense_replace", low=0)
    routed = [mlps[layer] == "sparse" if mlps else layer >= dense for layer in range(keys.layers)]
    mixers = _mixers(keys, _json_kda(keys), latent, attends, chooses)
    return _model(keys, mixers, deepseek.sigmoid_experts(keys), routed)


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    keys.expect("rope.dimension_count", (0,), "a rope in GLM-5.3-Flash's attention")
    keys.expect("attention.indexer.kpool_select_tail", (True,), _NO_TAIL)
    names = "head_count", "q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla"
    eps = keys.decimal("attention.layer_norm_rms_epsilon")
    latent = _latent(
        keys,
        [f"attention.{name}" for name in names],
        eps,
        shared.GGUF_INDEXER,
        "attention.indexer.kpool",
    )
    latent = replace(latent, biases="attn_kv_a_mqa.bias" in keys.tensors)
    dim, taps = (
        keys.integer("kda.head_dim", high=MAX_SCAN_SIZE),
        keys.integer("ssm.conv_kernel", high=MAX_TAPS),
    )
    kda = _kda(
        latent.heads, dim, taps, keys, "kda.gate_lower_bound", keys.get("kda.gate_lower_bound")
    )
    chooses = keys.get("attention.indexer.types", [True] * keys.layers)
    if not isinstance(chooses, list) or len(chooses) < keys.layers:
        raise keys.invalid("attention.indexer.types", f"a list of {keys.layers} flags")
    mixers = _mixers(keys, kda, latent, keys.counts_by_layer("attention.head_count_kv"), chooses)
    dense = keys.integer("leading_dense_block_count", 0, low=0)
    return _model(
        keys,
        mixers,
        deepseek.experts_in_gguf(keys),
        [layer >= dense for layer in range(keys.layers)],
    )


def _latent(
    keys: JsonKeys | GgufKeys, sizes: Sequence[str], eps: float, indexer: tuple[str, ...], rate: str
) -> PooledLatentConfig:
    heads, q_rank, kv_rank, dim, value_dim = map(keys.integer, sizes)
    pooled = shared.indexer(keys, indexer, keys.integer(rate, high=MAX_SIZE), weighted=True)
    return PooledLatentConfig(
        *(heads, q_rank, kv_rank, dim, 0, value_dim, dim**-0.5, RopeConfig(1e4), eps),
        paired_in_file=False,
        pooled=pooled,
    )


def _mixers(
    keys: Settings,
    kda: KdaConfig,
    latent: PooledLatentConfig,
    attends: Sequence[object],
    chooses: Sequence[object],
) -> list[MixerConfig]:
    """A layer with no indexer takes the choice of the one before it."""
    mixers: list[MixerConfig] = []
    for layer, flag in enumerate(attends):
        if not flag or chooses[layer]:
            mixers.append(latent if flag else kda)
        elif layer and attends[layer - 1] and chooses[layer - 1]:
            mixers.append(replace(latent, source=layer - 1))
        else:
            raise keys.unsupported(
                f"a layer ({layer}) that has no indexer, and follows none that has"
            )
    return mixers


def _model(
    keys: JsonKeys | GgufKeys, mixers: list[MixerConfig], experts: ExpertsConfig, routed: list[bool]
) -> ModelConfig:
    limit = shared.swiglu_limit(keys)
    experts = replace(experts, activation="clamped_silu", clamp=limit)
    parts = (
        experts if flag else keys.mlp(activation="clamped_silu", clamp=limit) for flag in routed
    )
    return shared.model(
        keys, shared.sinkhorn(keys, collapses_by_mean=True), zip(mixers, parts, strict=True)
    )


def _convolution(pattern: str) -> Rule:
    def end_to_end(*parts: Tensor) -> Tensor:
        taps = parts[0].shape[-1]
        return parts[0].mapped(
            lambda _: np.concatenate([one.floats().reshape(-1, taps) for one in parts])
        )

    return joined(end_to_end, *map(pattern.format, "qkv"))


def _json_rules(mixer: MixerConfig, feed_forward: object) -> Rules:
    rules = {**shared.sinkhorn_rules(""), **deepseek.ROUTER_RULES}
    if isinstance(mixer, PooledLatentConfig):
        names = {"attn_q_b": "wq_b", "attn_k": "wk", "k_norm": "k_norm", "proj": "weights_proj"}
        at = "self_attn.indexer."
        return rules | {
            **deepseek.json_rules(mixer, feed_forward),
            **{f"indexer.{ours}": stored(at + theirs) for ours, theirs in names.items()},
            "indexer_compressor_gate.weight": stored(f"{at}index_kpool_compress_gate"),
            "indexer_compressor_ape": stored(f"{at}index_kpool_compress_ape"),
        }
    return rules | {
        **{
            f"ssm_{name}": stored(f"self_attn.{name}_proj", f"self_attn.forget_gate.{name}_proj")
            for name in ("f_a", "f_b", "g_a", "g_b")
        },
        "ssm_beta": stored("self_attn.b_proj"),
        "ssm_conv1d": _convolution("self_attn.{}_conv1d"),
        "ssm_dt.bias": stored("self_attn.dt_bias"),
        "ssm_a": stored("self_attn.A_log").mapped(lambda log: -np.exp(log)),
        "ssm_norm": stored("self_attn.o_norm"),
    }


_GGUF_RULES: Rules = {
    **shared.sinkhorn_rules(".weight"),
    "ssm_conv1d": _convolution("ssm_conv1d_{}"),
    "indexer_compressor_ape": stored("indexer_compressor_ape.weight"),
}
_DEFAULTS = {
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 10.0,
    "linear_num_heads": 64,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "linear_lower_bound": -5.0,
    "index_kpool": 16,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
}

READERS = (
    *(
        Safetensors(name, _from_json, _json_rules, defaults=_DEFAULTS)
        for name in ("glm5_next", "glm5_next_text")
    ),
    Gguf("glm5-next", _from_gguf, lambda *parts: _GGUF_RULES, rope_tensors=()),
)
