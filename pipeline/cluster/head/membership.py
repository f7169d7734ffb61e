"""The workers that a head knows of, whether in its ring, spare or lost. They outlive any epoch."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from types import MappingProxyType
from typing import Any, NamedTuple

from pipeline.cluster.protocol import (
    ControlTag,
    Detach,
    Hello,
    Identity,
    MetricsRequest,
    RankMetrics,
    StandbyOffer,
    Succession,
    Tag,
    rank_name,
)
from pipeline.cluster.rank.metrics import RecentMetrics
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.transport.heartbeat import Heartbeat
from pipeline.comm.reactor import Changed, Event, Received
from pipeline.errors import RingError, WireError
from pipeline.params.ring import MAX_NAME, MAX_RANKS

log = logging.getLogger(__name__)

_LONGEST_QUARANTINE_S = 300.0
_FORGET_AFTER_S = 600.0  # a member's strikes, and a lost one that is no longer announced
_REDIAL_S = 2.0  # at least; TCP's own retries back off for minutes


class PresetInfo(NamedTuple):
    """What a server tells the head of a ring that is one of several in turn."""

    alias: str = ""  # of this model
    aliases: tuple[str, ...] = ()  # of every preset
    missing: frozenset[str] = frozenset()  # named workers to start without, as the last ring did
    follows: bool = False  # a ring has served before this one, so a silent worker is a loss
    keeps_workers: bool = False  # they are that ring's, and need no time to start
    names: Mapping[str, str] = MappingProxyType({})  # that the workers had in it, by address
    # What requests get unless they say otherwise, for a standby to go on with.
    sampling: Mapping[str, Any] = MappingProxyType({})
    system: str | None = None
    succession: Succession | None = None  # if this head was a standby


@dataclasses.dataclass(eq=False)
class Member:
    """One worker's address, and what the head knows of the process that answers there."""

    address: str
    name: str  # its machine's, once it has answered
    named: bool  # by a flag, rather than discovered
    heartbeat: Heartbeat | None = None
    redial_at: float = 0
    present: bool = False  # it has said who it is, on a connection that still works
    instance: int | None = None  # differs for each process that has answered at this address
    machine: frozenset[str] = frozenset()  # host name and id; a reboot changes the id
    came_at: float | None = None  # when it first answered, unless it is known to be a successor
    heard_at: float = 0
    moved: bool = False  # it is lost here, and has returned at another address
    incarnation: int = 0  # counts its losses and quarantines
    problem: str = ""  # why it was last lost or quarantined
    busy: str = ""  # its own reason for not taking layers now
    unanswered: int = 0  # how many HELLO messages it has yet to answer
    strikes: int = 0  # failures in which it was a suspect
    quarantined_until: float = 0
    announced_at: float = 0
    once: bool = False  # it exits with its head; known from its metrics
    recent_metrics: RecentMetrics = dataclasses.field(default_factory=RecentMetrics)
    asked_at: float | None = None  # for metrics that have not come yet
    standby: StandbyOffer | None = None
    told: object = None  # what its last roster was made from

    @property
    def label(self) -> str:
        return rank_name(self.name, self.address)

    @property
    def usable(self) -> bool:
        return self.present and not self.busy and time.monotonic() >= self.quarantined_until

    @property
    def is_listed(self) -> bool:
        """A discovered address is a worker only once it has answered as one that is not here."""
        return not self.moved and bool(self.named or self.present or self.problem)


