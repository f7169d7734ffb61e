"""A loaded layer: a mixer and then a feed-forward part, each adding to the residual stream.

Each module here registers its parts by the class of their config, and is found by being here.
"""

import importlib
import pkgutil
from typing import NamedTuple

from pipeline.kernels.interface import Array
from pipeline.model.config import MixerConfig
from pipeline.model.experts import StoreMaker
from pipeline.model.loader import Loader

from .base import FeedForward, Mixer, Steps, StepValues, load_feed_forward, load_mixer

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


class Block(NamedTuple):
    """One layer. No row of what follows its mixer's heads depends on another."""

    mixer: Mixer
    feed_forward: FeedForward
    ending: FeedForward | None

    def finish(self, mixed: Array, x: Array, step: StepValues) -> Array:
        if output := self.mixer.output:
            x = output.add(mixed, x)
        x = self.feed_forward.forward(x, x, step)
        return self.ending.forward(x, x, step) if self.ending else x

    def finish_in_group(self, mixed: Array, x: Array, step: StepValues) -> Steps:
        if output := self.mixer.output:
            x = yield from output.add_in_group(mixed, x)
        x = yield from self.feed_forward.forward_in_group(x, x, step)
        return self.ending.forward(x, x, step) if self.ending else x


def load_block(load: Loader, layer: int, cache_type: str, stores: StoreMaker) -> Block:
    config = load.config.blocks[layer]
    return Block(
        load_mixer(config.mixer, load, layer, cache_type),
        load_feed_forward(config.feed_forward, load, layer, stores),
        load_feed_forward(config.ending, load, layer, stores) if config.ending else None,
    )


def forgets_after(mixer: MixerConfig) -> float:
    return mixer.cost("f16").forgets_after
