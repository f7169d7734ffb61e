"""The head's profile of the cluster: it asks each rank to describe and time itself."""

import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from copy import copy
from functools import partial
from typing import TypeVar

from pipeline.cluster.protocol import (
    Description,
    ExchangePort,
    ExchangeRequest,
    LinkRequest,
    LinkTimes,
    PlanTag,
    Profile,
    Refused,
    Sample,
    Tag,
    TimingRequest,
    Timings,
)
from pipeline.cluster.transport.group_link import SECRET_BYTES
from pipeline.comm.probe import LinkSpeed
from pipeline.comm.schema import Body
from pipeline.errors import GroupError, RingError, WireError
from pipeline.params import ContextParams

from .local_profile import Check, LocalProfiler
from .machines import NO_LINK

log = logging.getLogger(__name__)
Answer = TypeVar("Answer")

_PING_EVERY_MS = 250
_PATIENCE_S = 150.0  # for one answer, from a rank that is alive


class Unreachable(RingError):
    """The member at `address` could not be profiled."""

    def __init__(self, message: str, address: str) -> None:
        super().__init__(message)
        self.address = address

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.address)


class _Refused(Unreachable):
    """The rank answered, with why it could not measure."""


class ClusterProfile:
    """What the head knows of each machine and link.

    Each method asks only for what is not known yet. With `fresh`, no rank uses its cache.
    """

    def __init__(
        self, params: ContextParams, fresh: bool = False, idle_rss: int | None = None
    ) -> None:
        self._params, self._fresh = params, fresh
        self._head = ""
        self._local_profiler = LocalProfiler(params, idle_rss)
        self.descriptions: dict[str, Description] = {}
        self.timings: dict[str, Timings] = {}
        self.links: dict[tuple[str, str], LinkSpeed] = {}
        self.exchanges: dict[tuple[str, str], LinkSpeed] = {}
        self._tried: set[tuple[str, str]] = set()

    def copy(self) -> "ClusterProfile":
        other = copy(self)
        other.timings, other._tried = dict(self.timings), set(self._tried)
        other.links, other.exchanges = dict(self.links), dict(self.exchanges)
        return other

    def inherit(self, profile: Profile, own: str) -> None:
        """A link from here that the last head did not time is taken to be like its slowest."""
        self._head, self.timings = own, dict(profile.timings)
        for known, theirs in (self.links, profile.links), (self.exchanges, profile.exchanges):
            known.update({(one, other): LinkSpeed(*speed) for one, other, *speed in theirs})
            if working := [speed for speed in known.values() if speed != NO_LINK]:
                slowest = min(working)
                for other in profile.timings.keys() - {own}:
                    known.setdefault((own, other), known.get((other, own), slowest))
        self._tried = set(self.links)

    def forget(self, member: str) -> None:
        self.descriptions.pop(member, None)
        self.timings.pop(member, None)
        self._tried = {edge for edge in self._tried if member not in edge}
        self.links = {edge: link for edge, link in self.links.items() if member not in edge}
        self.exchanges = {edge: one for edge, one in self.exchanges.items() if member not in edge}

    def describe(self, members: Sequence[str], check: Check) -> None:
        """Asks each member to describe itself. Call it first: `members[0]` is this process."""
        if members[0] != self._head:  # its address depends on who is to reach it
            self.forget(self._head)
            self._head = members[0]

        def describe(member: str, check: Check) -> None:
            self.descriptions[member] = (
                self._local_profiler.describe()
                if member == self._head
                else self._ask(member, PlanTag.DESCRIBE, Body(), Description, check)
            )

        _in_groups([[m] for m in members if m not in self.descriptions], describe, check)

    def time_machines(
        self, members: Sequence[str], sample: Sample, has_experts: bool, check: Check
    ) -> None:
        """Hosts are timed at once, and the ranks of one in turn, the roomiest first."""

        def time_machine(member: str, check: Check) -> None:
            own = self.descriptions[member]
            twins = [
                self.timings[other]
                for other, its in list(self.descriptions.items())
                if other in self.timings and (its.host, its.setup) == (own.host, own.setup)
            ]
            fresh, wanted = self._fresh and not twins, None if twins else sample
            if member == self._head:
                found = self._local_profiler.time_machine(wanted, has_experts, fresh, check)
            else:
                asked = TimingRequest(wanted, has_experts, fresh)
                found = self._ask(member, PlanTag.TIME_MACHINE, asked, Timings, check)
            like = twins[0] if twins else found  # so that noise makes no difference between them
            self.timings[member] = Timings(
                speeds=like.speeds, processor=like.processor, disk=found.disk, drive=found.drive
            )

        hosts = defaultdict(list)
        for member in sorted(members, key=lambda member: -self.descriptions[member].cap):
            if member not in self.timings:
                hosts[self.descriptions[member].host].append(member)
        _in_groups(list(hosts.values()), time_machine, check)

    def time_links(self, edges: Iterable[tuple[str, str]], check: Check, may_avoid: bool) -> bool:
        """Times links in turn, since they may share a medium. Returns whether any was new.

        A link that does not work is noted only if the plan `may_avoid` it. Otherwise the ring's
        own handshake reports it.
        """
        edges = [edge for edge in dict.fromkeys(edges) if edge not in self._tried]
        for sender, receiver in edges:
            try:
                self.links[sender, receiver] = self.time_link(sender, receiver, check)
            except _Refused:
                if may_avoid:
                    self.links[sender, receiver] = NO_LINK
            self._tried.add((sender, receiver))
        return bool(edges)

    def time_exchanges(self, pairs: Iterable[tuple[str, str]], check: Check) -> bool:
        """As `time_links`, over a group's connections. The first of a pair dials."""
        pairs = [pair for pair in dict.fromkeys(pairs) if pair not in self.exchanges]
        for caller, callee in pairs:
            try:
                self.exchanges[caller, callee] = self.time_exchange(caller, callee, check)
            except _Refused as refusal:
                log.info(
                    "%s cannot be in a group with %s: %s", callee, caller or "the head", refusal
                )
                self.exchanges[caller, callee] = NO_LINK
        return bool(pairs)

    def time_exchange(self, caller: str, callee: str, check: Check = lambda: None) -> LinkSpeed:
        secret = secrets.token_bytes(SECRET_BYTES)
        expected = ExchangeRequest("" if caller == self._head else caller, secret)
        port = self._ask(callee, PlanTag.EXPECT_EXCHANGE, expected, ExchangePort, check).port
        asked = ExchangeRequest(callee, secret, port)
        if caller != self._head:
            times = self._ask(caller, PlanTag.TIME_EXCHANGE, asked, LinkTimes, check)
            return LinkSpeed(times.bytes_per_s, times.delay_s)
        try:
            return self._local_profiler.time_exchange(asked, check)
        except GroupError as error:
            raise _Refused(str(error), callee) from None

    def time_link(self, sender: str, receiver: str, check: Check = lambda: None) -> LinkSpeed:
        if sender == self._head:
            work = partial(self._local_profiler.time_link, receiver, self._fresh)
            return self._guarded(receiver, work, check)
        if receiver != self._head:
            self._ask(receiver, PlanTag.EXPECT, LinkRequest(sender), Body, check)
        asked = LinkRequest(receiver, self._fresh)
        times = self._ask(sender, PlanTag.TIME_LINK, asked, LinkTimes, check)
        return LinkSpeed(times.bytes_per_s, times.delay_s)

    def _ask(
        self, member: str, tag: PlanTag, question: Body, kind: type[Answer], check: Check
    ) -> Answer:
        """A member's answer. Pings tell a rank that is measuring from one that is frozen."""

        def ask(check: Check) -> Answer:
            deadline = time.monotonic() + _PATIENCE_S
            with self._local_profiler.call(member, self._params.peer_timeout, check) as call:
                call.send(tag, question)
                while time.monotonic() < deadline:
                    answer = call.receive() if call.poll(_PING_EVERY_MS) else call.ask(Tag.PING)
                    if answer.tag == tag:
                        return answer.read(kind)
                    if answer.tag != Tag.PONG:
                        refused = answer.tag == Tag.REFUSED
                        why = answer.read(Refused).reason if refused else "it has no profiler"
                        raise _Refused(f"{member} cannot be profiled: {why}", member)
            raise RingError(f"{member} took over {_PATIENCE_S:g} s to measure itself")

        return self._guarded(member, ask, check)

    @staticmethod
    def _guarded(member: str, work: Callable[[Check], Answer], check: Check) -> Answer:
        """A failure is the member's, unless it was `check` that raised it."""
        stopped = False

        def own_check() -> None:
            nonlocal stopped
            stopped = True
            check()
            stopped = False

        try:
            return work(own_check)
        except (RingError, WireError) as error:
            if stopped or isinstance(error, Unreachable):
                raise
            prefix = f"{member} sent a malformed profile: " if isinstance(error, WireError) else ""
            raise Unreachable(f"{prefix}{error}", member) from None


def _in_groups(groups: list[list[str]], work: Callable[[str, Check], None], check: Check) -> None:
    """Runs the groups at once, and each one's members in turn. `check` stays on this thread."""
    stop = threading.Event()

    def stopping() -> None:
        if stop.is_set():
            raise RingError("planning has stopped")

    def run(group: list[str], check: Check) -> None:
        for member in group:
            work(member, check)

    if len(groups) < 2:
        run(groups[0] if groups else [], check)
        return
    with ThreadPoolExecutor(min(len(groups), 64), "profile") as pool:
        try:
            waiting = {pool.submit(run, group, stopping) for group in groups}
            while waiting:
                done, waiting = wait(waiting, 0.05, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                check()
        finally:
            stop.set()
