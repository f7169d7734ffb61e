"""The parts of a layer: a mixer, then a feed-forward part. Each adds to the residual stream."""

from typing import NamedTuple

from ..config import PartConfig
from ..config.attention import AttentionConfig
from ..config.feed_forward import MlpConfig
from ..loader import Loader
from ..state import KVState, LayerState
from .attention import Attention
from .feed_forward import GatedMlp


class Block(NamedTuple):
    mixer: Attention
    feed_forward: GatedMlp


def load_block(load: Loader, layer: int, cache_type: str) -> Block:
    block = load.config.blocks[layer]
    mixer, feed_forward = block.mixer, block.feed_forward
    assert isinstance(mixer, AttentionConfig)
    assert isinstance(feed_forward, MlpConfig)
    return Block(Attention(load, layer, mixer, cache_type), GatedMlp(load, layer, feed_forward))


def new_state(load: Loader, mixer: Attention) -> LayerState:
    return KVState(load.ops, mixer.spec)


def is_forgetful(mixer: PartConfig, context: int) -> bool:
    """Whether a commit can free any of its state."""
    if isinstance(mixer, AttentionConfig):
        return 0 < mixer.window < context
    return False
