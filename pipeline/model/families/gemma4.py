"""Gemma 4, whose layers that see everything have wider heads than those that slide.

The mixture has experts beside its MLP. In the E-models, each layer has an input of its own from the
token, and the last layers attend to the caches of two earlier ones.
"""

from dataclasses import replace
from typing import Any

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import AttentionConfig, RopeConfig
from pipeline.model.config.ending import LAYER_EMBEDDINGS, EndingConfig
from pipeline.model.config.feed_forward import ExpertsConfig, MlpConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors, expert_rules
from pipeline.model.files.rules import Rules, stored
from pipeline.model.files.settings import Settings
from pipeline.model.files.transformers_config import JsonKeys

from . import gemma3

_NORMS: dict[str, Any] = {"head_norms": True, "value_norm": True, "post_norm": True}
_SCALED = "a scaled rope in Gemma 4"


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("use_bidirectional_attention", ("vision", False), "bidirectional attention")
    keys.expect("rope_scaling", ({},), _SCALED)
    keys.expect("attention_bias", (False,), "biases in attention")
    windows = [*keys.windows((layer + 1) % 6 > 0 for layer in range(keys.layers))[:-1], 0]
    mixers = [_json_attention(keys, layer, window) for layer, window in enumerate(windows)]
    shared, width = keys.integer("num_kv_shared_layers", 0, 0), keys.integer("intermediate_size")
    widths = [width] * keys.layers
    if shared and keys.get("use_double_wide_mlp"):
        widths[-shared:] = [2 * width] * len(widths[-shared:])
    names = "num_experts", "top_k_experts", "moe_intermediate_size"
    experts = list(map(keys.integer, names)) if keys.get("enable_moe_block") else []
    own_input = keys.integer("hidden_size_per_layer_input", 0, low=0)
    if own_input and keys.integer("vocab_size_per_layer_input") != keys.integer("vocab_size"):
        raise keys.invalid("vocab_size_per_layer_input", "the size of the vocabulary")
    return _model(keys, mixers, shared, widths, experts, own_input)


