from tests.families import rope

VARIANTS = {
    "qwen2": {"model_type": "qwen2", **rope("default", theta=1e6)},
    "qwen2-yarn": {
        "model_type": "qwen2",
        **rope("yarn", factor=4.0, original_max_position_embeddings=128),
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
}
