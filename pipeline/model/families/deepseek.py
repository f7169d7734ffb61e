"""DeepSeek-V2 and V3, and Kimi K2: latent attention, some dense layers, and then experts."""

from dataclasses import replace

import numpy as np

from pipeline.model.config import BlockConfig, ModelConfig
from pipeline.model.config.attention import AttentionConfig, LatentConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf, Safetensors
from pipeline.model.files.rules import Rule, Rules, stored, unpaired
from pipeline.model.files.settings import (
    rope_from_gguf,
    rope_from_json,
    rope_parameters,
    with_query_growth,
    yarn_attention_factor,
    yarn_factor_in_gguf,
)
from pipeline.model.files.transformers_config import JsonKeys

_MLPS = "dense", "sparse"
_V2_GROUPS = "DeepSeek-V2's choice of groups"


def v3(keys: JsonKeys) -> ModelConfig:
    return model(keys, latent_attention(keys), sigmoid_experts(keys))


def _v2(keys: JsonKeys) -> ModelConfig:
    keys.expect("scoring_func", ("softmax",), "another scoring of experts than DeepSeek-V2's")
    keys.expect("topk_method", ("greedy",), _V2_GROUPS)
    # DeepSeek's own code and transformers disagree on what it does.
    keys.expect("norm_topk_prob", (False,), "normalised routing weights")
    return model(keys, replace(latent_attention(keys), paired_in_file=True), softmax_experts(keys))


def latent_attention(keys: JsonKeys) -> LatentConfig:
    rope, own = rope_from_json(keys, keys.context), rope_parameters(keys)
    weight = own.number("mscale_all_dim") if own.get("mscale_all_dim") else 0
    plain, turning = keys.integer("qk_nope_head_dim"), keys.integer("qk_rope_head_dim")
    return LatentConfig(
        heads=keys.integer("num_attention_heads"),
        q_rank=keys.integer("q_lora_rank", 0, low=0),
        kv_rank=keys.integer("kv_lora_rank"),
        plain_dim=plain,
        rope_dim=turning,
        value_dim=keys.integer("v_head_dim"),
        scale=(plain + turning) ** -0.5 * yarn_attention_factor(rope.factor, weight) ** 2,
        rope=rope,
        biases=bool(keys.get("attention_bias")),
        paired_in_file=bool(keys.get("rope_interleave")),
    )


def softmax_experts(keys: JsonKeys) -> ExpertsConfig:
    keys.expect("moe_layer_freq", (1,), "dense layers between those with experts")
    width = keys.integer("moe_intermediate_size")
    return ExpertsConfig(
        keys.integer("n_routed_experts"),
        keys.integer("num_experts_per_tok"),
        width,
        normalise=bool(keys.get("norm_topk_prob")),
        scale=keys.number("routed_scaling_factor"),
        shared_width=width * keys.integer("n_shared_experts", 0, low=0),
    )


def sigmoid_experts(keys: JsonKeys) -> ExpertsConfig:
    keys.expect("scoring_func", ("sigmoid",), "another scoring of experts than DeepSeek-V3's")
    keys.expect("topk_method", ("noaux_tc",), "another choice of experts than DeepSeek-V3's")
    return replace(
        softmax_experts(keys),
        scoring="sigmoid",
        groups=keys.integer("n_group", 1),
        groups_used=keys.integer("topk_group", 1),
        choice_bias=True,
    )


def from_gguf(keys: GgufKeys) -> ModelConfig:
    key, turning = "rope.scaling.yarn_log_multiplier", keys.integer("rope.dimension_count")
    weight = 10 * keys.decimal(key) if keys.get(key) else 0  # mscale_all_dim
    rope = with_query_growth(keys, rope_from_gguf(keys, keys.context, turning))
    if weight:  # mscale is not stored, and equals it
        rope = replace(rope, attention_factor=yarn_factor_in_gguf(keys, 1.0))
    is_kimi = (keys.get("expert_count"), keys.hidden, rope.scaling) == (384, 7168, "yarn")
    if is_kimi and not keys.get("rope.scaling.yarn_beta_fast"):  # K2's files predate the key
        rope = replace(rope, beta_fast=1.0)
    mla = "_mla" if keys.get("attention.key_length_mla") else ""  # early files lack these keys
    dim = keys.integer(f"attention.key_length{mla}", low=turning + 1)
    mixer = LatentConfig(
        heads=keys.integer("attention.head_count"),
        q_rank=keys.integer("attention.q_lora_rank", 0, low=0),
        kv_rank=keys.integer("attention.kv_lora_rank"),
        plain_dim=dim - turning,
        rope_dim=turning,
        value_dim=keys.integer(f"attention.value_length{mla}"),
        scale=dim**-0.5 * yarn_attention_factor(rope.factor, weight) ** 2,
        rope=rope,
        biases="attn_kv_a_mqa.bias" in keys.tensors,
    )
    return model(keys, mixer, experts_in_gguf(keys) if keys.get("expert_count") else None)


