"""A loaded layer: a mixer and then a feed-forward part, each adding to the residual stream.

Each module here registers its parts by the class of their config, and is found by being here.
"""

import importlib
import pkgutil
from typing import NamedTuple, TypeAlias

from pipeline.kernels.interface import Array
from pipeline.model.config.streams import StreamsConfig
from pipeline.model.experts import StoreMaker
from pipeline.model.loader import Loader

from .base import FeedForward, Mixer, Steps, StepValues, load_feed_forward, load_mixer
from .streams import Streams

_WEIGHTS = "weights of the streams"  # among a step's inputs, whose rows are selected with the rest

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


class Block(NamedTuple):
    """One layer. No row of what follows its mixer's heads depends on another."""

    mixer: Mixer
    feed_forward: FeedForward
    ending: FeedForward | None

    def mix(self, x: Array, step: StepValues) -> tuple[Array, Array]:
        """The heads' results, and the residual state, for `finish`."""
        return self.mixer.mix(x, step), x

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


class StreamsBlock(NamedTuple):
    """The same for several residual streams, of which each part reads a mixture."""

    mixer: Mixer
    feed_forward: FeedForward
    streams: Streams

    def mix(self, x: Array, step: StepValues) -> tuple[Array, Array]:
        x = self.mixer.enter(x, step)
        h, step.inputs[_WEIGHTS] = self.streams.for_mixer.read(x)
        return self.mixer.mix(h, step), x

    def finish(self, mixed: Array, x: Array, step: StepValues) -> Array:
        assert self.mixer.output
        x, h, weights = self._between(x, self.mixer.output.add(mixed, None), step)
        y = self.feed_forward.forward(h, self.streams.zeros_like(h), step)
        return self.streams.finish(x, y, weights)

    def finish_in_group(self, mixed: Array, x: Array, step: StepValues) -> Steps:
        assert self.mixer.output
        y = yield from self.mixer.output.add_in_group(mixed, None)
        x, h, weights = self._between(x, y, step)
        y = yield from self.feed_forward.forward_in_group(h, self.streams.zeros_like(h), step)
        return self.streams.finish(x, y, weights)

    def _between(self, x: Array, y: Array, step: StepValues) -> tuple[Array, Array, Array]:
        x = self.streams.for_mixer.write(x, y, step.inputs[_WEIGHTS])
        return x, *self.streams.for_feed_forward.read(x)


AnyBlock: TypeAlias = Block | StreamsBlock


def load_block(load: Loader, layer: int, cache_type: str, stores: StoreMaker) -> AnyBlock:
    config = load.config.blocks[layer]
    mixer = load_mixer(config.mixer, load, layer, cache_type)
    feed_forward = load_feed_forward(config.feed_forward, load, layer, stores)
    if isinstance(config.ending, StreamsConfig):
        return StreamsBlock(mixer, feed_forward, Streams(config.ending, load, layer))
    ending = load_feed_forward(config.ending, load, layer, stores) if config.ending else None
    return Block(mixer, feed_forward, ending)
