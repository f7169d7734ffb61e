from tests.families import rope

_ROPE = rope(
    "yarn",
    factor=16.0,
    original_max_position_embeddings=32,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.3,
)
_VISION = {
    "model_type": "pixtral",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_WRAPPED = {"multimodal": {"model_type": "mistral3", "vision_config": _VISION}}
VARIANTS = {
    "ministral3": {"model_type": "ministral3", "head_dim": 32, **_ROPE, **_WRAPPED},
    "mistral4": {
        "model_type": "mistral4",
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        **_ROPE,
        **_WRAPPED,
    },
}
LOST_IN_GGUF = {
    "mistral4": {"rope_parameters": _ROPE["rope_parameters"] | {"llama_4_scaling_beta": 0.1}}
}
