"""gpt-oss: attention with sinks, every other layer in a window, and experts with biases."""

from dataclasses import replace
from functools import partial

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.quantised import from_mxfp4
from pipeline.model.files.reader import Gguf, Safetensors, or_as_in_mlx
from pipeline.model.files.rules import Rules, joined, stored
from pipeline.model.files.settings import rope_from_gguf
from pipeline.model.files.transformers_config import JsonKeys

_experts = partial(ExpertsConfig, router_bias=True, biases=True, activation="clamped")
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}
_DEFAULTS = {
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_parameters": _YARN,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 4,
}


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("swiglu_alpha", (1.702,), "another activation than gpt-oss's")
    attention = keys.attention(sinks=True)
    experts = _experts(
        keys.integer("num_local_experts", keys.get("num_experts")),
        keys.integer("num_experts_per_tok"),
        keys.integer("intermediate_size"),
        clamp=keys.number("swiglu_limit", 7),
    )
    windows = keys.windows(layer % 2 == 0 for layer in range(keys.layers))
    return keys.model(BlockConfig(replace(attention, window=w), experts) for w in windows)


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    rope = rope_from_gguf(keys, keys.context, keys.integer("attention.key_length"))
    if rope.scaling == "yarn":  # early files do not say that its ramp is not rounded
        rope = replace(rope, truncate=bool(keys.get("rope.scaling.yarn_truncate")))
    attention = keys.attention(rope=rope, sinks=True)
    experts = _experts(
        keys.integer("expert_count"),
        keys.integer("expert_used_count"),
        keys.integer("expert_feed_forward_length"),
    )
    return keys.model(BlockConfig(replace(attention, window=w), experts) for w in keys.windows(2))


def _json_rules(mixer: object, experts: ExpertsConfig) -> Rules:
    """Gate and up alternate in one tensor. Float experts are stored transposed."""
    down, fused, both = "mlp.experts.down_proj", "mlp.experts.gate_up_proj", 2 * experts.width
    rules = {
        "attn_sinks.weight": stored("self_attn.sinks"),
        "ffn_gate_inp": stored("mlp.router"),
        "ffn_down_exps.weight": joined(from_mxfp4, f"{down}_blocks", f"{down}_scales")
        | stored(down).transposed(),
        "ffn_down_exps.bias": stored(f"{down}_bias"),
    }
    for first, name in enumerate(("ffn_gate_exps", "ffn_up_exps")):
        own = range(first, both, 2)
        packed = joined(
            partial(from_mxfp4, rows=own, of=both), f"{fused}_blocks", f"{fused}_scales"
        )
        rules[f"{name}.weight"] = packed | stored(fused).columns(own, both).transposed()
        rules[f"{name}.bias"] = stored(f"{fused}_bias").columns(own, both)
    return or_as_in_mlx(rules, "mlp.experts")


READERS = (
    Safetensors("gpt_oss", _from_json, _json_rules, defaults=_DEFAULTS, schemes=("mxfp4",)),
    Gguf("gpt-oss", _from_gguf, lambda mixer, experts: {"ffn_norm": stored("post_attention_norm")}),
)
