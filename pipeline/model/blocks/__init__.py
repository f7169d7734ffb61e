"""The parts of a layer: a mixer, then a feed-forward part. Each adds to the residual stream."""

import math
from typing import NamedTuple, TypeAlias

from pipeline.model.config import PartConfig
from pipeline.model.config.attention import AttentionConfig, LatentConfig
from pipeline.model.config.feed_forward import ExpertsConfig, MlpConfig
from pipeline.model.config.recurrent import RecurrentConfig
from pipeline.model.experts import StoreMaker
from pipeline.model.loader import Loader
from pipeline.model.state import KVState, LayerState, RecurrentState

from .attention import Attention
from .experts import Experts
from .feed_forward import GatedMlp
from .latent import LatentAttention
from .recurrent import Recurrent

Mixer: TypeAlias = Attention | LatentAttention | Recurrent
FeedForward: TypeAlias = GatedMlp | Experts


class Block(NamedTuple):
    """One layer: a mixer and a feed-forward part."""

    mixer: Mixer
    feed_forward: FeedForward


def load_block(load: Loader, layer: int, cache_type: str, stores: StoreMaker | None) -> Block:
    config = load.config.blocks[layer]
    mixer = _load_mixer(load, layer, config.mixer, cache_type)
    return Block(mixer, _load_feed_forward(load, layer, config.feed_forward, stores))


def new_state(load: Loader, mixer: Mixer) -> LayerState:
    if isinstance(mixer, Recurrent):
        return RecurrentState(load.ops, mixer.pool, load.config.hidden, mixer.project)
    return KVState(mixer.pool)


def forgets_after(mixer: PartConfig) -> float:
    """The position up to which a commit frees none of its state."""
    if isinstance(mixer, AttentionConfig) and mixer.window:
        return mixer.window
    return 0 if isinstance(mixer, RecurrentConfig) else math.inf


def _load_mixer(load: Loader, layer: int, config: PartConfig, cache_type: str) -> Mixer:
    match config:
        case AttentionConfig():
            return Attention(load, layer, config, cache_type)
        case LatentConfig():
            return LatentAttention(load, layer, config, cache_type)
        case RecurrentConfig():
            return Recurrent(load, layer, config)
    raise TypeError(f"no mixer is described by a {type(config).__name__}")


def _load_feed_forward(
    load: Loader, layer: int, config: PartConfig, stores: StoreMaker | None
) -> FeedForward:
    match config:
        case MlpConfig():
            return GatedMlp(load, layer, config)
        case ExpertsConfig():
            return Experts(load, layer, config, stores(load, layer, config) if stores else None)
    raise TypeError(f"no feed-forward part is described by a {type(config).__name__}")
