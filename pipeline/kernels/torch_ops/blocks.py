"""What every GGUF block type has in common: named fields that decode to scaled groups."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

# Each field is [blocks, its length], or has more leading axes. Nothing here depends on those.
Fields: TypeAlias = dict[str, Tensor]
Layout: TypeAlias = dict[str, tuple[torch.dtype, int]]  # name: (element, length), in stored order

# look_up(table, index [..., n]) -> the entries, end to end: float32 [..., n * entry length]
LookUp: TypeAlias = Callable[[str, Tensor], Tensor]


class Groups(NamedTuple):
    """A block's weights, cut into equal groups: `scale * code + offset`."""

    codes: Tensor  # [..., weights in a block]; if already float32, `values` overwrites it
    scales: Tensor  # float32 [..., groups in a block]
    offsets: Tensor | None = None  # as scales

    def values(self) -> Tensor:
        """float32 `[..., weights in a block]`. Multiplies, then adds, so each step rounds."""
        values = runs_of(self.codes.float(), self.codes.shape[-1] // self.scales.shape[-1])
        values.mul_(self.scales.unsqueeze(-1))
        if self.offsets is not None:
            values.add_(self.offsets.unsqueeze(-1))
        return values.flatten(-2)


class BlockType(NamedTuple):
    """How one GGUF type's blocks are laid out and decoded."""

    weights: int  # in a block
    layout: Layout
    decode: Callable[[Fields, LookUp], Groups]


def runs_of(values: Tensor, length: int) -> Tensor:
    """`[..., n]` as `[..., n / length, length]`."""
    return values.reshape(*values.shape[:-1], values.shape[-1] // length, length)


def unpack(packed: Tensor, bits: int, span: int = 1, count: int | None = None) -> Tensor:
    """Split each integer of the last axis into `count` numbers of `bits` bits, lowest first.

    Each run of `span` integers gives all its lowest numbers, then all its next ones, and so on.
    By default `count` is as many as fit.
    """
    count = count or 8 * packed.element_size() // bits
    planes = [(packed >> (i * bits)) & ((1 << bits) - 1) for i in range(count)]
    return torch.stack([runs_of(plane, span) for plane in planes], dim=-2).flatten(-3)


def centred(codes: Tensor, zero: int) -> Tensor:
    """Unsigned bytes below 128, less `zero`."""
    return codes.view(torch.int8) - zero
