from tests.families import rope

# Three heads to a key head, so that the two orders of heads are not each other's inverse.
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "mtp_num_hidden_layers": 1,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_QWEN3_5 = _DELTA_NET | rope(
    "default", partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True
)
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
}

VARIANTS = {
    "qwen3-next": {
        "model_type": "qwen3_next",
        **_DELTA_NET | _EXPERTS,
        "linear_value_head_dim": 32,
        **rope("default", partial_rotary_factor=0.25),
    },
    "qwen3.5": {"model_type": "qwen3_5_text", **_QWEN3_5, "tie_word_embeddings": True},
    "qwen3.5-moe": {
        "model_type": "qwen3_5_moe_text",
        **_QWEN3_5 | _EXPERTS,
        "intermediate_size": ...,
        "multimodal": {"model_type": "qwen3_5_moe", "vision_config": VISION},
    },
}


def adjust(name, weight):
    if name.endswith("A_log"):  # from heads that forget at once to ones that keep the whole prompt
        weight.sub_(1).mul_(8).sub_(2.5)
    elif name.endswith("norm.weight") and "linear_attn" not in name:  # these are 1 + w
        weight.sub_(1)
