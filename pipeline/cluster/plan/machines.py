"""What the planning function is given: machines, the links between them, and a goal."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.comm.probe import LinkSpeed

LOOPBACK = LinkSpeed(1e9, 1e-4)
_EXCHANGE_S = 3e-5  # what an exchange takes beyond the delay of its link
NO_LINK = LinkSpeed(1.0, 1e6)  # so slow that any other ring is better


class Speeds(NamedTuple):
    """One device's measured speeds."""

    memory: float = 1e10  # bytes of weights a second, multiplied by one token
    compute: float = 2e11  # operations a second, on many tokens
    load: float = 3e9  # bytes of weights a second, from a buffer into the form that is multiplied
    layer_s: float = 5e-5  # what a layer takes, however small


class Gpu(NamedTuple):
    """A machine's GPU."""

    memory: int  # bytes that are free
    speeds: Speeds = Speeds()
    shares_memory: bool = False  # with the CPU
    layers: int | None = None  # these two are the rank's own flags
    cpu_moe: bool = False


@dataclass(frozen=True)
class Machine:
    """A possible rank, as the planning function sees it."""

    name: str
    memory: int  # bytes that its CPU has free for weights, cache and scratch
    speeds: Speeds = Speeds()  # noqa: RUF009
    disk: float = 5e8  # bytes a second
    host: str = ""  # ranks of one name share its cores, or its GPU
    drive: str = ""  # likewise
    crowding: float = 0.0  # its threads, as a share of the host's cores
    expert_cache: int | None = None  # these three are the rank's own flags
    expert_slots: int | None = None
    prefetch: bool = True
    repacks: bool = False  # its streamed layers, at each read
    gpu: Gpu | None = None
    experts_away: frozenset[int] = frozenset()  # layers whose routed experts a peer holds
    can_group: bool = True  # with no flag that asks for that
    has_model: bool = True  # if not, its layers come from the head
    storage: float = math.inf  # the most bytes of them that it can keep
    loaded: frozenset[int] | None = None  # in memory now; None before the first plan
    stored: frozenset[int] = frozenset()  # on its disk, from earlier plans
    label: str = ""  # what messages call it, if not its rank and its name

    @property
    def all_memory(self) -> int:
        return self.memory + (self.gpu.memory if self.gpu and not self.gpu.shares_memory else 0)

    @property
    def best_rate(self) -> float:
        return max(self.speeds.memory, self.gpu.speeds.memory if self.gpu else 0)


@dataclass(frozen=True)
class Links:
    """The links that were measured, by the names of their ends, and a guess at the others."""

    head: str
    known: Mapping[tuple[str, str], LinkSpeed] = field(default_factory=dict)
    usual: LinkSpeed = LOOPBACK
    # The same as a group's own connections have them. The delay is that of a whole exchange.
    exchanges: Mapping[tuple[str, str], LinkSpeed] = field(default_factory=dict)

    def exchange(self, one: str, other: str) -> LinkSpeed:
        if self.exchanges:
            return Links(self.head, self.exchanges, NO_LINK).between(one, other)
        link = self.between(one, other)
        return link._replace(delay_s=link.delay_s + _EXCHANGE_S)

    def between(self, sender: str, receiver: str) -> LinkSpeed:
        if link := self.known.get((sender, receiver)) or self.known.get((receiver, sender)):
            return link
        if self.head in (sender, receiver):
            return self.usual
        # On one switch, a path is as slow as its worse end.
        a, b = self.between(self.head, sender), self.between(self.head, receiver)
        return LinkSpeed(min(a.bytes_per_s, b.bytes_per_s), max(a.delay_s, b.delay_s))


@dataclass(frozen=True)
class Goal:
    """What a plan should be best at, and what the flags have fixed."""

    throughput: bool = False  # of many streams; otherwise, the time of one request
    choose_members: bool = False  # machines may be left out or reordered
    context: int = 0  # 0: the model's limit, or as much of it as fits
    least_context: int = 0  # that a request has come to need, where `context` is 0
    streams: int = 16
    counts: tuple[int, ...] | None = None  # each machine's layers, where they are fixed
    window: int | None = None  # the most layers that a rank runs in a lap
    chunk: int | None = None  # prompt tokens in a batch
    from_disk: bool = False  # dense weights may stream, which changes how all ranks are fed
    group: int = 1  # so many ranks in turn share their layers
    may_group: bool = False  # with a `group` of 1: groups are taken where they are clearly faster
    shares: tuple[float, ...] | None = None  # each member's, where they are fixed
    value_bytes: tuple[float, ...] = (4.0,)  # on the wire: for all links but the last, or for each

    def bytes_on_link(self, link: int, ranks: int) -> float:
        if link == ranks - 1 and len(self.value_bytes) != max(ranks, 2):
            return 4.0
        return self.value_bytes[min(link, len(self.value_bytes) - 1)]
