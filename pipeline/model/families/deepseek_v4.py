"""DeepSeek V4: four streams, attention to a window and to pooled entries, and routes by token."""

from dataclasses import replace

from pipeline.model.config import EMBEDDING, OUTPUT, OUTPUT_NORM, ModelConfig
from pipeline.model.config.attention import RopeConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.config.pooled import MAX_SIZE, CompressedConfig, EntriesConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors, expert_rules
from pipeline.model.files.rules import Rules, stored
from pipeline.model.files.settings import Settings, rope_from_gguf, rope_from_json
from pipeline.model.files.transformers_config import JsonKeys

from . import hyper_connected as shared

_SPARSE, _DENSE = "compressed_sparse_attention", "heavily_compressed_attention"
_RATES = {"sliding_attention": 0, _SPARSE: 4, _DENSE: 128}
_ROOT_SOFTPLUS = 4  # GGUF's number for it


def _kinds_by_ratio(keys: JsonKeys | GgufKeys, key: str) -> list[str]:
    """The list also has the draft layers'."""
    ratios, kinds = keys.get(key), {rate: kind for kind, rate in _RATES.items()}
    if not isinstance(ratios, list) or len(ratios) < keys.layers:
        raise keys.invalid(key, f"a list of at least {keys.layers} numbers")
    if any(type(ratio) is not int or ratio not in kinds for ratio in ratios[: keys.layers]):
        raise keys.unsupported("positions that are pooled other than by 4 or by 128")
    return [kinds[ratio] for ratio in ratios[: keys.layers]]


