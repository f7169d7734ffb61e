"""GLM-4.5 to 4.7, which route as DeepSeek-V3 does. 4.7-Flash has its attention too.

That one's GGUF files say "deepseek2".
"""

from pipeline.model.config import ModelConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.rules import stored
from pipeline.model.files.settings import rope_from_gguf, rope_from_json
from pipeline.model.files.transformers_config import JsonKeys

from . import deepseek


def _from_json(keys: JsonKeys) -> ModelConfig:
    head_dim = keys.integer("head_dim", keys.hidden // keys.integer("num_attention_heads"))
    attention = keys.attention(
        rope=rope_from_json(keys, keys.context, head_dim),
        head_norms=bool(keys.get("use_qk_norm")),
        output_bias=False,
    )
    return deepseek.model(keys, attention, deepseek.sigmoid_experts(keys))


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    rope = rope_from_gguf(keys, keys.context, keys.integer("attention.key_length"), partial=True)
    attention = keys.attention(rope=rope, head_norms="attn_q_norm.weight" in keys.tensors)
    return deepseek.model(keys, attention, deepseek.experts_in_gguf(keys))


_SHARED = {
    "rms_norm_eps": 1e-5,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
_GLM = _SHARED | {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "routed_scaling_factor": 1.0,
}
_FLASH = _SHARED | {
    "max_position_embeddings": 202752,
    "q_lora_rank": 768,
    "rope_interleave": True,
    "routed_scaling_factor": 1.8,
}

READERS = (
    Safetensors("glm4_moe", _from_json, lambda *_: deepseek.ROUTER_RULES, defaults=_GLM),
    Safetensors("glm4_moe_lite", deepseek.v3, deepseek.json_rules, defaults=_FLASH),
    Gguf("glm4moe", _from_gguf, lambda *_: {"ffn_norm": stored("post_attention_norm")}),
)