def experts_in_gguf(keys: GgufKeys) -> ExpertsConfig:
    count, width = keys.integer("expert_count"), keys.integer("expert_feed_forward_length")
    # A config that transformers saved names no scoring, so its GGUF does not either. A rank whose
    # parts hold no router assumes V3's, which the count of tensors then confirms.
    likely = "exp_probs_b.bias" in keys.tensors or "ffn_gate_inp.weight" not in keys.tensors
    sigmoid = keys.integer("expert_gating_func", 1 + likely, 1, 2) == 2
    # Early files of V2, V3 and R1 leave out their groups.
    if not sigmoid:
        keys.expect("expert_group_count", (0, 1), _V2_GROUPS)
        if (count, keys.hidden) == (160, 5120):
            raise keys.unsupported(_V2_GROUPS)
    groups, groups_used = (8, 4) if sigmoid and (count, keys.hidden) == (256, 7168) else (1, 1)
    return ExpertsConfig(
        count,
        keys.integer("expert_used_count"),
        width,
        scoring="sigmoid" if sigmoid else "softmax",
        normalise=bool(keys.get("expert_weights_norm")),
        scale=keys.decimal("expert_weights_scale", 1),
        groups=keys.integer("expert_group_count", groups),
        groups_used=keys.integer("expert_group_used_count", groups_used),
        choice_bias=sigmoid,
        shared_width=width * keys.integer("expert_shared_count", 0, low=0),
    )


def model(
    keys: JsonKeys | GgufKeys, mixer: AttentionConfig | LatentConfig, experts: ExpertsConfig | None
) -> ModelConfig:
    key = "first_k_dense_replace" if isinstance(keys, JsonKeys) else "leading_dense_block_count"
    dense = keys.integer(key, 0, low=0)
    is_sparse = [layer >= dense for layer in range(keys.layers)]
    if isinstance(keys, JsonKeys) and (kinds := keys.layer_types(*_MLPS, key="mlp_layer_types")):
        is_sparse = [kind == "sparse" for kind in kinds]
    parts = (experts if experts and flag else keys.mlp() for flag in is_sparse)
    return keys.model(BlockConfig(mixer, part) for part in parts)


def _latent_rules(mixer: LatentConfig, q: Rule, kv_a: Rule, kv_b: Rule) -> dict[str, Rule]:
    plain, head = mixer.plain_dim, mixer.plain_dim + mixer.value_dim
    if mixer.paired_in_file:
        halves = unpaired(1, mixer.rope_dim)
        starts = np.arange(mixer.heads)[:, None] * (plain + mixer.rope_dim)
        q = q.rows(starts + np.r_[:plain, plain + halves])
        kv_a = kv_a.rows(np.r_[: mixer.kv_rank, mixer.kv_rank + halves])
    kv_b = kv_b.reshaped(mixer.heads, head, mixer.kv_rank)
    return {
        "attn_q_b" if mixer.q_rank else "attn_q": q,
        "attn_kv_a_mqa": kv_a,
        "attn_k_b": kv_b.rows(range(plain), head).transposed(),
        "attn_v_b": kv_b.rows(range(plain, head), head),
    }


ROUTER_RULES = {"exp_probs_b.bias": stored("mlp.gate.e_score_correction_bias")}


def json_rules(mixer: LatentConfig, feed_forward: object) -> Rules:
    q = stored("self_attn.q_b_proj", "self_attn.q_proj")
    kv = stored("self_attn.kv_a_proj_with_mqa"), stored("self_attn.kv_b_proj")
    rules = _latent_rules(mixer, q, *kv)
    return rules | {
        "attn_k_b": rules["attn_k_b"] | stored("self_attn.embed_q"),  # as MLX takes it apart
        "attn_v_b": rules["attn_v_b"] | stored("self_attn.unembed_out"),
        "attn_q_a": stored("self_attn.q_a_proj"),
        "attn_q_a_norm": stored("self_attn.q_a_layernorm"),
        "attn_kv_a_norm": stored("self_attn.kv_a_layernorm"),
        **ROUTER_RULES,
    }


def _gguf_rules(mixer: LatentConfig, feed_forward: object) -> Rules:
    q = stored("attn_q_b", "attn_q")
    rules = _latent_rules(mixer, q, stored("attn_kv_a_mqa"), stored("attn_kv_b"))
    return rules | {name: stored(name) | rules[name] for name in ("attn_k_b", "attn_v_b")}


_V2 = {
    "max_position_embeddings": 2048,
    "q_lora_rank": 1536,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.0,
}
V3_DEFAULTS = {
    "max_position_embeddings": 4096,
    "rope_interleave": True,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
# Some converters write attn_kv_b beside its two halves.
GGUF = Gguf("deepseek2", from_gguf, _gguf_rules, skipped=r"blk\.[0-9]+\.attn_kv_b\.weight")

READERS = (
    Safetensors("deepseek_v2", _v2, json_rules, defaults=_V2),
    Safetensors("deepseek_v3", v3, json_rules, defaults=V3_DEFAULTS),
    Safetensors("kimi_k2", v3, json_rules, defaults=V3_DEFAULTS),
    GGUF,
)
