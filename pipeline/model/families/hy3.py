"""Hy3: Qwen3's attention, a dense first layer, and then experts that route as DeepSeek-V3's do."""

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.rules import stored
from pipeline.model.files.transformers_config import JsonKeys

from . import deepseek


def _from_json(keys: JsonKeys) -> ModelConfig:
    for key in "qk_norm", "route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias":
        keys.expect(key, (True,), "other layers than Hy3's")
    width = keys.integer("moe_intermediate_size")
    experts = ExpertsConfig(
        keys.integer("num_experts"),
        keys.integer("num_experts_per_tok"),
        width,
        scoring="sigmoid",
        scale=keys.number("router_scaling_factor"),
        choice_bias=True,
        shared_width=width * keys.integer("num_shared_experts", low=0),
    )
    return deepseek.model(keys, keys.attention(head_norms=True), experts)


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    """No key counts the dense layers. The tensors then confirm that there is one."""
    keys.expect("expert_gating_func", (2,), "another scoring of experts than Hy3's")
    experts = ExpertsConfig(
        keys.integer("expert_count"),
        keys.integer("expert_used_count"),
        keys.integer("expert_feed_forward_length"),
        scoring="sigmoid",
        normalise=bool(keys.get("expert_weights_norm")),
        scale=keys.decimal("expert_weights_scale", 1),
        choice_bias=True,
        shared_width=keys.integer("expert_shared_feed_forward_length", 0, low=0),
    )
    attention = keys.attention(head_norms=True)
    return keys.model(
        BlockConfig(attention, experts if i else keys.mlp()) for i in range(keys.layers)
    )


_RULES = {
    "ffn_gate_inp": stored("mlp.router.gate"),
    "exp_probs_b.bias": stored("mlp.expert_bias", "mlp.router.expert_bias"),
    **{
        f"ffn_{name}_shexp": stored(*(f"mlp.shared_{s}.{name}_proj" for s in ("mlp", "experts")))
        for name in ("gate", "up", "down")
    },
}
_GGUF_RULES = {"exp_probs_b.bias": stored("exp_probs_b", "exp_probs_b.bias")}
_DEFAULTS = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 11158840.0,
    "first_k_dense_replace": 1,
    "num_shared_experts": 1,
    "router_scaling_factor": 2.826,
}

READERS = (
    Safetensors("hy_v3", _from_json, lambda *_: _RULES, defaults=_DEFAULTS),
    Gguf("hy_v3", _from_gguf, lambda *_: _GGUF_RULES),
)
