"""Llama, and Mistral, whose GGUF files also say "llama"."""

from dataclasses import replace

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import AttentionConfig, RopeConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors, gguf_qkv
from pipeline.model.files.rules import Rules, unpaired
from pipeline.model.files.settings import yarn_attention_factor, yarn_factor_in_gguf
from pipeline.model.files.transformers_config import JsonKeys

# Mistral 7B v0.1 and its fine-tunes. Later ones and Llama 3 8B have another rope, and no window.
_MISTRAL_V01 = 32, 4096, 14336, 8, RopeConfig(10000.0)


def _llama(keys: JsonKeys) -> ModelConfig:
    return keys.model([BlockConfig(keys.attention(), keys.mlp())] * keys.layers)


def _mistral(keys: JsonKeys) -> ModelConfig:
    attention, mlp = keys.attention(qkv_bias=False, output_bias=False), keys.mlp()
    return keys.model(BlockConfig(replace(attention, window=w), mlp) for w in keys.windows())


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    """llama.cpp's converter writes no window for these families, but other writers may."""
    attention, mlp = attention_in_gguf(keys), keys.mlp()
    shape = keys.layers, keys.hidden, mlp.width, attention.kv_heads, attention.rope
    windows = keys.windows(usual=4096 if shape == _MISTRAL_V01 else 0)
    return keys.model(BlockConfig(replace(attention, window=w), mlp) for w in windows)


def attention_in_gguf(keys: GgufKeys) -> AttentionConfig:
    """Mistral's files may undo YaRN's scale: they state `mscale_all_dim`, and `mscale` is 1."""
    key = "rope.scaling.yarn_log_multiplier"
    weight = keys.decimal(key) if keys.get(key) else 0
    attention = keys.attention()
    if not (weight and (rope := attention.rope) and rope.scaling == "yarn"):
        return attention
    usual = yarn_attention_factor(rope.factor) / yarn_attention_factor(rope.factor, weight)
    return replace(attention, rope=replace(rope, attention_factor=yarn_factor_in_gguf(keys, usual)))


def paired_in_gguf(mixer: AttentionConfig, feed_forward: object) -> Rules:
    """For files in which the rows of q and k that rotate together are neighbours."""
    rules = gguf_qkv(mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim)
    return {
        "attn_q": rules["attn_q"].rows(unpaired(mixer.heads, mixer.head_dim)),
        "attn_k": rules["attn_k"].rows(unpaired(mixer.kv_heads, mixer.head_dim)),
    }


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

READERS = (
    Safetensors("llama", _llama, defaults={"max_position_embeddings": 2048}),
    Safetensors("mistral", _mistral, defaults=_MISTRAL),
    Gguf("llama", _from_gguf, paired_in_gguf),
)
