"""The two ends of a model, which only the head holds: tokens in, and logits out."""

from collections.abc import Sequence

from pipeline.kernels.interface import Floats
from pipeline.system import watchdog

from .config import EMBEDDING, OUTPUT, OUTPUT_NORM, ModelConfig
from .loader import Loader
from .stage import product_operations, weights_used


class EmbeddingAndLmHead:
    """The token embedding, and the final norm and matrix that give the logits."""

    def __init__(self, load: Loader) -> None:
        shape = load.config.vocabulary, load.config.hidden
        self._ops, self._config = load.ops, load.config
        self._norm = load.norm(OUTPUT_NORM, load.config.hidden)
        self._output = self._embedding = load.matrix(EMBEDDING, *shape, sensitive=True)
        if load.checkpoint.has(OUTPUT):
            self._output = load.matrix(OUTPUT, *shape, sensitive=True)
        load.ops.prepare((self._embedding,), (self._output,))

    def embed(self, tokens: Sequence[int]) -> Floats:
        return _scaled(self._ops.take_rows(self._embedding, tokens), self._config.embedding_scale)

    def logits(self, x: Floats) -> Floats:
        ops, config = self._ops, self._config
        watchdog.begin(product_operations(config.vocabulary * config.hidden, len(x)))
        logits = ops.download(ops.linear(ops.upload(x), (self._output,), self._norm))
        return _scaled(logits, config.logit_scale)


def _scaled(values: Floats, scale: float) -> Floats:
    if scale != 1:
        values *= scale
    return values


def output_in_layers(config: ModelConfig) -> float:
    """How many average layers multiply a token by as many weights as the output matrix does."""
    weights = sum(weights_used(block, config.hidden) for block in config.blocks)
    return config.vocabulary * config.hidden * config.layers / weights
