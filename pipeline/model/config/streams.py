"""The shapes of hyper-connections, through which a layer's two parts use several residual streams.

Each part reads one mixture of the streams, and its result is written back to them all. After the
model's last layer the streams collapse, and each then holds the same values.
"""

from dataclasses import dataclass

from pipeline.kernels.interface import MAX_STREAMS

from . import PartConfig, Shape

SITES = "hc_attn", "hc_ffn"  # how the names of their tensors begin, by part
LAST_SITE = "hc_output"
MAX_ROUNDS = 1000


@dataclass(frozen=True)
class StreamsConfig(PartConfig):
    """What both kinds have."""

    is_base = True

    count: int
    is_last: bool

    @property
    def streams(self) -> int:
        return self.count

    @property
    def is_possible(self) -> bool:
        return 1 < self.count <= MAX_STREAMS


@dataclass(frozen=True)
class SinkhornConfig(StreamsConfig):
    """A weight for each stream, and a doubly stochastic matrix that mixes the streams."""

    rounds: int
    eps: float
    collapses_by_mean: bool = False  # and otherwise by learnt weights

    def tensors(self, hidden: int) -> dict[str, Shape]:
        sizes = dict.fromkeys(SITES, (self.count * (self.count + 2), 3))
        if self.is_last and not self.collapses_by_mean:
            sizes[LAST_SITE] = self.count, 1
        shapes: dict[str, Shape] = {}
        for site, (rows, scales) in sizes.items():
            shapes[f"{site}_fn"] = rows, self.count * hidden
            shapes |= {f"{site}_base": (rows,), f"{site}_scale": (scales,)}
        return shapes

    @property
    def is_possible(self) -> bool:
        return super().is_possible and 0 < self.rounds <= MAX_ROUNDS


@dataclass(frozen=True)
class GatedStreamsConfig(StreamsConfig):
    """A gate for each value of each normed stream, and a weight for each stream on the way back."""

    rank: int  # of the gates' projection

    def tensors(self, hidden: int) -> dict[str, Shape]:
        width, shapes = self.count * hidden, dict[str, Shape]()
        for site in (*SITES, *[LAST_SITE] * self.is_last):
            shapes[f"{site}_norm.weight"] = (width,)
            shapes[f"{site}_down.weight"] = self.rank, width
            shapes[f"{site}_up.weight"] = width, self.rank
        return shapes | {f"{site}_inject.weight": (self.count, width) for site in SITES}

    @property
    def replaces(self) -> tuple[str, ...]:
        return "attn_norm.weight", "ffn_norm.weight"
