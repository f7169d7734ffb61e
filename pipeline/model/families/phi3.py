"""Phi-3 and Phi-4: q, k and v in one tensor, gate and up in another, and longrope."""

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import LONG_FACTORS, SHORT_FACTORS, AttentionConfig
from pipeline.model.config.feed_forward import MlpConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.rope_settings import rope_from_gguf, rope_from_json
from pipeline.model.files.rules import Rules, fused_qkv, stored
from pipeline.model.files.transformers_config import JsonKeys


def _from_json(keys: JsonKeys) -> ModelConfig:
    rope = rope_from_json(keys, keys.context, keys.attention(rope=None).head_dim)
    window = keys.integer("sliding_window", 0, low=0)
    attention = keys.attention(rope=rope, window=window, qkv_bias=False, output_bias=False)
    return keys.model([BlockConfig(attention, keys.mlp())] * keys.layers)


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    head_dim = keys.attention(rope=None).head_dim
    longrope = keys.get("rope.scaling.attn_factor") is not None  # written with its two tensors
    rope = rope_from_gguf(keys, keys.context, head_dim, partial=True, longrope=longrope)
    window = keys.integer("attention.sliding_window", 0, low=0)
    attention = keys.attention(rope=rope, window=window)
    return keys.model([BlockConfig(attention, keys.mlp())] * keys.layers)


def _json_layer(mixer: AttentionConfig, mlp: MlpConfig) -> Rules:
    rows = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
    return {**fused_qkv("self_attn.qkv_proj", *rows), **_gate_and_up("mlp.gate_up_proj", mlp)}


def _gguf_layer(mixer: AttentionConfig, mlp: MlpConfig) -> Rules:
    return _gate_and_up("ffn_up", mlp)


def _gate_and_up(name: str, mlp: MlpConfig) -> Rules:
    gate, up = (stored(name).part(half, mlp.width, mlp.width) for half in (0, 1))
    return {"ffn_gate": gate, "ffn_up": up}


_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}

READERS = (
    Safetensors("phi3", _from_json, _json_layer, defaults=_DEFAULTS),
    Gguf("phi3", _from_gguf, _gguf_layer, rope_tensors=(LONG_FACTORS, SHORT_FACTORS)),
)
