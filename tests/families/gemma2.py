VARIANTS = {
    "gemma2": {
        "model_type": "gemma2",
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 24,
        "tie_word_embeddings": True,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "attn_implementation": "eager",  # the others leave the cap out
    }
}


def adjust(name, weight):
    if name.endswith("norm.weight"):
        weight -= 1
