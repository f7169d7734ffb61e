"""How a model is quantised, and which stored tensors together make one weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Scheme:
    """A model's quantisation, where a weight is stored in several pieces."""

    method: str = ""  # empty if none is
    widths: tuple[int, ...] = ()  # the bits that packed integers may have
    block: tuple[int, int] | None = None  # the rows and columns that share a scale of FP8
    # By stored names: a weight's codes -> its scales, zero points and so on.
    sides: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def is_packed(self) -> bool:
        """Whether a weight's type shows only in all its pieces, and may differ between layers."""
        return self.method not in ("", "fp8")
