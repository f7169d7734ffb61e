import json

_SHAPE = {
    "model_type": "nemotron_h",
    "num_hidden_layers": ...,
    "rms_norm_eps": ...,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
}
VARIANTS = {
    "nemotron3": _SHAPE | {"hybrid_override_pattern": "ME*E"},
    "nemotron3-latent": _SHAPE | {"hybrid_override_pattern": "M*EE", "moe_latent_size": 32},
    "nemotron3-dense": _SHAPE | {"hybrid_override_pattern": "M-*-"},
}


def adjust(name, weight):
    if name.endswith("A_log"):  # or a state would fade within a token or two
        weight -= 3


def _write_pattern(folder):
    """A letter for each layer, and in a dense model no word of experts."""
    config = json.loads((folder / "config.json").read_text())
    letters = {"linear_attention": "M", "full_attention": "*", "moe": "E", "mlp": "-"}
    pattern = "".join(letters[kind] for kind in config.pop("layers_block_type"))
    config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    kept = {key: value for key, value in config.items() if "E" in pattern or "expert" not in key}
    (folder / "config.json").write_text(json.dumps(kept))


AS_PUBLISHED = {"nemotron_h": _write_pattern}
