"""The dense Qwen2, which has biases on q, k and v, and Qwen3, which has norms on q and k."""

from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.transformers_config import JsonKeys


def _from_json(keys: JsonKeys, **options: Any) -> ModelConfig:
    attention, mlp, windows = keys.attention(**options), keys.mlp(), [0] * keys.layers
    if keys.get("use_sliding_window"):
        first = keys.integer("max_window_layers", low=0)
        windows = keys.windows(layer >= first for layer in range(keys.layers))
    return keys.model(BlockConfig(replace(attention, window=w), mlp) for w in windows)


def from_gguf(keys: GgufKeys, **options: Any) -> ModelConfig:
    attention, mlp = keys.attention(**options), keys.mlp()
    return keys.model(BlockConfig(replace(attention, window=w), mlp) for w in keys.windows())


_QWEN2 = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN3 = _QWEN2 | {"head_dim": 128}

READERS = (
    Safetensors("qwen2", partial(_from_json, qkv_bias=True, output_bias=False), defaults=_QWEN2),
    Safetensors("qwen3", partial(_from_json, head_norms=True), defaults=_QWEN3),
    Gguf("qwen2", from_gguf),
    Gguf("qwen3", partial(from_gguf, head_norms=True)),
)
