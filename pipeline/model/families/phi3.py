"""Phi-3 and Phi-4: q, k and v in one tensor, gate and up in another, and longrope."""

from functools import partial

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import LONG_FACTORS, SHORT_FACTORS, AttentionConfig
from pipeline.model.config.feed_forward import MlpConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.rules import Rules, fused_qkv, stored
from pipeline.model.files.settings import rope_from_gguf, rope_from_json
from pipeline.model.files.transformers_config import JsonKeys


def _from_json(keys: JsonKeys) -> ModelConfig:
    rope = rope_from_json(keys, keys.context, keys.attention(rope=None).head_dim)
    window = keys.integer("sliding_window", 0, low=0)
    attention = keys.attention(rope=rope, window=window, qkv_bias=False, output_bias=False)
    return keys.model([BlockConfig(attention, keys.mlp())] * keys.layers)


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    head_dim = keys.attention(rope=None).head_dim
    # The converter writes the key with the tensors, which may be in a part that is not here.
    longrope = LONG_FACTORS in keys.tensors or keys.get("rope.scaling.attn_factor") is not None
    rope = rope_from_gguf(keys, keys.context, head_dim, partial=True, longrope=longrope)
    # Early files of Phi-3-mini-4k and Phi-3-medium-4k leave out their window.
    is_4k = keys.context == 4096 and (keys.layers, keys.hidden) in ((32, 3072), (40, 5120))
    window = keys.integer("attention.sliding_window", 2047 if is_4k else 0, low=0)
    attention = keys.attention(rope=rope, window=window)
    return keys.model([BlockConfig(attention, keys.mlp())] * keys.layers)


def _json_layer(mixer: AttentionConfig, mlp: MlpConfig, inner: str = "") -> Rules:
    rows = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
    return {
        **fused_qkv(f"self_attn.qkv_proj{inner}", *rows),
        **_gate_and_up(f"mlp.gate_up_proj{inner}", mlp),
        "attn_output": stored(f"self_attn.o_proj{inner}"),
        "ffn_down": stored(f"mlp.down_proj{inner}"),
    }


def _gate_and_up(name: str, mlp: MlpConfig) -> Rules:
    gate, up = (stored(name).part(half, mlp.width, mlp.width) for half in (0, 1))
    return {"ffn_gate": gate, "ffn_up": up}


_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}

# The encoders of the multimodal checkpoints, and adapters that only images and speech switch on.
_NOT_TEXT = (
    r"model\.(vision_embed_tokens|embed_tokens_extend)\..*|.*\.lora_[AB]\.(vision|speech)\.weight"
)
_safetensors = partial(Safetensors, config=_from_json, skipped=_NOT_TEXT, defaults=_DEFAULTS)

READERS = (
    *(_safetensors(name, layer=_json_layer) for name in ("phi3", "phi3_v")),
    _safetensors("phi4mm", layer=partial(_json_layer, inner=".base_layer")),
    Gguf(
        "phi3",
        _from_gguf,
        lambda mixer, mlp: _gate_and_up("ffn_up", mlp),
        rope_tensors=(LONG_FACTORS, SHORT_FACTORS),
    ),
)
