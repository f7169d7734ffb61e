"""Mixtral: Mistral with a mixture of experts in every layer. Its GGUF files say "llama"."""

from dataclasses import replace

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors, expert_rules
from pipeline.model.files.rules import Rules, stored
from pipeline.model.files.transformers_config import JsonKeys

from .llama import paired_in_gguf


def experts_from_json(keys: JsonKeys) -> ExpertsConfig:
    counts = keys.integer("num_local_experts"), keys.integer("num_experts_per_tok")
    return ExpertsConfig(*counts, keys.integer("intermediate_size"))


def experts_from_gguf(keys: GgufKeys) -> ExpertsConfig:
    keys.expect("expert_weights_scale", (0, 1), "scaled routing weights")
    counts = keys.integer("expert_count"), keys.integer("expert_used_count")
    return ExpertsConfig(*counts, keys.integer("feed_forward_length"))


def _from_json(keys: JsonKeys) -> ModelConfig:
    attention, experts = keys.attention(qkv_bias=False, output_bias=False), experts_from_json(keys)
    return keys.model(BlockConfig(replace(attention, window=w), experts) for w in keys.windows())


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    attention, experts = keys.attention(), experts_from_gguf(keys)
    return keys.model(BlockConfig(replace(attention, window=w), experts) for w in keys.windows())


def _rules(mixer: object, experts: ExpertsConfig) -> Rules:
    """The hub's names, or those that transformers has in memory."""
    sizes = experts.count, experts.width
    hub = expert_rules("block_sparse_moe.experts", *sizes, ("w1", "w3", "w2"))
    rules = {name: hub[name] | rule for name, rule in expert_rules("mlp.experts", *sizes).items()}
    return rules | {"ffn_gate_inp": stored("block_sparse_moe.gate", "mlp.gate")}


_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}

READERS = (
    Safetensors("mixtral", _from_json, _rules, defaults=_DEFAULTS),
    Gguf("llama", _from_gguf, paired_in_gguf, when=lambda keys: keys.get("expert_count")),
)
