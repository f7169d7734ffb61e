"""LFM2, dense and with experts: most layers have a short gated convolution, and no attention."""

from dataclasses import replace

from pipeline.model.config import OUTPUT_NORM, BlockConfig, ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig, MlpConfig
from pipeline.model.config.recurrent import MAX_TAPS, ShortConvConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors, expert_rules
from pipeline.model.files.rules import Rules, stored
from pipeline.model.files.transformers_config import JsonKeys


def _dense(keys: JsonKeys) -> ModelConfig:
    width = keys.integer("block_ff_dim" if keys.get("block_ff_dim") else "intermediate_size")
    if keys.get("block_auto_adjust_ff_dim"):
        width = int(2 * width / 3)
        if keys.get("block_ffn_dim_multiplier"):
            step = keys.integer("block_multiple_of")
            width = -(-int(keys.number("block_ffn_dim_multiplier") * width) // step) * step
    return _from_json(keys, [MlpConfig(width)] * keys.layers)


def _sparse(keys: JsonKeys) -> ModelConfig:
    experts = ExpertsConfig(
        keys.integer("num_experts"),
        keys.integer("num_experts_per_tok"),
        keys.integer("moe_intermediate_size"),
        scoring="sigmoid",
        normalise=bool(keys.get("norm_topk_prob")),
        scale=keys.number("routed_scaling_factor", 1),
        choice_bias=bool(keys.get("use_expert_bias")),
    )
    dense = keys.integer("num_dense_layers", 2, low=0)
    return _from_json(keys, [keys.mlp() if i < dense else experts for i in range(keys.layers)])


def _from_json(keys: JsonKeys, parts: list[MlpConfig | ExpertsConfig]) -> ModelConfig:
    attending = keys.get("full_attn_idxs", list(range(keys.layers)))
    if kinds := keys.layer_types("conv", "full_attention"):
        attending = [layer for layer, kind in enumerate(kinds) if kind != "conv"]
    if not isinstance(attending, list):
        raise keys.invalid("full_attn_idxs", "a list of layers")
    taps, bias = keys.integer("conv_L_cache", 3, 2, MAX_TAPS), bool(keys.get("conv_bias"))
    mixers = ShortConvConfig(keys.hidden, taps, bias), keys.attention(head_norms=True)
    blocks = (BlockConfig(mixers[layer in attending], part) for layer, part in enumerate(parts))
    return keys.model(blocks, norm_eps=keys.number("norm_eps", 1e-5))


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    taps = keys.integer("shortconv.l_cache", low=2, high=MAX_TAPS)
    conv = ShortConvConfig(keys.hidden, taps, "shortconv.conv.bias" in keys.tensors)
    mixers = [
        keys.attention(kv_heads=count, head_norms=True, window=window) if count else conv
        for count, window in zip(
            keys.counts_by_layer("attention.head_count_kv"), keys.windows(), strict=True
        )
    ]
    parts: list[MlpConfig | ExpertsConfig] = [keys.mlp()] * keys.layers
    if keys.get("expert_count"):
        keys.expect("expert_gating_func", (2,), "another scoring of experts than LFM2's")
        names = "expert_count", "expert_used_count", "expert_feed_forward_length"
        count, used, width = map(keys.integer, names)
        experts = ExpertsConfig(count, used, width, scoring="sigmoid", choice_bias=True)
        experts = replace(experts, scale=keys.decimal("expert_weights_scale", 1))
        dense = keys.integer("leading_dense_block_count", 0, low=0)
        parts[dense:] = [experts] * len(parts[dense:])
    return keys.model(map(BlockConfig, mixers, parts))


_NAMES = "w1", "w3", "w2"  # gate, up and down


def _rules(mixer: object, part: object) -> Rules:
    rules = {
        "attn_norm": stored("operator_norm"),
        "attn_output": stored("self_attn.out_proj"),
        **{f"attn_{name}_norm": stored(f"self_attn.{name}_layernorm") for name in "qk"},
        **{f"shortconv.{name}": stored(f"conv.{name}") for name in ("in_proj", "conv", "out_proj")},
        "ffn_norm": stored("ffn_norm"),
        "ffn_gate_inp": stored("feed_forward.gate"),
        "exp_probs_b.bias": stored("feed_forward.expert_bias"),
    }
    if isinstance(part, ExpertsConfig):
        return {**rules, **expert_rules("feed_forward.experts", part.count, part.width, _NAMES)}
    pairs = zip(("gate", "up", "down"), _NAMES, strict=True)
    return rules | {
        f"ffn_{ours}": stored(f"feed_forward.{theirs}", f"feed_forward.{ours}_proj")
        for ours, theirs in pairs
    }


_ENDS = {OUTPUT_NORM: stored("model.embedding_norm.weight")}
_GGUF_ENDS = {OUTPUT_NORM: stored("token_embd_norm.weight", OUTPUT_NORM)}
_SHARED = {"num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": True}
_DENSE = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256}
_SPARSE = {"norm_topk_prob": True, "use_expert_bias": True}

READERS = (
    Safetensors("lfm2", _dense, _rules, _ENDS, defaults=_SHARED | _DENSE),
    Safetensors("lfm2_moe", _sparse, _rules, _ENDS, defaults=_SHARED | _SPARSE),
    Gguf("lfm2", _from_gguf, ends=_GGUF_ENDS),
    Gguf("lfm2moe", _from_gguf, ends=_GGUF_ENDS),
)
