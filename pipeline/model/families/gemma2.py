"""Gemma 2: every other layer slides, and both the scores and the logits have a soft cap."""

from dataclasses import replace

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.transformers_config import JsonKeys

from . import gemma3


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("use_bidirectional_attention", (False,), "bidirectional attention")
    windows = keys.windows(layer % 2 == 0 for layer in range(keys.layers))
    cap = gemma3.soft_cap(keys, "attn_logit_softcapping")
    return _model(keys, keys.number("query_pre_attn_scalar"), cap, windows)


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    """The first files state neither the window nor the caps, which all three models share."""
    dim = keys.integer("attention.key_length")
    if keys.hidden == 4608:  # the file has no key for the scale, which only the 27B sets otherwise
        dim = keys.hidden // keys.integer("attention.head_count")
    cap = gemma3.soft_cap(keys, "attn_logit_softcapping", 50.0)
    model = _model(keys, dim, cap, keys.windows(2, usual=4096))
    return replace(model, logit_cap=gemma3.soft_cap(keys, "final_logit_softcapping", 30.0))


def _model(keys: JsonKeys | GgufKeys, scalar: float, cap: float, windows: list[int]) -> ModelConfig:
    attention = keys.attention(scale=scalar**-0.5, soft_cap=cap, post_norm=True)
    mlp = keys.mlp(activation="gelu_tanh", post_norm=True)
    return gemma3.model(keys, [BlockConfig(replace(attention, window=w), mlp) for w in windows])


_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}

READERS = (
    Safetensors("gemma2", _from_json, gemma3.json_rules, gemma3.ENDS, defaults=_DEFAULTS),
    Gguf("gemma2", _from_gguf),
)
