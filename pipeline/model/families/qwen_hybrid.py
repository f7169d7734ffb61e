"""What Qwen3-Next and Qwen3.5 share: gated delta nets, and gated attention in every few layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.errors import InputError
from pipeline.model.config import OUTPUT_NORM, BlockConfig, ModelConfig, PartConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.config.recurrent import DeltaNetConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Safetensors
from pipeline.model.files.rules import Rules, plus_one, stored
from pipeline.model.files.settings import (
    rope_from_gguf,
    rope_from_json,
    scan_sizes,
    scan_sizes_from_gguf,
)
from pipeline.model.files.tensor import Tensor
from pipeline.model.files.transformers_config import JsonKeys

from .qwen_moe import feed_forwards


def _by_interval(keys: JsonKeys | GgufKeys) -> list[bool]:
    interval = keys.integer("full_attention_interval", 4)
    return [(layer + 1) % interval != 0 for layer in range(keys.layers)]


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("attn_output_gate", (True,), "attention with no output gate")
    keys.expect("output_gate_type", ("silu", "swish"), "a delta net gated by other than SiLU")
    heads, key_heads = "linear_num_value_heads", "linear_num_key_heads"
    values = keys.integer(heads) * keys.integer("linear_value_head_dim")
    sizes = scan_sizes(
        keys, heads, key_heads, "linear_key_head_dim", "linear_conv_kernel_dim", values=values
    )
    kinds = keys.layer_types("linear_attention", "full_attention") or []
    linear = [kind == "linear_attention" for kind in kinds] or _by_interval(keys)
    rope = rope_from_json(keys, keys.context, keys.integer("head_dim"))
    mixers = keys.attention(rope=rope, head_norms=True, gated=True), DeltaNetConfig(*sizes)
    routed = keys.get("num_experts")
    parts = feed_forwards(keys, shared=True) if routed else [keys.mlp()] * keys.layers
    return keys.model(map(BlockConfig, (mixers[flag] for flag in linear), parts))


def from_gguf(keys: GgufKeys, tiled: bool) -> ModelConfig:
    key = "attention.recurrent_layers"
    linear = keys.counts_by_layer(key) if keys.get(key) else _by_interval(keys)
    feed_forward: PartConfig
    if keys.get("expert_count"):
        counts = "expert_count", "expert_used_count", "expert_feed_forward_length"
        shared = keys.integer("expert_shared_feed_forward_length")
        feed_forward = ExpertsConfig(
            *map(keys.integer, counts), shared_width=shared, shared_gate=True
        )
    else:
        feed_forward = keys.mlp()
    delta_net = DeltaNetConfig(*scan_sizes_from_gguf(keys), tiled=tiled)
    rope = rope_from_gguf(keys, keys.context, keys.integer("attention.key_length"), partial=True)
    mixers = keys.attention(rope=rope, head_norms=True, gated=True), delta_net
    return keys.model(BlockConfig(mixers[bool(f)], feed_forward) for f in linear)


def _convolution(for_mlx: bool, stored: Tensor) -> Tensor:
    """mlx-lm adds 1 to these families' norms, and swaps these axes at the same time."""
    if (stored.shape[1:2] != (1,) and stored.shape[2:] == (1,)) == for_mlx:
        return stored
    raise InputError(
        "This model's config says MLX, but its tensors are not as mlx-lm converts them."
        if for_mlx
        else "This model was converted for MLX but not quantised, which is not supported. "
        "Use its original weights, or a quantisation of it."
    )


_NORMS = {
    "attn_norm": "input_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
}
_MLX_RULES: Rules = {
    **{name: stored(norm) for name, norm in _NORMS.items()},
    "ssm_conv1d": stored("linear_attn.conv1d").then(partial(_convolution, True)),
}
GGUF_RULES: Rules = {"ffn_norm": stored("post_attention_norm")}
JSON_RULES: Rules = {
    **{name: plus_one(norm) for name, norm in _NORMS.items()},
    "ssm_conv1d": stored("linear_attn.conv1d").then(partial(_convolution, False)),
    "ssm_dt.bias": stored("linear_attn.dt_bias"),
    "ssm_a": stored("linear_attn.A_log").mapped(lambda log: -np.exp(log)),
    "ssm_norm": stored("linear_attn.norm"),
    "ssm_out": stored("linear_attn.out_proj"),
}
_DEFAULTS = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "norm_topk_prob": True,
}
_ENDS: Rules = {OUTPUT_NORM: plus_one("model.norm.weight")}


def safetensors(name: str, layer: Callable[[object, object], Rules]) -> tuple[Safetensors, ...]:
    """The readers of transformers' files and of MLX's."""
    own = Safetensors(name, _from_json, layer, _ENDS, defaults=_DEFAULTS)
    return own, replace(
        own,
        layer=lambda mixer, feed_forward: {**layer(mixer, feed_forward), **_MLX_RULES},
        ends={},
        when=lambda keys: keys.get("quantization"),
    )
