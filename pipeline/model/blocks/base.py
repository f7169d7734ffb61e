"""What the parts of a layer have in common, and how each is found from its config."""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import singledispatch
from types import MappingProxyType
from typing import NamedTuple, TypeAlias, TypeVar, cast

from pipeline.batch import Batch
from pipeline.kernels.interface import Array, Floats, Ids, Norm, Part, Plan
from pipeline.model.config import Absent, MixerConfig, PartConfig
from pipeline.model.experts import StoreMaker
from pipeline.model.loader import Loader
from pipeline.model.slices import row_edges
from pipeline.model.state.layer import LayerState, RecurrentState

from .rope import Rope

Config = TypeVar("Config", bound=PartConfig)
Steps: TypeAlias = Generator[list[Part], list[Array], Array]  # yields what a group is to gather
Input: TypeAlias = Callable[[Batch, Floats], Floats]  # a row for each of the rows that came in

# Inputs that only a step with images has: `ahead` of `Ops.attend`, for all layers or sliding ones.
AHEAD = {"all": "ahead", "sliding": "ahead in windows"}


class StepValues(NamedTuple):
    """What a stage's layers share during one step, where the backend computes."""

    plans: dict[tuple[int, int], Plan]  # by layer, and then by its states' order
    rotations: dict[str, Array]  # by a Rope's key
    inputs: dict[str, Array]  # by the names in the parts' `inputs`
    shared: dict[int, Array]  # by layer: what it leaves for those whose `source` it is
    # As `plans`: the states that may have to go back, each with its rows of the batch.
    logs: Mapping[tuple[int, int], list[tuple[RecurrentState, range]]]

    def log(self, state: tuple[int, int], x: Array) -> None:
        """Gives a recurrent state the input from which it can replay this step."""
        for one, rows in self.logs.get(state, ()):
            one.log(x, rows)


class LayerPart:
    """A loaded part of a layer."""

    inputs: Mapping[str, Input] = MappingProxyType({})  # that the host must make for it
    stays_on_device = True  # so that a step with it can be a graph
    replays: Callable[[], bool] | None = None  # if that varies from step to step


class Mixer(LayerPart):
    """The part through which tokens see each other. This one stands for none."""

    ropes: Sequence[Rope] = ()
    output: "Output | None" = None
    history: int = 0  # how many tokens before each one `look_up` needs

    def new_states(self) -> list[LayerState]:
        """What it keeps of one sequence."""
        return []

    def look_up(self, ids: Ids) -> Floats:
        """With a history: the input `looked_up(layer)`, from rows of `TokenState.extend`."""
        raise NotImplementedError

    def enter(self, streams: Array, step: StepValues) -> Array:
        """Where there are several residual streams: what it does to them before they are read."""
        return streams

    def mix(self, x: Array, step: StepValues) -> Array:
        """The heads' results, which `output` takes. Every row enters its sequence's state."""
        return x


class FeedForward(LayerPart):
    """A part that takes each token by itself. This one stands for none."""

    tile_rows = 128  # at a time in a group. Fewer would use each weight less often

    def forward(self, x: Array, add_to: Array, step: StepValues) -> Array:
        """`add_to` plus its result for `x`. May reuse `add_to`, which may be `x`."""
        return add_to

    def forward_in_group(self, x: Array, add_to: Array, step: StepValues) -> Steps:
        """Unless this says otherwise, every member has all of the part."""
        yield from ()
        return self.forward(x, add_to, step)


def looked_up(layer: int) -> str:
    return f"looked up for {layer}"


# A module registers its parts with these two. They take the config first.


@singledispatch
def load_mixer(config: MixerConfig, load: Loader, layer: int, cache_type: str) -> Mixer:
    raise TypeError(f"no mixer is described by a {type(config).__name__}")


@singledispatch
def load_feed_forward(
    config: PartConfig, load: Loader, layer: int, stores: StoreMaker
) -> FeedForward:
    raise TypeError(f"no part of a layer is described by a {type(config).__name__}")


load_mixer.register(Absent, lambda *_: Mixer())
load_feed_forward.register(Absent, lambda *_: FeedForward())


def own_config(load: Loader, config: Config) -> Config:
    """The config with the heads that this rank has."""
    own = load.slice(config)
    return cast(Config, own.config) if own else config


class Output:
    """The product that ends a mixer or an MLP, whose result joins the residual stream."""

    def __init__(
        self,
        load: Loader,
        config: PartConfig,
        name: str,
        columns: int,
        scale: float = 1.0,
        post_norm: Norm | None = None,
        norm: Norm | None = None,
    ) -> None:
        hidden = load.config.hidden
        self.matrix = load.matrix(f"{name}.weight", hidden, columns)
        self._ops, self._bias = load.ops, load.bias({f"{name}.bias": hidden})
        self._scale, self._post_norm, self._norm = 1.0 if post_norm else scale, post_norm, norm
        load.ops.prepare((self.matrix,))
        self._edges: tuple[int, ...] = ()
        if load.share and (own := load.slice(config)):
            is_rounded = load.is_quantised(f"{name}.weight") and not norm
            self._input = Part(None, own.inner, own.repeats, is_rounded)
            self._edges = row_edges(hidden, load.share)

    def add(self, values: Array, x: Array | None) -> Array:
        ops, matrices = self._ops, (self.matrix,)
        if self._post_norm:
            return ops.add_normed(
                x, ops.linear(values, matrices, None, self._bias), self._post_norm
            )
        return ops.linear(values, matrices, None, self._bias, x, scale=self._scale)

    def add_in_group(self, values: Array, x: Array | None) -> Steps:
        """`values` are this member's columns of the input."""
        if not self._edges:  # every member has all of the part
            return self.add(values, x)
        [values] = yield [self._input._replace(own=values)]
        y = self._ops.linear(values, (self.matrix,), self._norm, self._bias, scale=self._scale)
        [y] = yield [Part(y, self._edges, add_to=None if self._post_norm else x)]
        return self._ops.add_normed(x, y, self._post_norm) if self._post_norm else y
