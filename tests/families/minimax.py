VARIANTS = {
    "minimax-m2": {
        "model_type": "minimax_m2",
        "head_dim": 32,
        "rotary_dim": 16,
        "intermediate_size": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
    }
}


def adjust(name, weight):
    if name.endswith("down_proj"):  # with no shared expert, one close call would move all tokens
        weight *= 0.3
