_GRANITE = {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 64,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 64,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.25,
}

VARIANTS = {
    "granite4": _GRANITE
    | {
        "intermediate_size": 32,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "mamba_n_groups": 2,
        "position_embedding_type": "nope",
        "tie_word_embeddings": True,
    },
    "granite4-dense": _GRANITE
    | {
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "mamba_d_conv": 3,
        "mamba_conv_bias": False,
        "mamba_proj_bias": True,
        "position_embedding_type": "rope",
    },
    "granite4-attention": _GRANITE
    | {
        "layer_types": ["attention"] * 3,
        "intermediate_size": 64,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope",
    },
}
LOST_IN_GGUF = {"granite4-dense": {"position_embedding_type": "nope"}}


def adjust(name, weight):
    if name.endswith("A_log"):  # from heads that forget at once to ones that keep the whole prompt
        weight.sub_(1).mul_(8).sub_(2.5)


def _name_layers(folder):
    text = (folder / "config.json").read_text().replace('"linear_attention"', '"mamba"')
    (folder / "config.json").write_text(text.replace('"full_attention"', '"attention"'))


AS_PUBLISHED = {"granitemoehybrid": _name_layers}
