"""A model's shape, the same whichever file format described it."""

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
class ModelConfig:
    architecture: str  # as the file states it
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int  # the longest sequence that the model was made for
    norm_eps: float
    rope: RopeConfig
    windows: tuple[int, ...]  # each layer's sliding window; 0 for none
