_GRANITE = {
    "intermediate_size": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "embedding_multiplier": 3.0,
    "logits_scaling": 1.5,
}

VARIANTS = {
    "granite-moe": {"model_type": "granitemoe", **_GRANITE, "tie_word_embeddings": True},
    "granite-moe-shared": {
        "model_type": "granitemoeshared",
        **_GRANITE,
        "shared_intermediate_size": 64,
    },
}
