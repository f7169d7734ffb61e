"""A model's shape, the same whichever file format described it.

Tensors go by their GGUF names everywhere. Each part of a layer says which ones it needs, and what
it costs.
"""

import logging
import math
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

log = logging.getLogger(__name__)

Shape: TypeAlias = tuple[int, ...]  # outermost first, as in numpy
Value = TypeVar("Value")

EMBEDDING = "token_embd.weight"
OUTPUT_NORM = "output_norm.weight"
OUTPUT = "output.weight"
ROPE_FREQS = "rope_freqs.weight"  # divisors of the inverse frequencies; only in GGUF


def optional(default: Value) -> Value:
    """A field that counts for a model's identity only where it differs from its default.

    Every new field must be one, or the hashes in saved sessions and caches would change.
    """
    return field(default=default, kw_only=True, repr=False)


def stated_fields(config: Any) -> dict[str, Any]:
    """A config's fields, without the optional ones that have their defaults."""
    values = ((one, getattr(config, one.name)) for one in fields(config))
    return {one.name: value for one, value in values if one.repr or value != one.default}


class PartConfig:
    """The base of the frozen dataclasses that describe the parts of a layer."""

    def tensors(self, hidden: int) -> dict[str, Shape]:
        """The tensors that it needs, by their names within a layer."""
        return {}

    def tables(self) -> dict[str, Shape]:
        """Matrices, by their whole names, that stay on disk and are read a row at a time."""
        return {}

    @property
    def replaces(self) -> tuple[str, ...]:
        """For what ends a layer: the other parts' tensors whose work it does."""
        return ()

    @property
    def streams(self) -> int:
        """How many residual streams it takes."""
        return 1

    def inner(self, hidden: int) -> int:
        """How many values a token has between its products."""
        return 0

    @property
    def needs_ids(self) -> bool:
        """Whether it goes by the tokens themselves, which must then travel round the ring."""
        return bool(self.tables())

    @property
    def is_possible(self) -> bool:
        """Whether the kernels can take these sizes, for a config that came from another rank."""
        return True


class MixerCost(NamedTuple):
    """What a mixer keeps of a sequence, and its work for one token beside its products."""

    window: int = 0  # the most positions that a token sees; 0 for all
    position_bytes: int = 0  # kept for each of those
    lasting_bytes: int = 0  # kept for every position, also beyond the window
    position_read: int = 0  # bytes read for each position seen, perhaps from another layer's cache
    position_ops: int = 0  # float operations, likewise
    state_bytes: int = 0  # of a recurrent state, which also keeps its input rows for a replay
    ops: int = 0  # float operations on that state
    more_rows: int = 0  # that it keeps beside each of those input rows

    @property
    def forgets_after(self) -> float:
        """The position up to which a commit frees none of its state."""
        return 0 if self.state_bytes else self.window or math.inf


class MixerConfig(PartConfig):
    """The part of a layer through which tokens see each other."""

    # An earlier layer whose cache or whose choice of positions it uses.
    source: int | None = None

    def cost(self, cache_type: str) -> MixerCost:
        raise NotImplementedError


@dataclass(frozen=True)
class Absent(MixerConfig):
    """Stands for the mixer or the feed-forward part of a layer that has only the other."""

    def cost(self, cache_type: str) -> MixerCost:
        return MixerCost()


@dataclass(frozen=True)
class BlockConfig:
    """The shape of one layer: its mixer, its feed-forward part, and perhaps what ends it.

    With several residual streams, that is how both parts read them and are written back.
    """

    mixer: MixerConfig
    feed_forward: PartConfig
    ending: PartConfig | None = optional(None)

    @property
    def parts(self) -> tuple[PartConfig, ...]:
        return self.mixer, self.feed_forward, *filter(None, [self.ending])

    def tensors(self, hidden: int) -> dict[str, Shape]:
        shapes = {
            name: shape for part in self.parts for name, shape in part.tensors(hidden).items()
        }
        replaced = self.ending.replaces if self.ending else ()
        return {name: shape for name, shape in shapes.items() if name not in replaced}

    def tables(self) -> dict[str, Shape]:
        return {name: shape for part in self.parts for name, shape in part.tables().items()}


@dataclass(frozen=True)
class ModelConfig:
    """The shape of a whole model."""

    architecture: str  # as the file states it
    hidden: int
    vocabulary: int
    context: int  # the longest sequence that the model was made for
    norm_eps: float
    blocks: tuple[BlockConfig, ...]
    embedding_scale: float = 1.0  # multiplies the embedding's rows
    logit_scale: float = 1.0  # multiplies the logits
    logit_cap: float = optional(0.0)  # if not 0, a logit becomes cap * tanh(logit / cap)
    streams: int = optional(1)  # of the residual state. Each begins as the embedding
    keeps_embedding: bool = optional(False)  # it travels after the streams, for every layer to read
    final_norm: bool = optional(True)

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def width(self) -> int:
        """The values of a token that pass from one stage to the next."""
        return self.hidden * (self.streams + self.keeps_embedding)

    @cached_property
    def needs_ids(self) -> bool:
        return any(part.needs_ids for block in self.blocks for part in block.parts)

    @cached_property
    def illegal_cuts(self) -> frozenset[int]:
        """The layers that must be on the same device as the one before, in the same lap."""
        sources = ((block.mixer.source, layer) for layer, block in enumerate(self.blocks))
        spans = [range(source + 1, layer + 1) for source, layer in sources if source is not None]
        return frozenset().union(*spans)

    def context_under(self, asked: int | None) -> int:
        """The longest sequence with this -c, which may go beyond the model's own at a warning."""
        if asked and asked > self.context:
            log.warning("the model was made for %d tokens, and -c allows more", self.context)
        return asked or self.context

    def layer_tensors(self, layer: int) -> dict[str, Shape]:
        """With the layer's tables, which other layers may need too."""
        block = self.blocks[layer]
        shapes = block.tensors(self.hidden)
        return {f"blk.{layer}.{name}": shape for name, shape in shapes.items()} | block.tables()

    def end_tensors(self) -> dict[str, Shape]:
        """The output matrix is among them, although a tied model has none."""
        matrix = self.vocabulary, self.hidden
        norm: dict[str, Shape] = {OUTPUT_NORM: (self.hidden,)} if self.final_norm else {}
        return {EMBEDDING: matrix, **norm, OUTPUT: matrix}
