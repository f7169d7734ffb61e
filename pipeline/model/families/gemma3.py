"""Gemma 3: mostly sliding layers with a rope of their own, and a norm after each part."""

from dataclasses import replace

from pipeline.model.config import OUTPUT_NORM, BlockConfig, ModelConfig
from pipeline.model.config.attention import RopeConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.rules import Rules, plus_one
from pipeline.model.files.settings import rope_from_json
from pipeline.model.files.transformers_config import JsonKeys

_PERIOD = 6  # every sixth layer sees the whole sequence


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("use_bidirectional_attention", (False,), "bidirectional attention")
    keys.expect("attn_logit_softcapping", (0,), "soft-capping")
    scale = keys.number("query_pre_attn_scalar") ** -0.5
    local = _rope(keys, "sliding_attention", keys.number("rope_local_base_freq"), None)
    whole = _rope(keys, "full_attention", keys.number("rope_theta"), keys.get("rope_scaling"))
    attention = keys.attention(rope=whole, scale=scale, head_norms=True, post_norm=True)
    mlp = keys.mlp(activation="gelu_tanh", post_norm=True)
    period = keys.integer("sliding_window_pattern", _PERIOD)
    windows = keys.windows((layer + 1) % period > 0 for layer in range(keys.layers))
    mixers = (replace(attention, window=w, rope=local) if w else attention for w in windows)
    return model(keys, [BlockConfig(mixer, mlp) for mixer in mixers])


def model(keys: JsonKeys | GgufKeys, blocks: list[BlockConfig]) -> ModelConfig:
    """The ends that every Gemma has."""
    keys.expect("hidden_activation", ("gelu_pytorch_tanh",), "an activation other than GELU")
    keys.get("hidden_act")  # some configs have it, and it has no effect
    cap, scale = soft_cap(keys, "final_logit_softcapping"), keys.hidden**0.5
    return keys.model(blocks, embedding_scale=scale, context=keys.context, logit_cap=cap)


def soft_cap(keys: JsonKeys | GgufKeys, key: str, usual: float = 0.0) -> float:
    return keys.decimal(key, usual) if keys.get(key, usual) else 0.0


def _rope(keys: JsonKeys, kind: str, theta: float, scaling: object) -> RopeConfig:
    """Newer configs have parameters for each kind of layer, and older ones top-level keys."""
    by_kind = keys.get("rope_parameters") or {"full_attention": {}}
    own = by_kind.get(kind) or {} if isinstance(by_kind, dict) else None
    if not isinstance(own, dict) or not {"full_attention", "sliding_attention"} & set(by_kind):
        raise keys.invalid("rope_parameters", "an object for each layer type")
    if scaling is not None and not isinstance(scaling, dict):
        raise keys.invalid("rope_scaling", "an object")
    values = {"rope_theta": theta, "rope_parameters": own | (scaling or {})}
    return rope_from_json(replace(keys, values=values), keys.context)


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    attention = keys.attention(head_norms=True, post_norm=True)
    if keys.layers == 62:  # the file has no key for the scale, which only the 27B sets otherwise
        attention = replace(attention, scale=(keys.hidden // attention.heads) ** -0.5)
    local = RopeConfig(keys.decimal("rope.freq_base_swa", 10000.0))
    mlp = keys.mlp(activation="gelu_tanh", post_norm=True)
    windows = keys.windows(_PERIOD)
    mixers = (replace(attention, window=w, rope=local) if w else attention for w in windows)
    return model(keys, [BlockConfig(mixer, mlp) for mixer in mixers])


def json_rules(mixer: object, mlp: object) -> Rules:
    return {
        "attn_norm": plus_one("input_layernorm"),
        "attn_q_norm": plus_one("self_attn.q_norm"),
        "attn_k_norm": plus_one("self_attn.k_norm"),
        "post_attention_norm": plus_one("post_attention_layernorm"),
        "ffn_norm": plus_one("pre_feedforward_layernorm"),
        "post_ffw_norm": plus_one("post_feedforward_layernorm"),
    }


# The multimodal checkpoints leave out every key that has its default.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
ENDS = {OUTPUT_NORM: plus_one("model.norm.weight")}

READERS = (
    Safetensors("gemma3", _from_json, json_rules, ENDS, defaults=_DEFAULTS),
    Safetensors("gemma3_text", _from_json, json_rules, ENDS, defaults=_DEFAULTS),
    Gguf("gemma3", _from_gguf),
)
