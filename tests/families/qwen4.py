from tests.families import qwen_hybrid

VARIANTS = {
    "qwen4": {
        **qwen_hybrid.VARIANTS["qwen3.5-moe"],
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "hc_lowrank": 32,
        "indexer_n_heads": 12,  # with few, many keys would tie at a score of 0
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 48,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [3],
        "ple_embed_dim": 32,
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 200,
        "split_ngram_parts": 4,
        "multimodal": {"model_type": "qwen4_exp", "vision_config": qwen_hybrid.VISION},
    },
}


def adjust(name, weight):
    qwen_hybrid.adjust(name, weight)
    if ".ple.norm_" in name:  # these too are 1 + w
        weight.sub_(1)