class Membership:
    """Dials, pings and keeps track of every worker that is named or has been discovered.

    It belongs to the reactor thread. Other threads may read `members`, which is replaced and never
    changed. `lost` is called with each member that was present and no longer is, and `replaced`
    with the name of a standby that has taken this head's place.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        run: int,
        named: Sequence[str],
        lost: Callable[[Member], None],
        replaced: Callable[[str], None],
        preset_info: PresetInfo,
    ) -> None:
        self._endpoint, self._lost, self._preset_info = endpoint, lost, preset_info
        self._named, self._replaced = tuple(named), replaced
        self._timeout = endpoint.params.peer_timeout
        self._run, self._hello = run, Hello(run)
        self.members = {
            address: Member(address, preset_info.names.get(address, f"rank {rank}"), True)
            for rank, address in enumerate(named, start=1)
        }
        succession = preset_info.succession
        for member in self.members.values():
            if member.address in preset_info.missing:
                member.named, member.incarnation, member.announced_at = False, 1, float("inf")
                member.problem = f"{member.label} was out of the ring before this model was loaded"
            if succession and member.address == succession.head:
                member.problem = f"{member.label} was the head, and is lost"
                member.machine = frozenset([member.name])
        self._by_connection: dict[object, Member] = {}

    def owner(self, event: Event) -> Member | None:
        return self._by_connection.get(event.source)

    def notice(self, member: Member, event: Event) -> None:
        assert member.heartbeat
        try:
            member.heartbeat.notice(event)
            if event == Changed(member.heartbeat.connection, "connected"):
                member.heartbeat.connection.send(Tag.HELLO, self._hello)
            elif isinstance(event, Received):
                member.heard_at = time.monotonic()
                if event.message.tag == Tag.IDENTITY:
                    self._greet(member, event.message.read(Identity))
                elif event.message.tag == ControlTag.METRICS:
                    self._take_metrics(member, event.message.read(RankMetrics))
        except WireError as error:
            self.lose(member, f"{member.label} sent a malformed message: {error}")
        except RingError as error:
            self.lose(member, str(error))

    def tick(self) -> None:
        now = time.monotonic()
        for member in self.members.values():
            if not member.present and now >= member.redial_at:
                self._dial(member)
            elif member.heartbeat:
                try:
                    member.heartbeat.tick()
                except RingError as error:
                    self.lose(member, str(error))
                else:
                    if member.present and member.busy and not member.unanswered:
                        self._send_hello(member)

    def hear_of(self, addresses: Iterable[str]) -> None:
        """Enrol the workers that are announced now, and forget those that have long been gone."""
        now, members = time.monotonic(), dict(self.members)
        for address in addresses:
            if address not in members and len(members) < MAX_RANKS - 1:
                members[address] = Member(
                    address, self._preset_info.names.get(address, "worker"), False
                )
            if address in members:
                members[address].announced_at = now
        for member in self.members.values():
            patience = self._timeout if member.moved else _FORGET_AFTER_S
            if not (member.named or member.present) and now > member.announced_at + patience:
                self._hang_up(members.pop(member.address))
        self.members = members

    def ping_all(self) -> None:
        """Ask each present member who it is. It is `unanswered` until it replies or is lost."""
        for member in self.members.values():
            if member.present:
                self._send_hello(member)

    def poll_metrics(self, time_link: str = "") -> None:
        """Ask each member for its metrics. The one at `time_link` also times its link's rate."""
        for address, member in self.members.items():
            if member.present and member.heartbeat and member.asked_at is None:
                member.asked_at = time.perf_counter()
                request = MetricsRequest(address == time_link)
                member.heartbeat.connection.send(ControlTag.METRICS, request)

    def lose(self, member: Member, reason: str) -> None:
        """Count a member as lost. Its connection is closed, so that no message can arrive late."""
        was_present, member.present = member.present, False
        if not was_present and not member.named and reason != member.problem:
            log.warning("%s", reason)
        if was_present or member.instance is None:
            member.problem = reason
        self._hang_up(member)
        member.unanswered, member.asked_at, member.recent_metrics = 0, None, RecentMetrics()
        member.told = None
        member.redial_at = time.monotonic() + (0 if was_present else 1)
        if was_present:
            member.incarnation += 1
            self._lost(member)
            self._note_moves()

    def quarantine(self, suspects: Sequence[Member], reason: str) -> tuple[Member, float]:
        """Do without the suspect with most strikes, for a time that doubles with each."""
        now = time.monotonic()
        for member in suspects:
            if member.quarantined_until and now > member.quarantined_until + _FORGET_AFTER_S:
                member.strikes = 0
            member.strikes += 1
        member = max(suspects, key=lambda one: one.strikes)
        seconds = min(2.0 ** min(member.strikes, 16), _LONGEST_QUARANTINE_S)
        member.quarantined_until, member.problem = now + seconds, reason
        member.incarnation += 1
        return member, seconds

    def give_up(self, member: Member, reason: str) -> None:
        """Count a member that has never answered as lost. It is still dialled."""
        if not member.present:
            member.problem, member.incarnation = reason, member.incarnation + 1

    def link_to(self, member: Member) -> str:
        return f"link {self._endpoint.name} -> {member.name}"

    def dismiss(self, error: str, unload: bool) -> None:
        """Tell every worker that the run is over."""
        for member in self.members.values():
            if member.heartbeat:
                member.heartbeat.connection.send(Tag.DETACH, Detach(self._run, error, unload))
                self._hang_up(member, linger=member.present)

    def _greet(self, member: Member, identity: Identity) -> None:
        if identity.successor:
            member.busy = f"it follows {identity.successor}"
            self._replaced(identity.successor)
            return
        instance, member.busy = identity.instance, identity.busy
        member.unanswered = max(member.unanswered - 1, 0)
        if member.present:
            return
        others = self.members.values()
        if not member.named and any(one.present and one.instance == instance for one in others):
            return  # another address of a machine that is already here
        self._rename(member, identity.name.strip()[:MAX_NAME] or member.name)
        if member.instance is not None:
            log.info("%s is back", member.label)
        if instance != member.instance:
            member.strikes, member.quarantined_until = 0, 0
        if member.instance is None:
            member.came_at = time.monotonic()
        member.machine = frozenset((identity.host, identity.system, identity.name))
        member.standby = identity.standby
        member.instance, member.present, member.moved = instance, True, False
        self._note_moves()
        if self._preset_info.aliases:
            self.poll_metrics()  # so that `once` is known before the ring serves, and any swap

    def _rename(self, member: Member, wanted: str) -> None:
        """Ranks that share a host name get numbers after it. A member keeps the one that it has."""
        others = (one for one in self.members.values() if one is not member)
        taken = {self._endpoint.name} | {one.name for one in others if one.present or one.named}
        first = self._named.index(member.address) + 1 if member.address in self._named else 1
        if member.name in taken or wanted not in (member.name, member.name.rpartition("-")[0]):
            numbered = (f"{wanted}-{number}" for number in count(first))
            member.name = next(n for n in numbered if n not in taken) if wanted in taken else wanted
        if member.heartbeat:
            member.heartbeat.name, member.heartbeat.link = member.label, self.link_to(member)

    def _note_moves(self) -> None:
        """Match lost members with those that have since come from the same process or machine."""
        members = self.members.values()
        arrivals = [one for one in members if one.present and one.address not in self._named]
        for lost in (one for one in members if not (one.present or one.moved)):
            for new in arrivals:
                is_later = new.came_at is not None and new.came_at > lost.heard_at
                if new.instance == lost.instance or (is_later and new.machine & lost.machine):
                    log.info("%s is back, at %s", lost.label, new.address)
                    lost.moved, new.came_at = True, None
                    break

    def _take_metrics(self, member: Member, metrics: RankMetrics) -> None:
        if member.asked_at is not None:
            seconds = time.perf_counter() - member.asked_at
            member.recent_metrics.add(metrics, max(seconds - metrics.took_s, 0.0))
            member.asked_at, member.once = None, metrics.once

    def _send_hello(self, member: Member) -> None:
        if member.heartbeat:
            member.unanswered += 1
            member.heartbeat.connection.send(Tag.HELLO, self._hello)

    def _dial(self, member: Member) -> None:
        self._hang_up(member)
        member.heartbeat = Heartbeat(
            self._endpoint,
            member.address,
            member.label,
            self.link_to(member),
            self._timeout,
            self._hello,
        )
        member.redial_at = time.monotonic() + max(self._timeout / 2, _REDIAL_S)
        self._by_connection[member.heartbeat.connection] = member

    def _hang_up(self, member: Member, linger: bool = False) -> None:
        if member.heartbeat:
            del self._by_connection[member.heartbeat.connection]
            self._endpoint.reactor.hang_up(member.heartbeat.connection, linger)
            member.heartbeat = None
