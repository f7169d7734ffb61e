"""The shape of an attention layer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RopeConfig:
    """Rotary position embedding. Fields that a scaling does not use keep their defaults."""

    theta: float
    scaling: str = "none"  # or "linear", "dynamic", "llama3", "yarn"
    factor: float = 1.0
    original_context: int = 0
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0  # multiplies cosines and sines


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # multiplies q . k
    rope: RopeConfig
    window: int = 0  # a query sees this many positions, its own included; 0 for all of them
    head_norms: bool = False  # on each head of q and k, before the rotation
    qkv_bias: bool = False
    output_bias: bool = False

    def tensors(self, hidden: int) -> dict[str, tuple[int, ...]]:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {"attn_norm.weight": (hidden,)}
        for name, rows in ("q", q), ("k", kv), ("v", kv):
            shapes[f"attn_{name}.weight"] = rows, hidden
            if self.qkv_bias:
                shapes[f"attn_{name}.bias"] = (rows,)
        shapes["attn_output.weight"] = hidden, q
        if self.output_bias:
            shapes["attn_output.bias"] = (hidden,)
        if self.head_norms:
            shapes["attn_q_norm.weight"] = shapes["attn_k_norm.weight"] = (self.head_dim,)
        return shapes
