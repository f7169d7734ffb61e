"""config.json -> ModelConfig, with the defaults and precedence that transformers applies."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.model.architectures import Architecture
from pipeline.model.config import ModelConfig, RopeConfig
from pipeline.model.files.settings import (
    MAX_LAYERS,
    Settings,
    checked,
    scaled_context,
    yarn_attention_factor,
)


def config_from_json(
    values: Mapping[str, Any], architecture: Architecture, label: str
) -> ModelConfig:
    settings = Settings({**architecture.defaults, **values}, label)
    if scheme := settings.get("quantization_config") or settings.get("quantization"):
        method = scheme.get("quant_method", "unnamed") if isinstance(scheme, dict) else "unnamed"
        raise settings.unsupported(
            f"a quantization_config ({method!s:.40})", "Use its float weights, or a GGUF of it."
        )
    settings.expect("hidden_act", ("silu", "swish"), "an activation other than SiLU")
    settings.expect("mlp_bias", (False,), "MLP biases")
    settings.expect("is_causal", (True,), "bidirectional attention")

    layers = settings.integer("num_hidden_layers", high=MAX_LAYERS)
    hidden, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    stated_context = settings.integer("max_position_embeddings")
    rope = _rope(settings, stated_context)
    config = ModelConfig(
        architecture=architecture.name,
        layers=layers,
        hidden=hidden,
        feed_forward=settings.integer("intermediate_size"),
        heads=heads,
        kv_heads=settings.integer("num_key_value_heads", heads),
        head_dim=settings.integer("head_dim", hidden // heads),
        vocabulary=settings.integer("vocab_size"),
        context=scaled_context(stated_context, rope),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        rope=rope,
        windows=_windows(settings, architecture, layers),
    )
    return checked(config, label)


def _rope(settings: Settings, context: int) -> RopeConfig:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    values = settings.get(key, {})
    if not isinstance(values, dict):
        raise settings.invalid(key, "an object")
    if any(isinstance(value, dict) for value in values.values()):
        raise settings.unsupported(f"{key} that differ by layer type")
    own = Settings(values, settings.label)
    for level in (settings, own):
        level.expect("partial_rotary_factor", (1,), "partial rotary embeddings")

    theta = own.number("rope_theta", settings.number("rope_theta", 10000.0))
    scaling = own.get("rope_type", own.get("type", "default"))
    original = settings.integer(
        "original_max_position_embeddings", own.integer("original_max_position_embeddings", context)
    )
    match scaling:
        case "default":
            return RopeConfig(theta)
        case "linear":
            return RopeConfig(theta, scaling, own.number("factor"))
        case "dynamic":
            return RopeConfig(theta, scaling, own.number("factor"), context)
        case "llama3":
            low, high = own.number("low_freq_factor"), own.number("high_freq_factor")
            return RopeConfig(theta, scaling, own.number("factor"), original, low, high)
        case "yarn":
            factor = own.number("factor", context / original)
            return _yarn(own, RopeConfig(theta, scaling, factor, original))
    raise settings.unsupported(f"the rope scaling {scaling!r:.40}")


def _yarn(own: Settings, rope: RopeConfig) -> RopeConfig:
    attention = yarn_attention_factor(rope.factor)
    if own.get("mscale") and own.get("mscale_all_dim"):
        attention = yarn_attention_factor(rope.factor, own.number("mscale"))
        attention /= yarn_attention_factor(rope.factor, own.number("mscale_all_dim"))
    return replace(
        rope,
        beta_fast=own.number("beta_fast") if own.get("beta_fast") else rope.beta_fast,
        beta_slow=own.number("beta_slow") if own.get("beta_slow") else rope.beta_slow,
        truncate=bool(own.get("truncate", True)),
        attention_factor=own.number("attention_factor", attention),
    )


def _windows(settings: Settings, architecture: Architecture, layers: int) -> tuple[int, ...]:
    if architecture.windows == "none" or (
        architecture.windows == "by_layer" and not settings.get("use_sliding_window")
    ):
        return (0,) * layers
    window = settings.integer("sliding_window", 0, low=0)
    kinds = settings.get("layer_types")
    if kinds is None:
        first = 0 if architecture.windows == "all" else settings.integer("max_window_layers", low=0)
        return tuple(window if layer >= first else 0 for layer in range(layers))
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise settings.invalid("layer_types", f"a list of {layers} names")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise settings.unsupported(f"the layer type {kind!r:.40}")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
