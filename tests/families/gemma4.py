_SLIDES, _WHOLE = "sliding_attention", "full_attention"
_SHAPE = {
    "model_type": "gemma4_text",
    "layer_types": [_SLIDES, _WHOLE, _WHOLE],
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 24,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
    "final_logit_softcapping": 3.0,
}
_ONE_MATRIX = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
VARIANTS = {
    "gemma4": {
        **_SHAPE,
        **_ONE_MATRIX,
        "multimodal": {"model_type": "gemma4_unified", "vision_config": None, "audio_config": None},
        "model_type": "gemma4_unified_text",
        "hidden_size_per_layer_input": ...,
    },
    "gemma4-moe": {
        **_SHAPE,
        **_ONE_MATRIX,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
    },
    "gemma4-e": {
        **_SHAPE,
        "num_hidden_layers": 7,
        "layer_types": [_SLIDES, _WHOLE, _SLIDES, _SLIDES, _WHOLE, _SLIDES, _WHOLE],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 288,
    },
}


def adjust(name, weight):
    if name.endswith("q_norm.weight"):  # scores have no other scale
        weight *= 0.4
    if name.endswith(
        "post_feedforward_layernorm_2.weight"
    ):  # so a close call in routing weighs less
        weight *= 0.3
