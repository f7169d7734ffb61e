from tests.families import rope

VARIANTS = {
    "llama": {"model_type": "llama", "num_key_value_heads": 4},
    "llama-bias": {"model_type": "llama", "attention_bias": True},
    "llama-linear": {"model_type": "llama", **rope("linear", factor=4.0)},
    # Dynamic scaling sets in past max_position_embeddings.
    "llama-dynamic": {"model_type": "llama", **rope("dynamic", factor=4.0)},
    "llama3": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        **rope(
            "llama3",
            theta=50000.0,
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    },
    "mistral": {"model_type": "mistral", "sliding_window": 24},
}
LOST_IN_GGUF = {"mistral": {"sliding_window": None}}
