from tests.families import rope

VARIANTS = {
    "gpt-oss": {
        "model_type": "gpt_oss",
        "head_dim": 32,
        "sliding_window": 24,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,  # low enough to be reached
        **rope("yarn", 150000.0, factor=4.0, original_max_position_embeddings=128, truncate=False),
    },
}
LOST_IN_GGUF = {"gpt-oss": {"swiglu_limit": 7.0}}


def adjust(name, weight):
    if name.endswith("sinks"):
        weight.mul_(10).sub_(7)  # about as large as the scores, and unlike each other
