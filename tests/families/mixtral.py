from tests.families import rope

VARIANTS = {
    "mixtral": {
        "model_type": "mixtral",
        "num_local_experts": 4,
        "sliding_window": 40,
        **rope("default", theta=1e6),
    }
}
LOST_IN_GGUF = {"mixtral": {"sliding_window": None}}
