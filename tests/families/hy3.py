VARIANTS = {
    "hy3": {
        "model_type": "hy_v3",
        "head_dim": 32,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
    }
}
