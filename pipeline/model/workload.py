"""Rough counts of a layer's arithmetic, which tell the watchdog how long it may take."""

import math

from pipeline.batch import Batch

from .config import BlockConfig
from .config.feed_forward import ExpertsConfig

_READ_IN_TOKENS = 16  # reading a weight from memory takes about as long as using it this often


def share_read(block: BlockConfig, name: str) -> float:
    """The share of one of a layer's tensors that a token reads: of experts, only its own."""
    part = block.feed_forward
    return part.used / part.count if isinstance(part, ExpertsConfig) and "_exps." in name else 1.0


def weights_used(block: BlockConfig, hidden: int) -> float:
    """How many weights of a layer's matrices one token is multiplied by."""
    shapes = block.tensors(hidden).items()
    return sum(math.prod(one) * share_read(block, name) for name, one in shapes if len(one) > 1)


def product_operations(weights: float, tokens: int) -> float:
    return 2 * weights * (tokens + _READ_IN_TOKENS)


def layer_operations(weights: float, hidden: int, batch: Batch) -> float:
    """Every token is taken to attend to all before it."""
    pairs = sum(span.tokens * (span.start + span.tokens) for span in batch.spans)
    return product_operations(weights, batch.tokens) + 4 * hidden * pairs
