"""Granite MoE, with or without a shared expert."""

from dataclasses import replace

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors, or_as_in_mlx
from pipeline.model.files.rules import Rules, stored
from pipeline.model.files.transformers_config import JsonKeys

from . import granite, mixtral
from .llama import paired_in_gguf


def _from_json(keys: JsonKeys) -> ModelConfig:
    shared = keys.integer("shared_intermediate_size", 0, low=0)
    experts = replace(mixtral.experts_from_json(keys), shared_width=shared)
    return granite.from_json(keys, [BlockConfig(keys.attention(), experts)] * keys.layers)


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    shared = keys.integer("expert_shared_feed_forward_length", 0, low=0)
    experts = replace(mixtral.experts_from_gguf(keys), shared_width=shared)
    rotates = keys.get("rope.scaling.finetuned", True)  # off for a Granite 4 with no Mamba layer
    attention = keys.attention() if rotates else keys.attention(rope=None)
    return granite.from_gguf(keys, [BlockConfig(attention, experts)] * keys.layers)


def moe_rules(mixer: object, experts: ExpertsConfig) -> Rules:
    """The hub's names, or those that transformers has in memory. Gate and up are always fused."""
    at, width, shared = "block_sparse_moe", experts.width, experts.shared_width
    routed = stored(f"{at}.input_linear.weight", f"{at}.experts.gate_up_proj")
    rules = {
        "ffn_gate_inp": stored(f"{at}.router.layer", f"{at}.router"),
        "ffn_gate_exps.weight": routed.part(0, width, width),
        "ffn_up_exps.weight": routed.part(1, width, width),
        "ffn_down_exps.weight": stored(f"{at}.output_linear.weight", f"{at}.experts.down_proj"),
        "ffn_gate_shexp": stored("shared_mlp.input_linear").part(0, shared, shared),
        "ffn_up_shexp": stored("shared_mlp.input_linear").part(1, shared, shared),
        "ffn_down_shexp": stored("shared_mlp.output_linear"),
    }
    return or_as_in_mlx(rules, f"{at}.switch_mlp")


_DEFAULTS = {"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2}

READERS = (
    Safetensors("granitemoe", _from_json, moe_rules, defaults=_DEFAULTS),
    Safetensors("granitemoeshared", _from_json, moe_rules, defaults=_DEFAULTS),
    Gguf("granitemoe", _from_gguf, paired_in_gguf),
)
