"""A model's shape, the same whichever file format described it.

Tensors go by their GGUF names everywhere, and each part of a layer says which ones it needs.
"""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

Shape: TypeAlias = tuple[int, ...]  # outermost first, as in numpy

EMBEDDING = "token_embd.weight"
OUTPUT_NORM = "output_norm.weight"
OUTPUT = "output.weight"
ROPE_FREQS = "rope_freqs.weight"  # divisors of the inverse frequencies; only in GGUF


class PartConfig(Protocol):
    """A frozen dataclass that describes a mixer or a feed-forward part."""

    def tensors(self, hidden: int) -> dict[str, Shape]:
        """The tensors that it needs, by their names within a layer."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class BlockConfig:
    """The shape of one layer: its mixer and its feed-forward part."""

    mixer: PartConfig
    feed_forward: PartConfig

    def tensors(self, hidden: int) -> dict[str, Shape]:
        return self.mixer.tensors(hidden) | self.feed_forward.tensors(hidden)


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

    @property
    def layers(self) -> int:
        return len(self.blocks)

    def layer_tensors(self, layer: int) -> dict[str, Shape]:
        shapes = self.blocks[layer].tensors(self.hidden)
        return {f"blk.{layer}.{name}": shape for name, shape in shapes.items()}

    def end_tensors(self) -> dict[str, Shape]:
        """The output matrix is among them, although a tied model has none."""
        matrix = self.vocabulary, self.hidden
        return {EMBEDDING: matrix, OUTPUT_NORM: (self.hidden,), OUTPUT: matrix}