def _json_ropes(keys: JsonKeys, dim: int) -> tuple[RopeConfig, RopeConfig]:
    """For the layers that have only a window, and for the others. Only the second is scaled."""
    given = keys.get("rope_scaling") or keys.get("rope_parameters", {})
    if not isinstance(given, dict):
        raise keys.invalid("rope_scaling", "an object")
    share = keys.number("partial_rotary_factor", keys.integer("qk_rope_head_dim", dim // 8) / dim)
    pair = given.get("main"), given.get("compress")
    if not all(isinstance(one, dict) for one in pair):
        scaled = (
            {"attention_factor": 1.0} | given | {"rope_theta": keys.number("compress_rope_theta")}
        )
        pair = {"rope_theta": keys.number("rope_theta")}, scaled
    each = (
        Settings({"rope_parameters": one, "partial_rotary_factor": share}, keys.label)
        for one in pair
    )
    plain, pooled = (rope_from_json(one, keys.context, dim) for one in each)
    return plain, pooled


def _from_json(keys: JsonKeys) -> ModelConfig:
    keys.expect("num_key_value_heads", (1,), "several key-value heads")
    keys.expect("scoring_func", ("sqrtsoftplus",), "another scoring of experts than DeepSeek V4's")
    keys.expect("norm_topk_prob", (True,), "routing weights that are not normalised")
    keys.expect("n_shared_experts", (1,), "several shared experts")
    keys.expect("attention_bias", (False,), "biases in attention")
    dim, width = keys.integer("head_dim", high=MAX_SIZE), keys.integer("moe_intermediate_size")
    plain, pooled = _json_ropes(keys, dim)
    sizes = "q_lora_rank", "o_groups", "o_lora_rank", "sliding_window"
    q_rank, groups, group_rank, window = map(keys.integer, sizes)
    mixer = CompressedConfig(
        keys.integer("num_attention_heads"), dim, q_rank, groups, group_rank, window, plain
    )
    given = keys.get("compress_rates", _RATES)
    stated = Settings(given if isinstance(given, dict) else {}, keys.label)
    rates = {
        kind: keys.integer(f"compress_rate_{short}", stated.integer(kind), high=MAX_SIZE)
        for kind, short in ((_SPARSE, "csa"), (_DENSE, "hca"))
    }
    kinds = keys.layer_types(*_RATES) or _kinds_by_ratio(keys, "compress_ratios")
    hashed = [
        kind == "hash_moe"
        for kind in keys.layer_types("hash_moe", "moe", key="mlp_layer_types") or ()
    ]
    hashed = hashed or [
        layer < keys.integer("num_hash_layers", low=0) for layer in range(keys.layers)
    ]
    counts = keys.integer("n_routed_experts"), keys.integer("num_experts_per_tok")
    experts = ExpertsConfig(
        *counts, width, scale=keys.number("routed_scaling_factor"), shared_width=width
    )
    return _model(keys, mixer, pooled, rates, kinds, experts, hashed)


def _from_gguf(keys: GgufKeys) -> ModelConfig:
    keys.expect(
        "expert_gating_func", (_ROOT_SOFTPLUS,), "another scoring of experts than DeepSeek V4's"
    )
    keys.expect("expert_weights_norm", (True,), "routing weights that are not normalised")
    dim, width = (
        keys.integer("attention.key_length", high=MAX_SIZE),
        keys.integer("expert_feed_forward_length"),
    )
    scaled = rope_from_gguf(keys, keys.context, dim, partial=True)
    pooled = replace(
        scaled, theta=keys.decimal("attention.compress_rope_freq_base"), attention_factor=1.0
    )
    sizes = "head_count", "q_lora_rank", "output_group_count", "output_lora_rank", "sliding_window"
    heads, q_rank, groups, group_rank, window = (keys.integer(f"attention.{key}") for key in sizes)
    mixer = CompressedConfig(
        heads, dim, q_rank, groups, group_rank, window, RopeConfig(scaled.theta, dims=scaled.dims)
    )
    experts = ExpertsConfig(
        *(keys.integer("expert_count"), keys.integer("expert_used_count"), width),
        scale=keys.decimal("expert_weights_scale"),
        shared_width=width * keys.integer("expert_shared_count"),
    )
    hashed = [layer < keys.integer("hash_layer_count", low=0) for layer in range(keys.layers)]
    kinds = _kinds_by_ratio(keys, "attention.compress_ratios")
    return _model(keys, mixer, pooled, _RATES, kinds, experts, hashed)


def _model(
    keys: JsonKeys | GgufKeys,
    windowed: CompressedConfig,
    rope: RopeConfig,
    rates: dict[str, int],
    kinds: list[str],
    experts: ExpertsConfig,
    hashed: list[bool],
) -> ModelConfig:
    names = shared.JSON_INDEXER if isinstance(keys, JsonKeys) else shared.GGUF_INDEXER
    mixers = {"sliding_attention": windowed}
    for kind in {_SPARSE, _DENSE}.intersection(kinds):
        entries = EntriesConfig(windowed.head_dim, rates[kind], True, kind == _SPARSE)
        pooled = shared.indexer(keys, names, entries.rate, True, True) if kind == _SPARSE else None
        mixers[kind] = replace(windowed, rope=rope, entries=entries, pooled=pooled)
    experts = replace(
        experts, scoring="root_softplus", activation="clamped_silu", clamp=shared.swiglu_limit(keys)
    )
    parts = replace(experts, choice_bias=True), replace(experts, by_token=keys.model(()).vocabulary)
    pairs = ((mixers[kind], parts[flag]) for kind, flag in zip(kinds, hashed, strict=True))
    return shared.model(keys, shared.sinkhorn(keys, collapses_by_mean=False), pairs)


def _json_rules(mixer: object, experts: ExpertsConfig) -> Rules:
    """DeepSeek's own names, which transformers also saves, apart from one norm's.

    A matrix's second name is its module's in transformers, by which an adapter knows it.
    """
    plain = {
        "q_a": ("wq_a", "q_a_proj"),
        "q_b": ("wq_b", "q_b_proj"),
        "kv": ("wkv", "kv_proj"),
        "output_a": ("wo_a", "o_a_proj"),
        "output_b": ("wo_b", "o_b_proj"),
    }
    rules = {
        f"attn_{ours}": stored(f"attn.{a}", f"self_attn.{b}") for ours, (a, b) in plain.items()
    }
    rules["attn_q_a_norm"] = stored("attn.q_norm")
    for ours, theirs, module in ("attn", "attn", ""), ("indexer", "attn.indexer", ".indexer"):
        for part, name in ("kv", "wkv"), ("gate", "wgate"), ("norm", "norm"), ("ape", "ape"):
            rules[f"{ours}_compressor_{part}"] = stored(f"{theirs}.compressor.{name}")
        for part in "kv", "gate":
            rules[f"{ours}_compressor_{part}"] |= stored(
                f"self_attn.compressor{module}.{part}_proj"
            )
    for ours, theirs in ("gate", "w1"), ("up", "w3"), ("down", "w2"):
        names = f"ffn.shared_experts.{theirs}", f"mlp.shared_experts.{ours}_proj"
        rules[f"ffn_{ours}_shexp"] = stored(*names)
    return {
        **rules,
        **expert_rules("ffn.experts", experts.count, experts.width, ("w1", "w3", "w2")),
        **shared.sinkhorn_rules("", "/hc_head_{}", "/model.hc_head.hc_{}"),
        **{name: stored(name) for name in ("attn_norm", "ffn_norm")},
        "attn_kv_a_norm": stored("attn.kv_norm", "attn.norm"),
        "attn_sinks.weight": stored("attn.attn_sink"),
        "indexer.attn_q_b": stored("attn.indexer.wq_b", "self_attn.compressor.indexer.q_b_proj"),
        "indexer.proj": stored(
            "attn.indexer.weights_proj", "self_attn.compressor.indexer.scorer.weights_proj"
        ),
        "ffn_gate_inp": stored("ffn.gate"),
        "exp_probs_b.bias": stored("ffn.gate.bias"),
        "ffn_token_experts": stored("ffn.gate.tid2eid").then(shared.whole_numbers),
    }


_GGUF_RULES: Rules = {
    **shared.sinkhorn_rules(".weight", "/output_hc_{}.weight"),
    **{
        f"{name}_compressor_ape": stored(f"{name}_compressor_ape.weight")
        for name in ("attn", "indexer")
    },
    "ffn_token_experts": stored("ffn_gate_tid2eid.weight").then(shared.whole_numbers),
}
_ENDS: Rules = {
    EMBEDDING: stored("embed.weight", "model.embed_tokens.weight"),
    OUTPUT_NORM: stored("norm.weight", "model.norm.weight"),
    OUTPUT: stored("head.weight", "lm_head.weight"),
}
_DEFAULTS = {
    "max_position_embeddings": 1048576,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "rope_theta": 1e4,
    "compress_rope_theta": 1.6e5,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_hash_layers": 3,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
}
# What serves images, and a bias that some files keep in the layers that route by token.
_SKIPPED = r"(aligner\.|image_|vision\.).*|.*\.ffn\.gate\.bias(_vl)?"

READERS = (
    Safetensors("deepseek_v4", _from_json, _json_rules, _ENDS, _SKIPPED, defaults=_DEFAULTS),
    Gguf(
        "deepseek4",
        _from_gguf,
        lambda *parts: _GGUF_RULES,
        skipped=r".*\.exp_probs_b_vl\.bias",
        rope_tensors=(),
    ),
)
