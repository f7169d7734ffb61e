"""SmolLM3: Llama, but with no rope in every fourth layer."""

from dataclasses import replace

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.transformers_config import JsonKeys

from .llama import paired_in_gguf


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("use_sliding_window", (False,), "a sliding window")
    keys.layer_types("full_attention")
    # In spite of its name, the list has a 1 for each layer with a rope.
    return _model(keys, "no_rope_layers", keys.integer("no_rope_layer_interval", 4))


def _model(keys: JsonKeys | GgufKeys, key: str, period: int) -> ModelConfig:
    turns = keys.get(key, [(layer + 1) % period for layer in range(keys.layers)])
    if not isinstance(turns, list) or len(turns) != keys.layers:
        raise keys.invalid(key, f"a list of {keys.layers} flags")
    attention, mlp = keys.attention(), keys.mlp()
    still = replace(attention, rope=None)
    return keys.model(BlockConfig(attention if flag else still, mlp) for flag in turns)


_DEFAULTS = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}

READERS = (
    Safetensors("smollm3", _from_json, defaults=_DEFAULTS),
    Gguf("smollm3", lambda keys: _model(keys, "attention.rope_pattern", 4), paired_in_gguf),
)
