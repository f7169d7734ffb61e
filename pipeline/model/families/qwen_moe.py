"""Qwen2-MoE, which has a gated shared expert, and Qwen3-MoE. Either may have dense layers."""

from dataclasses import replace
from functools import partial

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig, MlpConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.transformers_config import JsonKeys

from . import mixtral


def feed_forwards(keys: JsonKeys, shared: bool) -> list[ExpertsConfig | MlpConfig]:
    """One for each layer."""
    count_key = "num_local_experts" if keys.get("num_local_experts") else "num_experts"
    experts = ExpertsConfig(
        keys.integer(count_key),
        keys.integer("num_experts_per_tok"),
        keys.integer("moe_intermediate_size"),
        normalise=bool(keys.get("norm_topk_prob")),
        shared_width=keys.integer("shared_expert_intermediate_size") if shared else 0,
        shared_gate=shared,
    )
    dense, step = keys.get("mlp_only_layers", []), keys.integer("decoder_sparse_step", 1)
    if not isinstance(dense, list):
        raise keys.invalid("mlp_only_layers", "a list of layer numbers")
    return [keys.mlp() if i in dense or (i + 1) % step else experts for i in range(keys.layers)]


def _qwen2(keys: JsonKeys) -> ModelConfig:
    attention = keys.attention(qkv_bias=bool(keys.get("qkv_bias")), output_bias=False)
    windows = [0] * keys.layers
    if keys.get("use_sliding_window"):  # unlike the dense Qwen2's: even layers, and the first ones
        end = keys.integer("max_window_layers", low=0)
        windows = keys.windows(layer % 2 == 0 and layer < end for layer in range(keys.layers))
    mixers = [replace(attention, window=window) for window in windows]
    return keys.model(map(BlockConfig, mixers, feed_forwards(keys, shared=True)))


def _qwen3(keys: JsonKeys) -> ModelConfig:
    window = keys.integer("sliding_window", 0, low=0) if keys.get("use_sliding_window") else 0
    attention = keys.attention(head_norms=True, window=window)
    return keys.model(BlockConfig(attention, part) for part in feed_forwards(keys, shared=False))


def from_gguf(keys: GgufKeys, qwen3: bool) -> ModelConfig:
    """Files seldom say whether routing weights are normalised. Every released Qwen3's are."""
    experts = mixtral.experts_from_gguf(keys)
    dense = experts.width  # early files state no other, and this is then the shared expert's
    experts = replace(
        experts,
        width=keys.integer("expert_feed_forward_length", dense // experts.used),
        normalise=bool(keys.get("expert_weights_norm", qwen3)),
        shared_width=0 if qwen3 else keys.integer("expert_shared_feed_forward_length", dense),
        shared_gate=not qwen3,
    )
    attention = keys.attention(head_norms=qwen3)
    return keys.model(BlockConfig(replace(attention, window=w), experts) for w in keys.windows())


_QWEN3 = {"max_position_embeddings": 32768, "sliding_window": 4096}
_QWEN2 = _QWEN3 | {"max_window_layers": 28, "qkv_bias": True}

READERS = (
    Safetensors("qwen2_moe", _qwen2, defaults=_QWEN2),
    Safetensors("qwen3_moe", _qwen3, defaults=_QWEN3),
    Gguf("qwen2moe", partial(from_gguf, qwen3=False)),
    Gguf("qwen3moe", partial(from_gguf, qwen3=True)),
)
