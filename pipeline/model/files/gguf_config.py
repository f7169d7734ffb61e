"""GGUF metadata -> ModelConfig."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.model.architectures import Architecture
from pipeline.model.config import ModelConfig, RopeConfig
from pipeline.model.files.settings import (
    MAX_LAYERS,
    Settings,
    checked,
    scaled_context,
    yarn_attention_factor,
)


def config_from_gguf(
    metadata: Mapping[str, Any], architecture: Architecture, label: str, embedding_rows: int | None
) -> ModelConfig:
    """`embedding_rows` is None when the embedding is in a part that this rank does not have."""
    settings = Settings(metadata, label, f"{architecture.name}.")
    settings.expect("expert_count", (0,), "a mixture of experts")
    settings.expect("attention.causal", (True,), "bidirectional attention")
    settings.expect("hidden_activation", ("silu", "swish"), "an activation other than SiLU")
    for key in ("embedding_scale", "residual_scale", "logit_scale"):
        settings.expect(key, (0, 1), "scaled activations")

    layers = settings.integer("block_count", high=MAX_LAYERS)
    hidden, heads = settings.integer("embedding_length"), settings.integer("attention.head_count")
    head_dim = settings.integer("attention.key_length", hidden // heads)
    settings.expect("attention.value_length", (head_dim,), "keys and values of different lengths")
    settings.expect("rope.dimension_count", (head_dim,), "partial rotary embeddings")
    vocabulary = embedding_rows or settings.get("vocab_size")
    if vocabulary is None and isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        vocabulary = len(tokens)  # the converter pads the list to the embedding's rows
    stated_context = settings.integer("context_length")
    rope = _rope(settings, stated_context)
    config = ModelConfig(
        architecture=architecture.name,
        layers=layers,
        hidden=hidden,
        feed_forward=settings.integer("feed_forward_length"),
        heads=heads,
        kv_heads=settings.integer("attention.head_count_kv", heads),
        head_dim=head_dim,
        vocabulary=embedding_rows or settings.integer("vocab_size", vocabulary),
        context=scaled_context(stated_context, rope),
        norm_eps=_decimal(settings, "attention.layer_norm_rms_epsilon"),
        rope=rope,
        windows=_windows(settings, layers),
    )
    return checked(config, label)


def _decimal(settings: Settings, key: str, default: float | None = None) -> float:
    """A stored float32 as the decimal it was made from: 1e-05, not 9.999999747e-06."""
    value = settings.number(key, default)
    return value if settings.get(key) is None else float(str(np.float32(value)))


def _rope(settings: Settings, context: int) -> RopeConfig:
    settings.expect("rope.scaling.attn_factor", (1,), "a rescaled rotation")
    theta = _decimal(settings, "rope.freq_base", 10000.0)
    # Early files have only `scale_linear`, and some write a factor of 0 for none.
    key = "rope.scaling.factor" if settings.get("rope.scaling.factor") else "rope.scale_linear"
    factor = _decimal(settings, key) if settings.get(key) else 1.0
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
        beta_fast=_decimal(settings, "rope.scaling.yarn_beta_fast", RopeConfig.beta_fast),
        beta_slow=_decimal(settings, "rope.scaling.yarn_beta_slow", RopeConfig.beta_slow),
        truncate=bool(settings.get("rope.scaling.yarn_truncate", True)),
        attention_factor=_decimal(
            settings, "rope.scaling.yarn_attn_factor", yarn_attention_factor(factor)
        ),
    )


def _windows(settings: Settings, layers: int) -> tuple[int, ...]:
    """llama.cpp's converter writes no window for these families, but other writers may."""
    window = settings.integer("attention.sliding_window", 0, low=0)
    pattern = settings.get("attention.sliding_window_pattern", [True] * layers)
    if not isinstance(pattern, list) or len(pattern) != layers:
        raise settings.invalid("attention.sliding_window_pattern", f"a list of {layers} flags")
    return tuple(window if slides else 0 for slides in pattern)
