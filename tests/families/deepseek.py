from tests.families import rope

_SHAPE = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
VARIANTS = {
    "deepseek-v3": {
        **_SHAPE,
        "q_lora_rank": 32,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        **rope(
            "yarn", factor=4.0, original_max_position_embeddings=128, mscale=0.7, mscale_all_dim=0.7
        ),
    },
    "deepseek-v3-direct-q": {
        **_SHAPE,
        "q_lora_rank": None,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "attention_bias": True,
        "rope_interleave": False,
    },
    "deepseek-v2-lite": {
        **_SHAPE,
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.5,
        **rope(
            "yarn", factor=4.0, original_max_position_embeddings=128, mscale=0.7, mscale_all_dim=0.7
        ),
    },
}
LOST_IN_GGUF = {"deepseek-v3-direct-q": {"rope_interleave": True}}
