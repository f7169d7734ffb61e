_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "projection_intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}
VARIANTS = {
    "glm5-next": {
        "model_type": "glm5_next_text",
        "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "first_k_dense_replace": 1,
        "pad_token_id": None,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 24,
        "mla_use_nope": True,
        "index_n_heads": 16,  # with few, many keys would tie at a score of 0
        "index_head_dim": 16,
        "index_topk": 48,
        "index_kpool": 4,
        "linear_attn_config": {
            "num_heads": 4,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
        },
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "swiglu_limit": 1.5,
        "hc_sinkhorn_iters": 3,
        "multimodal": {"model_type": "glm5_next", "vision_config": _VISION},
    },
}


def adjust(name, weight):
    if name.endswith("A_log"):
        weight.sub_(1)
    elif name.endswith("dt_bias"):  # from rows that forget at once to ones that keep the prompt
        weight.mul_(8).sub_(4)
    elif name.endswith("base"):
        weight.sub_(1).mul_(5)
