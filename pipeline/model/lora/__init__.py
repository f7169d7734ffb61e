"""LoRA adapters, which add a product of low rank to some of a model's matrices."""