def _json_attention(keys: JsonKeys, layer: int, window: int) -> AttentionConfig:
    """Published configs have keys for the global layers, and transformers saves a map by layer."""
    one_matrix = bool(keys.get("attention_k_eq_v")) and not window
    own: Any = {} if window else {"head_dim": keys.get("global_head_dim")}
    if one_matrix and (count := keys.get("num_global_key_value_heads")):
        own["num_key_value_heads"] = count
    if (by_layer := keys.get("per_layer_config")) is not None:
        own = _by_number(keys, by_layer).get(layer, {})
    if not isinstance(own, dict) or set(own) - {"head_dim", "num_key_value_heads"}:
        raise keys.invalid("per_layer_config", "the sizes of some layers' heads")
    keys = replace(keys, values={**keys.values, **own})
    ropes = keys.get("rope_parameters")
    kind = "sliding_attention" if window else "full_attention"
    if not isinstance(ropes, dict) or not isinstance(ropes.get(kind), dict):
        raise keys.invalid("rope_parameters", "an object for each layer type")
    rope = _rope(Settings(ropes[kind], keys.label), keys.integer("head_dim") // 2)
    return keys.attention(rope=rope, window=window, scale=1.0, keys_are_values=one_matrix, **_NORMS)


def _by_number(keys: JsonKeys, by_layer: object) -> dict[int, object]:
    if not isinstance(by_layer, dict) or not all(k.isdecimal() and len(k) < 9 for k in by_layer):
        raise keys.invalid("per_layer_config", "an object with layers' numbers as its keys")
    return {int(number): own for number, own in by_layer.items()}


def _rope(own: Settings, pairs: int) -> RopeConfig:
    key = "rope_type" if own.get("rope_type") else "type"
    own.expect(key, ("default", "proportional"), _SCALED)
    own.expect("factor", (1,), _SCALED)
    share = own.number("partial_rotary_factor", 1) if own.get(key) == "proportional" else 1
    return RopeConfig(own.number("rope_theta"), still_pairs=max(pairs - int(share * pairs), 0))


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    for key in "rope.scaling.factor", "rope.scale_linear", "rope.scaling.attn_factor":
        keys.expect(key, (0, 1), _SCALED)
    shared = keys.integer("attention.shared_kv_layers", 0, low=0)
    # No key says that keys are values. Only such models have their heads counted by layer.
    one_matrix = isinstance(keys.get("attention.head_count_kv"), list) and not shared

    def attention(window: int, kv_heads: int) -> AttentionConfig:
        own = "_swa" if window else ""
        dim = keys.integer(f"attention.key_length{own}")
        keys.expect(f"attention.value_length{own}", (dim,), "keys and values of different lengths")
        keys.expect(f"rope.dimension_count{own}", (dim,), "partial rotary embeddings")
        heads = keys.integer("attention.head_count")
        keys.check_heads(heads, kv_heads, dim)
        rope = RopeConfig(keys.decimal(f"rope.freq_base{own}"), takes_divisors=not window)
        mixer = AttentionConfig(heads, kv_heads, dim, 1.0, rope, window)
        return replace(mixer, keys_are_values=one_matrix and not window, **_NORMS)

    mixers = list(map(attention, keys.windows(6), keys.counts_by_layer("attention.head_count_kv")))
    names = "expert_count", "expert_used_count", "expert_feed_forward_length"
    experts = list(map(keys.integer, names)) if keys.get("expert_count") else []
    own_input = keys.integer("embedding_length_per_layer_input", 0, low=0)
    widths = keys.counts_by_layer("feed_forward_length")
    return _model(keys, mixers, shared, widths, experts, own_input)


def _model(
    keys: JsonKeys | GgufKeys,
    mixers: list[AttentionConfig],
    shared: int,
    widths: list[int],
    experts: list[int],
    own_input: int,
) -> ModelConfig:
    """The last `shared` layers each use the last cache of their kind."""
    layers, first = len(mixers), max(len(mixers) - shared, 0)
    sources = {mixer: layer for layer, mixer in enumerate(mixers[:first])}
    if not sources.keys() >= set(mixers):
        raise keys.unsupported("layers that have no earlier cache to share")
    mixers[first:] = [replace(mixer, source=sources[mixer]) for mixer in mixers[first:]]

    def part(width: int) -> MlpConfig | ExpertsConfig:
        if not experts:
            return MlpConfig(width, activation="gelu_tanh", post_norm=True)
        count, used, each = experts
        return ExpertsConfig(
            count, used, each, activation="gelu_tanh", shared_width=width, own_norms=True
        )

    model = gemma3.model(keys, list(map(BlockConfig, mixers, map(part, widths))))
    endings = (
        EndingConfig(own_input, model.vocabulary, layers, layer) if own_input else EndingConfig()
        for layer in range(layers)
    )
    blocks = (replace(block, ending=one) for block, one in zip(model.blocks, endings, strict=True))
    return replace(model, blocks=tuple(blocks), keeps_embedding=bool(own_input))


def _json_rules(mixer: object, part: MlpConfig | ExpertsConfig) -> Rules:
    rules = {
        "post_attention_norm": stored("post_attention_layernorm"),
        "ffn_norm": stored("pre_feedforward_layernorm"),
        "post_ffw_norm": stored("post_feedforward_layernorm"),
    }
    if not isinstance(part, ExpertsConfig):
        return rules
    return {
        **rules,
        **expert_rules("experts", part.count, part.width),
        **{f"ffn_{name}_shexp": stored(f"mlp.{name}_proj") for name in ("gate", "up", "down")},
        "ffn_gate_inp": stored("router.proj"),
        "ffn_gate_inp.scale": stored("router.scale"),
        "ffn_expert_scales": stored("router.per_expert_scale"),
        "pre_ffw_norm_2": stored("pre_feedforward_layernorm_2"),
        "post_ffw_norm_1": stored("post_feedforward_layernorm_1"),
        "post_ffw_norm_2": stored("post_feedforward_layernorm_2"),
    }


def _gguf_rules(mixer: object, part: object) -> Rules:
    rules = {f"ffn_{name}_shexp": stored(f"ffn_{name}") for name in ("gate", "up", "down")}
    return rules | {"ffn_expert_scales": stored("ffn_down_exps.scale")}


def _own_input(projection: str, norm: str, ending: EndingConfig) -> Rules:
    """One matrix and one norm serve all layers."""
    if not ending.width:
        return {}
    rows = stored(projection).part(ending.layer, *[ending.width] * ending.layers)
    return {"per_layer_model_proj": rows, "per_layer_proj_norm": stored(norm)}


def _json_ending(ending: EndingConfig) -> Rules:
    names = "/model.per_layer_model_projection", "/model.per_layer_projection_norm"
    return {
        **_own_input(*names, ending),
        "layer_output_scale.weight": stored("layer_scalar"),
        "inp_gate": stored("per_layer_input_gate"),
        "proj": stored("per_layer_projection"),
        "post_norm": stored("post_per_layer_input_norm"),
    }


def _gguf_ending(ending: EndingConfig) -> Rules:
    return _own_input("/per_layer_model_proj", "/per_layer_proj_norm", ending)


_UNIFIED = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "tie_word_embeddings": True,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
}
_FIRST = _UNIFIED | {
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
}
_JSON = Safetensors(
    "gemma4_text",
    _from_json,
    _json_rules,
    {LAYER_EMBEDDINGS: stored("model.embed_tokens_per_layer.weight")},
    # The published E-models keep these also in the layers that use another's cache.
    skipped=r".*\.self_attn\.(k_proj|v_proj|k_norm)\.weight",
    ending=_json_ending,
    defaults=_FIRST,
)
# Only the rope's divisors keep a global head's slow pairs still.
_GGUF = Gguf("gemma4", _from_gguf, _gguf_rules, ending=_gguf_ending, needs_rope_tensors=True)

READERS = (
    _JSON,
    replace(_JSON, name="gemma4_unified_text", defaults=_UNIFIED),
    _GGUF,
    replace(
        _GGUF,
        skipped=r"blk\.[0-9]+\.attn_(k|v|k_norm)\.weight",
        when=lambda keys: keys.get("attention.shared_kv_layers"),
    ),
)
