_TEXT = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 24,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 5000.0},
    },
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
VARIANTS = {
    "gemma3": _TEXT,
    "gemma3-vision": _TEXT
    | {
        "query_pre_attn_scalar": 20,
        "multimodal": {"model_type": "gemma3", "vision_config": _VISION, "mm_tokens_per_image": 4},
    },
}
LOST_IN_GGUF = {"gemma3-vision": {"query_pre_attn_scalar": 32}}


def adjust(name, weight):
    if name.endswith("norm.weight"):
        weight -= 1
