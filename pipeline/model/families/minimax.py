"""MiniMax M2: experts in every layer, and norms on q and k that span all their heads."""

from dataclasses import replace

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import RopeConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors, expert_rules
from pipeline.model.files.rules import Rules, stored
from pipeline.model.files.settings import rope_from_gguf, rope_from_json
from pipeline.model.files.transformers_config import JsonKeys


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("scoring_func", ("sigmoid",), "another scoring of experts than MiniMax M2's")
    keys.expect("qk_norm_type", ("per_layer",), "other norms on q and k than MiniMax M2's")
    keys.expect("sliding_window", (0,), "a sliding window")
    dim = keys.integer("head_dim")
    share = keys.get("partial_rotary_factor", keys.integer("rotary_dim", dim) / dim)
    keys = replace(keys, values={**keys.values, "partial_rotary_factor": share})
    rope = rope_from_json(keys, keys.context, dim)
    return _model(keys, rope, "num_local_experts", "num_experts_per_tok", "intermediate_size")


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    keys.expect("expert_gating_func", (2,), "another scoring of experts than MiniMax M2's")
    rope = rope_from_gguf(keys, keys.context, keys.integer("attention.key_length"), partial=True)
    return _model(keys, rope, "expert_count", "expert_used_count", "expert_feed_forward_length")


def _model(keys: JsonKeys | GgufKeys, rope: RopeConfig, *sizes: str) -> ModelConfig:
    count, used, width = map(keys.integer, sizes)
    experts = ExpertsConfig(count, used, width, scoring="sigmoid", choice_bias=True)
    attention = keys.attention(rope=rope, whole_norms=True)
    return keys.model([BlockConfig(attention, experts)] * keys.layers)


def _rules(mixer: object, experts: ExpertsConfig) -> Rules:
    return {
        **expert_rules(
            "block_sparse_moe.experts", experts.count, experts.width, ("w1", "w3", "w2")
        ),
        "ffn_gate_inp": stored("block_sparse_moe.gate"),
        "exp_probs_b.bias": stored("block_sparse_moe.e_score_correction_bias"),
    }


_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 8, "rope_theta": 5e6}

READERS = (
    Safetensors("minimax_m2", _from_json, _rules, defaults=_DEFAULTS),
    Gguf("minimax-m2", _from_gguf),
)
