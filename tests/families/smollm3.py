VARIANTS = {"smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "pad_token_id": None}}
