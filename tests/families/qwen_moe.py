_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}

VARIANTS = {
    "qwen2-moe": {
        "model_type": "qwen2_moe",
        **_EXPERTS,
        "shared_expert_intermediate_size": 64,
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 2,
    },
    "qwen3-moe": {"model_type": "qwen3_moe", **_EXPERTS, "head_dim": 32, "norm_topk_prob": True},
}
LOST_IN_GGUF = {"qwen2-moe": {"use_sliding_window": False}}
