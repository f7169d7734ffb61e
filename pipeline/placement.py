"""The placement of layers on ranks: a plan's records, and the arithmetic of --layer-split."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from .errors import InputError

CHUNK_TOKENS = 512  # the most prompt tokens in a batch, unless every backend asks for more


MAX_GROUP = 64  # ranks that share their layers


class Share(NamedTuple):
    """A rank's place in a tensor-parallel group of consecutive ranks, whose first one leads."""

    member: int
    weights: tuple[int, ...]  # how much of each matrix every member has, in proportion


class Assignment(NamedTuple):
    """One rank's part of a plan. Budgets are in bytes, and weights beyond one stay on disk."""

    windows: tuple[range, ...]  # the rank's layers in each lap of the ring, at least one
    weight_budget: int | None = None
    expert_budget: int | None = None
    gpu_layers: int | None = None  # how many of its first layers are on its GPU, if it has one
    gpu_experts: int | None = None  # how many of those layers have their routed experts there too
    share: Share | None = None  # if a group has these layers together
    # The last rank has the output matrix's rows from this one on, and the head has them as well.
    output_cut: int | None = None

    @property
    def follows(self) -> bool:
        """Whether the rank takes its batches from its group's leader, and not from the ring."""
        return self.share is not None and self.share.member > 0

    @property
    def shares_output(self) -> bool:
        """The head shares the output matrix with its group, or else with the last rank."""
        return bool(self.output_cut) or (self.share is not None and self.windows[0].start == 0)

    @property
    def layers(self) -> list[int]:
        return [layer for window in self.windows for layer in window]


class Plan(NamedTuple):
    """The layout of a ring: its members, what each runs, and the speed that is predicted."""

    members: tuple[str, ...]  # addresses in ring order, the head's first
    assignments: tuple[Assignment, ...]
    notes: tuple[str, ...] = ()  # for the user
    # Tokens a second, as predicted; None for a fixed split, which needs no machine to be timed.
    prefill_rate: float | None = None
    decode_rate: float | None = None
    # For each rank, the bytes set aside for `context` tokens of cache, and those left over.
    rooms: tuple[tuple[int, int], ...] = ()
    context: int = 0
    gpu_context: int = 0  # if not 0, a longer sequence needs a plan with fewer layers on GPUs
    chunk_tokens: int = CHUNK_TOKENS  # the smallest of the ranks' chunk sizes, once all have loaded
    left_out: tuple[tuple[str, str], ...] = ()  # each other worker's address, and the reason

    @property
    def leaders(self) -> tuple[int, ...]:
        """The ranks that batches go round: the first of each group, and those in none."""
        return tuple(rank for rank, one in enumerate(self.assignments) if not one.follows)

    def groups(self) -> list[range]:
        """The ranks of each stage of the ring."""
        return [range(*pair) for pair in pairwise([*self.leaders, len(self.members)])]


def parse_split(split: str | Iterable[float]) -> tuple[float, ...]:
    """Parse a share for each rank, between slashes or commas, such as `10/22` or `1,1.5`."""
    try:
        shares = tuple(map(float, re.split("[/,]", split) if isinstance(split, str) else split))
    except (TypeError, ValueError):
        shares = ()
    if not shares or not all(0 < share < 1e12 for share in shares):
        raise InputError(f"{split!r} is not a positive share for each rank, as in 10/22")
    return shares


def place_layers(
    layers: int,
    ranks: int,
    shares: Sequence[float] | None = None,
    head_load: float = 0,
    last_load: float = 0,
    illegal: Collection[int] = (),
) -> list[range]:
    """Each rank's layers, at least one each, as near to its share as whole layers allow.

    Without shares, the load is even, and the loads count the two ends' other work in layers. No
    rank begins with an `illegal` layer.
    """
    check_ranks(layers, ranks, illegal)
    if shares:
        ideal = [layers * share / math.fsum(shares) for share in shares]
    else:
        ideal = [(layers + head_load + last_load) / ranks] * ranks
        ideal[0] -= head_load
        ideal[-1] -= last_load
    counts = [1] * ranks
    for _ in range(layers - ranks):
        counts[max(range(ranks), key=lambda rank: ideal[rank] - counts[rank])] += 1
    return legal_windows(counts, illegal)


def check_ranks(layers: int, ranks: int, illegal: Collection[int]) -> None:
    if ranks > layers:
        raise InputError(f"the model has {layers} layers, too few for {ranks} ranks")
    if ranks > (most := layers - len(illegal)):
        raise InputError(
            f"the model's layers share state, so it has at most {most} parts, too few for "
            f"{ranks} ranks. With --tensor-parallel, several ranks can share a part."
        )


def legal_windows(counts: Sequence[int], illegal: Collection[int]) -> list[range]:
    """Ranges of about these lengths end to end, with each cut moved to the nearest legal one."""
    edges = list(accumulate(counts, initial=0))
    if illegal:
        legal, at = [cut for cut in range(edges[-1] + 1) if cut not in illegal], 0
        for i in range(1, len(counts)):
            free = range(at + 1, len(legal) - len(counts) + i)  # so that one is left for each
            _, at = min((abs(legal[index] - edges[i]), index) for index in free)
            edges[i] = legal[at]
    return [range(*pair) for pair in pairwise(edges)]


def check_split(layers: int, shares: Sequence[float], illegal: Collection[int]) -> None:
    """Shares that are numbers of layers mean those very cuts, which must then be legal."""
    if sum(shares) == layers and all(share == int(share) for share in shares):
        counts = list(map(int, shares))
        if any(cut in illegal for cut in accumulate(counts)):
            nearest = place_layers(layers, len(counts), counts, illegal=illegal)
            error = illegal_cut(layers, illegal, *accumulate(counts))
            split = "/".join(str(len(part)) for part in nearest)
            raise InputError(f"{error} The nearest --layer-split is {split}.")


def illegal_cut(layers: int, illegal: Collection[int], *cuts: int) -> InputError:
    """For the first of `cuts` that is illegal."""
    cut = next(cut for cut in cuts if cut in illegal)
    below = max(layer for layer in range(cut) if layer not in illegal)
    above = min(layer for layer in range(cut, layers + 1) if layer not in illegal)
    near = " or ".join(str(layer) for layer in (below, above) if 0 < layer < layers)
    return InputError(
        f"The model cannot be cut before layer {cut}, since layers {below} to {above - 1} share "
        f"state.{f' It can before layer {near}.' if near else ''}"
    )


def shown_layers(windows: Iterable[Sequence[int]]) -> str:
    """Half-open ranges, for a message."""
    return " and ".join(f"{first} to {end - 1}" for first, end in windows)
