from tests.families import rope

VARIANTS = {
    "phi3": {"model_type": "phi3", "pad_token_id": None, "sliding_window": 24},
    # As Phi-4-mini: three quarters of each head turn, and the embedding is tied.
    "phi3-longrope": {
        "model_type": "phi3",
        "pad_token_id": None,
        "tie_word_embeddings": True,
        "original_max_position_embeddings": 64,
        **rope(
            "longrope",
            partial_rotary_factor=0.75,
            short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            long_factor=[1.0, 1.5, 2.5, 4.0, 6.0, 8.0],
        ),
    },
}
