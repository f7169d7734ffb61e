MULTIPLIERS = {
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "embedding_multiplier": 3.0,
    "logits_scaling": 1.5,
}
VARIANTS = {"granite": {"model_type": "granite", "tie_word_embeddings": True, **MULTIPLIERS}}
