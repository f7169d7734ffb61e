"""What a ring is doing, as any thread may read it without waiting."""

from dataclasses import dataclass

from ..cluster.control import Status
from ..cluster.holding import Holding
from ..model.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class MemberStatus:
    address: str  # empty for a head that has no port
    state: str  # "in_ring", "spare", "lost", or "awaited" if it has never answered
    rank: int | None  # in the present ring
    layers: list[list[int]]  # half-open ranges; out of the ring, the last that it held
    datatype: str  # of its link to the next rank
    reason: str  # why it is lost or spare, if that is known


@dataclass(frozen=True, kw_only=True)
class RingStatus:
    state: str  # "loading", "serving", "recovering", "broken" or "closed"
    reason: str
    recoveries: int
    members: tuple[MemberStatus, ...]  # the ring in order, then the others


def for_control(
    status: RingStatus, checkpoint: Checkpoint, holding: Holding | None, expert_mode: str
) -> Status:
    """What ENGINE_INFO needs of it."""
    ring = [member for member in status.members if member.state == "in_ring"]
    return Status(
        checkpoint=checkpoint,
        workers=tuple(member.address for member in ring[1:]),
        layer_split=tuple(
            sum(end - first for first, end in one.layers) for one in ring if one.layers
        ),
        linked=status.state == "serving",
        peers=holding.peers if holding else None,
        mode=expert_mode,
    )
