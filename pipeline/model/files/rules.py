"""How a tensor that a block needs is made from the tensors that a file stores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.kernels.interface import Floats

from .tensor import Tensor, stacked


class Way(NamedTuple):
    """One way to make a tensor: the stored tensors that it needs, and a function of those."""

    sources: tuple[str, ...]  # stored names
    make: Callable[..., Tensor]  # takes a Tensor for each


@dataclass(frozen=True)
class Rule:
    """The ways in which one tensor can be made.

    The first way whose sources are all in the file is taken. `a | b` has the ways of both.
    The methods are those of `Tensor`, applied when the tensor is read.
    """

    ways: tuple[Way, ...]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(self.ways + other.ways)

    def then(self, step: Callable[[Tensor], Tensor]) -> "Rule":
        def extended(way: Way) -> Way:
            return Way(way.sources, lambda *tensors: step(way.make(*tensors)))

        return Rule(tuple(map(extended, self.ways)))

    def rows(self, chosen: ArrayLike, of: int | None = None) -> "Rule":
        return self.then(lambda tensor: tensor.rows(chosen, of))

    def part(self, number: int, *sizes: int) -> "Rule":
        """One of the runs of rows, of the given sizes, that a fused tensor holds end to end."""
        start = sum(sizes[:number])
        return self.rows(range(start, start + sizes[number]), sum(sizes))

    def columns(self, chosen: ArrayLike, of: int | None = None) -> "Rule":
        return self.then(lambda tensor: tensor.columns(chosen, of))

    def transposed(self) -> "Rule":
        return self.then(Tensor.transposed)

    def reshaped(self, *shape: int) -> "Rule":
        return self.then(lambda tensor: tensor.reshaped(shape))

    def mapped(self, function: Callable[[Floats], ArrayLike]) -> "Rule":
        return self.then(lambda tensor: tensor.mapped(function))


# Keys are the names that a config gives. A key without its `.weight` or `.bias` serves both, and
# then that ending is added to the sources too. A source that begins with a slash lies outside
# the layer.
Rules: TypeAlias = Mapping[str, Rule]


def stored(*names: str) -> Rule:
    """The tensor as it is stored, under any one of these names."""
    return Rule(tuple(Way((name,), lambda tensor: tensor) for name in names))


def plus_one(name: str) -> Rule:
    """A norm that multiplies by 1 + w. transformers stores w, and the converter that sum."""
    return stored(name).mapped(lambda weight: weight + 1)


def joined(make: Callable[..., Tensor], *names: str) -> Rule:
    """`make` of several stored tensors."""
    return Rule((Way(names, make),))


def each_expert(pattern: str, count: int) -> Rule:
    """A stack of the tensors that `pattern` names with 0, 1, ... in place of its `{}`."""
    return joined(stacked, *map(pattern.format, range(count)))


def fused_qkv(fused: str, q: int, kv: int) -> Rules:
    """q, k and v from a tensor that holds their rows end to end."""
    names = "attn_q", "attn_k", "attn_v"
    return {name: stored(fused).part(at, q, kv, kv) for at, name in enumerate(names)}


def unpaired(heads: int, head_dim: int) -> NDArray[np.intp]:
    """The rows that turn heads with rotary pairs (0, 1), (2, 3), ... into two halves each."""
    return np.arange(heads * head_dim).reshape(heads, -1, 2).swapaxes(1, 2).ravel()
