"""config.json or GGUF metadata -> RopeConfig."""

import math
from dataclasses import replace

from pipeline.model.config.attention import RopeConfig
from pipeline.model.files.settings import Settings


def rope_from_json(settings: Settings, context: int) -> RopeConfig:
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


def rope_from_gguf(settings: Settings, context: int, head_dim: int) -> RopeConfig:
    settings.expect("rope.dimension_count", (head_dim,), "partial rotary embeddings")
    settings.expect("rope.scaling.attn_factor", (1,), "a rescaled rotation")
    theta = settings.decimal("rope.freq_base", 10000.0)
    # Early files have only `scale_linear`, and some write a factor of 0 for none.
    key = "rope.scaling.factor" if settings.get("rope.scaling.factor") else "rope.scale_linear"
    factor = settings.decimal(key) if settings.get(key) else 1.0
    scaling = settings.get("rope.scaling.type", "linear")
    if scaling == "none" or (scaling == "linear" and factor == 1):
        return RopeConfig(theta)
    if scaling == "linear":
        return RopeConfig(theta, scaling, factor)
    if scaling != "yarn":
        raise settings.unsupported(f"the rope scaling {scaling!r:.40}")
    settings.expect("rope.scaling.yarn_ext_factor", (1,), "a variant of YaRN")
    settings.expect("rope.scaling.yarn_log_multiplier", (0,), "a variant of YaRN")
    return RopeConfig(
        theta,
        scaling,
        factor,
        original_context=settings.integer("rope.scaling.original_context_length", context),
        beta_fast=settings.decimal("rope.scaling.yarn_beta_fast", RopeConfig.beta_fast),
        beta_slow=settings.decimal("rope.scaling.yarn_beta_slow", RopeConfig.beta_slow),
        truncate=bool(settings.get("rope.scaling.yarn_truncate", True)),
        attention_factor=settings.decimal(
            "rope.scaling.yarn_attn_factor", yarn_attention_factor(factor)
        ),
    )


def yarn_attention_factor(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def scaled_context(stated: int, rope: RopeConfig) -> int:
    """The context that a model supports. Configs often state the one from before scaling."""
    if rope.scaling in ("linear", "dynamic"):
        return max(stated, int(stated * rope.factor))
    if rope.scaling == "yarn":
        return max(stated, int(rope.original_context * rope.factor))
    return stated
