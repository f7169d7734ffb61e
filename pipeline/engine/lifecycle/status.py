"""What a ring is doing, as any thread may read it without waiting."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemberStatus:
    """The head or one worker that it knows of."""

    address: str  # empty for a head that has no port
    state: str  # "in_ring", "spare", "lost", or "awaited" if it has never answered
    rank: int | None  # in the present ring
    layers: list[list[int]]  # half-open ranges; out of the ring, the last that it held
    datatype: str  # of its link to the next rank
    reason: str  # why it is lost or spare, if that is known


@dataclass(frozen=True)
class RingStatus:
    """The state of the ring as a whole."""

    state: str  # "loading", "serving", "recovering", "broken" or "closed"
    reason: str
    recoveries: int
    members: tuple[MemberStatus, ...]  # the ring in order, then the others
