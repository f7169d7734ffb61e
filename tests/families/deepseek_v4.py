import json

import torch
from safetensors.torch import load_file, save_file

_SPARSE, _DENSE = "compressed_sparse_attention", "heavily_compressed_attention"
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "deepseek-v4": {
        "model_type": "deepseek_v4",
        "layer_types": ["sliding_attention", _SPARSE, _DENSE],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "intermediate_size": ...,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 16,
        "sliding_window": 24,
        "index_n_heads": 16,  # with few, many keys would tie at a score of 0
        "index_head_dim": 16,
        "index_topk": 12,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "swiglu_limit": 1.5,
        "hc_sinkhorn_iters": 3,
        "rope_parameters": _YARN,
    },
}


def adjust(name, weight):
    if name.endswith("base"):
        weight.sub_(1).mul_(5)


def adjust_model(model):
    """Some tokens have one expert twice."""
    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            seeded = torch.Generator().manual_seed(0)
            table.copy_(torch.randint(model.config.n_routed_experts, table.shape, generator=seeded))


def _as_deepseek_saves(folder):
    def renamed(name):
        name = name.removeprefix("model.").replace("embed_tokens", "embed")
        return name.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm.")

    for path in folder.glob("*.safetensors"):
        save_file({renamed(name): one.clone() for name, one in load_file(path).items()}, path)
    for path in folder.glob("*.index.json"):
        shards = json.loads(path.read_text())["weight_map"]
        path.write_text(
            json.dumps({"weight_map": {renamed(name): shards[name] for name in shards}})
        )
    config = json.loads((folder / "config.json").read_text())
    rates, scaling = config.pop("compress_rates"), config.pop("rope_parameters")["compress"]
    del config["partial_rotary_factor"]
    config["compress_ratios"] = [*(rates.get(kind, 0) for kind in config.pop("layer_types")), 0]
    config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
    config["rope_scaling"] = {key.removeprefix("rope_"): scaling[key] for key in _YARN}
    (folder / "config.json").write_text(json.dumps(config))


AS_PUBLISHED = {"deepseek_v4": _as_deepseek_saves}
