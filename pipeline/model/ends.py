"""The two ends of a model, which only the head holds: tokens in, and logits out."""

from collections.abc import Sequence

from ..kernels.interface import Floats
from .architectures import EMBEDDING, OUTPUT, OUTPUT_NORM
from .config import ModelConfig
from .loader import Loader


class Ends:
    def __init__(self, load: Loader) -> None:
        shape = load.config.vocabulary, load.config.hidden
        self._ops = load.ops
        self._norm = load.norm(OUTPUT_NORM, load.config.hidden)
        self._output = self._embedding = load.matrix(EMBEDDING, *shape, sensitive=True)
        if load.checkpoint.has(OUTPUT):
            self._output = load.matrix(OUTPUT, *shape, sensitive=True)

    def embed(self, tokens: Sequence[int]) -> Floats:
        return self._ops.take_rows(self._embedding, tokens)

    def logits(self, x: Floats) -> Floats:
        ops = self._ops
        return ops.download(ops.linear(ops.upload(x), (self._output,), self._norm))


def output_in_layers(config: ModelConfig) -> float:
    """How many layers have as many weights as the output matrix."""
    attention = 2 * (config.heads + config.kv_heads) * config.head_dim
    return config.vocabulary / (attention + 3 * config.feed_forward)
