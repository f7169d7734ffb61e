"""Ministral 3 and Devstral 2, which scale their queries by position, and Mistral Small 4, which has
DeepSeek's attention as well. Some GGUF files of Mistral Small 3 also say "mistral3"."""

from collections import ChainMap
from dataclasses import replace
from typing import Any, cast

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import RopeConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.settings import rope_from_json, rope_parameters, with_query_growth
from pipeline.model.files.transformers_config import JsonKeys

from . import deepseek
from .llama import attention_in_gguf, paired_in_gguf


def _growing(keys: JsonKeys, rope: RopeConfig) -> RopeConfig:
    own, key = rope_parameters(keys), "llama_4_scaling_beta"
    if not own.values:  # transformers would take one released model's
        raise keys.invalid("rope_parameters", "an object")
    if not own.get(key):
        return rope
    period = own.integer("original_max_position_embeddings")
    return replace(rope, query_growth=own.number(key), query_period=period)


def _ministral(keys: JsonKeys) -> ModelConfig:
    rope = _growing(keys, rope_from_json(keys, keys.context))
    attention, mlp = keys.attention(rope=rope, qkv_bias=False, output_bias=False), keys.mlp()
    return keys.model(BlockConfig(replace(attention, window=w), mlp) for w in keys.windows())


def _small_4(keys: JsonKeys) -> ModelConfig:
    """Its rope may state which part of a head turns, which the latent attention's sizes say too."""
    own = {k: v for k, v in rope_parameters(keys).values.items() if k != "partial_rotary_factor"}
    keys = replace(keys, values={**keys.values, "rope_scaling": None, "rope_parameters": own})
    mixer = deepseek.latent_attention(keys)
    groups, used = keys.integer("n_group", 1), keys.integer("topk_group", 1)
    experts = replace(deepseek.softmax_experts(keys), groups=groups, groups_used=used)
    return deepseek.model(keys, replace(mixer, rope=_growing(keys, mixer.rope)), experts)


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    attention, mlp = attention_in_gguf(keys), keys.mlp()
    assert attention.rope
    attention = replace(attention, rope=with_query_growth(keys, attention.rope))
    return keys.model(BlockConfig(replace(attention, window=w), mlp) for w in keys.windows())


def _small_4_from_gguf(keys: GgufKeys) -> ModelConfig:
    """The converter writes neither the softmax nor the queries' growth, so the model's are used."""
    known = {"attention.temperature_scale": 0.1, "expert_gating_func": 1}
    values = {keys.prefix + key: value for key, value in known.items()}
    return deepseek.from_gguf(replace(keys, values=ChainMap(cast(Any, keys.values), values)))


_SMALL_4 = {
    "q_lora_rank": 1024,
    "rope_interleave": True,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
_MINISTRAL = {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}

READERS = (
    Safetensors("ministral3", _ministral, defaults=_MINISTRAL),
    Safetensors("mistral4", _small_4, deepseek.json_rules, defaults=_SMALL_4),
    Gguf("mistral3", _from_gguf, paired_in_gguf),
    replace(deepseek.GGUF, name="mistral4", config=_small_4_from_gguf),
)
