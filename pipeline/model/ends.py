"""The two ends of a model, which only the head holds: tokens in, and logits out."""

import math
from collections.abc import Sequence

from ..kernels.interface import Floats
from .config import EMBEDDING, OUTPUT, OUTPUT_NORM, BlockConfig, ModelConfig
from .config.feed_forward import ExpertsConfig
from .loader import Loader


class Ends:
    def __init__(self, load: Loader) -> None:
        shape = load.config.vocabulary, load.config.hidden
        self._ops, self._config = load.ops, load.config
        self._norm = load.norm(OUTPUT_NORM, load.config.hidden)
        self._output = self._embedding = load.matrix(EMBEDDING, *shape, sensitive=True)
        if load.checkpoint.has(OUTPUT):
            self._output = load.matrix(OUTPUT, *shape, sensitive=True)

    def embed(self, tokens: Sequence[int]) -> Floats:
        return _scaled(self._ops.take_rows(self._embedding, tokens), self._config.embedding_scale)

    def logits(self, x: Floats) -> Floats:
        ops = self._ops
        logits = ops.download(ops.linear(ops.upload(x), (self._output,), self._norm))
        return _scaled(logits, self._config.logit_scale)


def _scaled(values: Floats, scale: float) -> Floats:
    if scale != 1:
        values *= scale
    return values


def share_read(block: BlockConfig, name: str) -> float:
    """The share of one of a layer's tensors that a token reads: of experts, only its own."""
    part = block.feed_forward
    return part.used / part.count if isinstance(part, ExpertsConfig) and "_exps." in name else 1.0


def output_in_layers(config: ModelConfig) -> float:
    """How many average layers multiply a token by as many weights as the output matrix does."""
    weights = sum(
        math.prod(shape) * share_read(block, name)
        for block in config.blocks
        for name, shape in block.tensors(config.hidden).items()
        if len(shape) > 1
    )
    return config.vocabulary * config.hidden * config.layers / weights
