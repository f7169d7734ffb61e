from tests.families import deepseek

_SHAPE = deepseek.VARIANTS["deepseek-v3"] | {
    "index_n_heads": 16,  # with few, scores of exactly 0 would tie
    "index_head_dim": 32,
    "index_topk": 24,
}
VARIANTS = {
    "deepseek-v3.2": _SHAPE | {"model_type": "deepseek_v32"},
    "glm5": {
        **_SHAPE,
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 5,
        "indexer_types": ["full", "full", "full", "full", "shared"],
        "rope_parameters": ...,
        "n_group": 1,
        "topk_group": 1,
    },
}
