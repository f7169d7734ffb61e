from tests.families import rope

_EXPERTS = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
VARIANTS = {
    "glm4-moe": {
        "model_type": "glm4_moe",
        **_EXPERTS,
        "head_dim": 32,
        "attention_bias": True,
        "use_qk_norm": True,
        "routed_scaling_factor": 2.5,
        **rope("default", partial_rotary_factor=0.5),
    },
    "glm4-moe-lite": {
        "model_type": "glm4_moe_lite",
        **_EXPERTS,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 40,
    },
}
