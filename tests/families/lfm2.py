_SHAPE = {
    "layer_types": ["conv", "full_attention", "conv"],
    "rms_norm_eps": ...,
    "tie_word_embeddings": True,
}
VARIANTS = {
    "lfm2": _SHAPE | {"model_type": "lfm2", "intermediate_size": 130, "block_multiple_of": 32},
    "lfm2-moe": {
        **_SHAPE,
        "model_type": "lfm2_moe",
        "num_dense_layers": 1,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
    },
}
