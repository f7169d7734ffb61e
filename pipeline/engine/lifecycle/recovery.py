"""Which workers form the ring: at the start, after a failure, and when a new one appears.

After a failure the ring is torn down, the suspects are pinged and perhaps quarantined, and a new
ring is formed of whoever is left. The scheduler then replays every open request.
"""

import logging
import math
import time
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.head.coordinator import Coordinator
from pipeline.cluster.head.epoch import unanswered
from pipeline.cluster.head.membership import Member
from pipeline.cluster.plan import DoesNotFit
from pipeline.engine.request import Request
from pipeline.errors import PipelineError, RingError
from pipeline.options import shown_size
from pipeline.placement import Plan, shown_layers

from .builder import RingBuilder
from .preparation import Preparation

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.005  # while workers owe an answer
_IDLE_S = 0.1  # while there is no ring
_GREETING_S = 2.0  # for a discovered worker to answer at the start
_RETRY_S = 30.0  # after the head itself failed to load
_MAX_FAILURES = 8  # in a row with no token between them; each worker adds one to this
_LONGEST_WAIT_S = 60.0  # that a new worker waits for a moment at which no request runs


@dataclass(frozen=True)
class MemberStatus:
    """The head or one worker that it knows of."""

    address: str  # empty for a head that has no port
    state: str  # "in_ring", "spare", "lost", or "awaited" if it has never answered
    rank: int | None  # in the present ring
    layers: list[list[int]]  # half-open ranges; out of the ring, the last that it held
    datatype: str  # of its link to the next rank
    reason: str  # why it is lost or spare, if that is known
    group: int | None = None  # its stage of the present ring, which a group's members share
    name: str = ""
    device: str = ""  # this and the next are known in the ring
    weight_bytes: int = 0
    is_sound: bool = True  # it could take layers now


@dataclass(frozen=True)
class RingStatus:
    """The state of the ring as a whole."""

    state: str  # "loading", "serving", "recovering", "broken" or "closed"
    reason: str
    recoveries: int
    members: tuple[MemberStatus, ...]  # the ring in order, then the others


class Recovery:
    """Decides when to form a ring and with whom, and leaves the forming to the RingBuilder.

    A newcomer is a usable worker that the present plan did not consider: a new one, or one that is
    back after a loss. The methods belong to the compute thread unless they say otherwise.
    """

    def __init__(self, builder: RingBuilder) -> None:
        self._builder, self._params, self._planner = builder, builder.params, builder.planner
        self._coordinator, self._request_queue = builder.coordinator, builder.request_queue
        self._recoveries = 0
        self._state = ("loading", "")  # and the reason; one value, since other threads read it
        self._began = time.monotonic()
        self._has_served = False
        self._degraded_at: float | None = None  # when the loss came that is not yet made good
        self._incarnations: dict[str, int] = {}  # of the workers that the planner was last given
        self._instances: dict[str, int | None] = {}  # which process answered at each address
        self._layers: dict[str, list[list[int]]] = {}  # that each member held last
        self._newcomers_since: float | None = None
        self._preparation: Preparation | None = None
        # Each running request's length, when the prepared ring was first both ready and overdue.
        self._positions: dict[Request, int] | None = None
        self._progress: object = None  # of the oldest request, at the last failure
        self._failures_in_a_row = 0

    def form(self) -> None:
        """Blocks until there is a ring. What it raises ends the run."""
        if not self._has_served:
            self._await_first_workers()
        if self._builder.active_ring:
            self._switch()
            return
        if self._state[0] == "serving":
            self._state = ("loading", "the ring is being planned again")
        self._form_afresh()

    def handle_failure(self, failure: RingFailure, serving: bool = True) -> None:
        """End a ring that was serving, or else being formed. Raises if the run must end too."""
        if failure.fault == Fault.DEVICE and not (serving and self._params.on_failure == "fail"):
            self._plan_again(failure, serving)
            return
        members = self._builder.members
        suspects = [members[address] for address in failure.suspects if address in members]
        is_work, named = failure.fault == Fault.WORK, all(one.named for one in suspects)
        if self._params.on_failure == "fail" and (serving or named or not is_work):
            raise failure.as_error()
        if serving and is_work:
            self._request_queue.fail_requests(failure.as_error(), begun_only=True)
        self._builder.tear_down(str(failure))
        if serving and is_work:
            return
        # A worker that is really gone explains a failed link, and most else that went wrong.
        self._ping_all()
        planned = self._incarnations.items()
        gone = {one for one, was in planned if one in members and members[one].incarnation != was}
        if gone and not failure.refusal and (is_work or gone & set(failure.suspects)):
            self._mark_degraded(failure)
        elif is_work and named and not self._has_served:
            raise failure.as_error()
        elif is_work and not suspects:
            self._await_others(failure.as_error(), "the ring cannot be formed", _RETRY_S)
        elif suspects and failure.fault != Fault.LEFT:
            self._quarantine(suspects, failure)
        self._give_up_if_fruitless(failure)

    def note_failure(self, failure: RingFailure) -> None:
        """Show a loss at once. For the reactor thread: the compute thread may be in a batch."""
        if failure.fault not in (Fault.WORK, Fault.DEVICE):
            log.warning("%s; recovering", str(failure).removesuffix("."))
            self._mark_degraded(failure)

    def outgrows_gpus(self) -> bool:
        """End the ring if a sequence needs more room on the GPUs. Returns whether it did."""
        plan = self._builder.plan
        if not (plan and plan.gpu_context):
            return False
        running = self._request_queue.running
        longest = max((len(request.tokens) for request in running), default=0)
        if longest <= plan.gpu_context:
            return False
        log.info("a sequence has come to %d tokens, so layers make room for it on the GPU", longest)
        self._planner.least_context = min(longest * 3 // 2, plan.context)
        self._builder.tear_down("")
        return True

    def tend_newcomers(self, busy: bool) -> bool:
        """Prepare a ring with the newcomers in it. Returns whether to `form` that ring now."""
        now, preparation = time.monotonic(), self._preparation
        if not preparation and not self._has_newcomers():
            self._newcomers_since = None
            return False
        self._newcomers_since = self._newcomers_since or now
        may_disturb = not busy or now - self._newcomers_since > _LONGEST_WAIT_S
        if not preparation:
            if may_disturb or not self._must_time_the_ring():
                self._forget_restarted_workers()
                self._preparation = Preparation(self._builder, self._usable())
            return False
        if not preparation.outcome.done():
            return False
        try:
            if preparation.outcome.result():
                return not busy or (may_disturb and self._requests_have_advanced())
            self._incarnations = dict(preparation.incarnations)
            self._builder.publish()
        except RingFailure as failure:
            self._turn_away(preparation.incarnations, failure)
        self._end_preparation()
        return False

    def status(self) -> RingStatus:
        """What the ring is doing. For any thread, and it never waits."""
        (state, reason), builder = self._state, self._builder
        plan, links, members = builder.plan, builder.links, builder.members
        ring = plan.members if plan and state != "broken" else (builder.own_address,)
        layers = self._layers | (_layers_of(plan) if plan else {})
        listed = [address for address, one in members.items() if one.is_listed]
        described = []
        for address in dict.fromkeys([*ring, *listed]):
            rank, member = ring.index(address) if address in ring else None, members.get(address)
            place, why = "in_ring", ""
            if member and (rank is None or not member.present):
                rank, (place, why) = None, self._outside_the_ring(member)
            datatype = links[rank].datatype if rank is not None and len(links) == len(ring) else ""
            held = layers.get(address, [])
            leaders = plan.leaders if plan else (0,)
            group = None if rank is None else bisect_right(leaders, rank) - 1
            ready = builder.holdings.get(address) if rank is not None else None
            holds = (ready.device, ready.weight_bytes) if ready else ("", 0)
            known = (member.name, *holds, member.usable) if member else (builder.name, *holds, True)
            described.append(MemberStatus(address, place, rank, held, datatype, why, group, *known))
        if self._request_queue.ended.done():
            error = self._request_queue.ended.result()
            state, reason = ("broken", str(error)) if error else ("closed", "")
        return RingStatus(state, reason, self._recoveries, tuple(described))

    def _outside_the_ring(self, member: Member) -> tuple[str, str]:
        """The state of a member that does not serve, and the reason for it."""
        why = member.busy or member.problem
        if not member.present:
            return "lost" if member.incarnation else "awaited", why
        if not member.usable:
            return "spare", why
        if self._preparation and self._incarnations.get(member.address) != member.incarnation:
            return "spare", "it is being made ready to join"
        return "spare", self._planner.left_out.get(member.address, "")

    def _switch(self) -> None:
        """Change to the prepared ring. The present one stays if a worker has gone meanwhile."""
        preparation = self._preparation
        assert preparation
        self._end_preparation()
        self._ping_all()
        if not (self._builder.is_whole and self._are_usable(preparation.incarnations)):
            return
        self._incarnations = dict(preparation.incarnations)
        self._state = ("loading", "the ring is changing")
        try:
            self._mark_serving(self._builder.form(self._incarnations, preparation.outcome.result()))
        except RingFailure as failure:
            self.handle_failure(failure, serving=False)
            self._form_afresh()

    def _form_afresh(self) -> None:
        """Try until a ring serves. An unprepared newcomer is left out, unless it is needed."""
        unready = self._unready()
        self._end_preparation()
        while True:
            self._ping_all()
            usable = self._usable()
            self._incarnations = {one: usable[one] for one in usable if one not in unready}
            self._forget_restarted_workers()
            try:
                self._mark_serving(self._builder.form(self._incarnations))
                return
            except RingFailure as failure:
                self.handle_failure(failure, serving=False)
            except DoesNotFit as error:
                if not unready:
                    self._await_others(error, "too little is left to go on")
            unready = set()

    def _unready(self) -> set[str]:
        """The workers that came while the last ring served, and may lack their weights."""
        plan, preparation = self._builder.plan, self._preparation
        if not plan or (preparation and preparation.is_ready):
            return set()
        newcomers = {address for address, _ in self._usable().items() - self._incarnations.items()}
        return newcomers - set(plan.members)

    def _end_preparation(self) -> None:
        preparation, self._preparation = self._preparation, None
        self._newcomers_since = self._positions = None
        if preparation:
            preparation.end()

    def _must_time_the_ring(self) -> bool:
        """Whether a plan would time machines that serve, which requests would make look slow."""
        params, plan = self._params, self._builder.plan
        return not (params.split or params.local or (plan and plan.decode_rate))

    def _requests_have_advanced(self) -> bool:
        """Whether every request that ran at the first call has had a token since, or has ended.

        A change of ring waits for this, so that no prefill is thrown away again and again.
        """
        running = {one: len(one.tokens) for one in self._request_queue.running}
        if self._positions is None:
            self._positions = running
        return self._positions.items().isdisjoint(running.items())

    def _turn_away(self, incarnations: Mapping[str, int], failure: RingFailure) -> None:
        """Quarantine a newcomer, since the ring that was to have it cannot be formed."""
        assert self._builder.plan
        if not self._are_usable(incarnations):
            return  # a loss is the cause, and has been reported
        outside = [one for one in incarnations if one not in self._builder.plan.members]
        blamed = [one for one in outside if one in failure.suspects]
        new = [one for one in outside if self._incarnations.get(one) != incarnations[one]]
        if suspects := blamed or new:
            for address in suspects:
                self._planner.forget(address)  # it may have given up its GPU
            self._quarantine([self._builder.members[one] for one in suspects], failure)

    def _quarantine(self, suspects: list[Member], failure: RingFailure) -> None:
        assert self._coordinator
        quarantine = partial(self._coordinator.membership.quarantine, suspects, str(failure))
        member, seconds = self._builder.wait(self._coordinator.call(quarantine), self._pause)
        why = f": {failure}" if failure.fault == Fault.WORK or self._builder.is_whole else ""
        log.warning("going on without %s for at least %g s%s", member.label, seconds, why)

    def _mark_serving(self, plan: Plan) -> None:
        builder, layers = self._builder, _layers_of(plan)
        names = [builder.name, *(builder.members[address].name for address in plan.members[1:])]
        shown = ", ".join(map("{} {}".format, names, map(shown_layers, layers.values())))
        builder.publish()
        if builder.predicts:
            builder.predicts = False
            self._show_start(plan, names)
        if self._degraded_at is not None:
            self._recoveries += 1
            took_s = time.monotonic() - self._degraded_at
            log.warning("recovered in %.1f s; layers: %s", took_s, shown)
        elif self._has_served and not layers.items() <= self._layers.items():
            log.info("the ring has changed; layers: %s", shown)
        self._layers = self._layers | layers
        self._state, self._has_served, self._degraded_at = ("serving", ""), True, None

    def _show_start(self, plan: Plan, names: list[str]) -> None:
        builder, width = self._builder, max(map(len, names))
        for name, (address, windows), one in zip(
            names, _layers_of(plan).items(), plan.assignments, strict=True
        ):
            ready, part = builder.holdings[address], "a part of " if one.share else ""
            runs = f"{part}layers {shown_layers(windows)} on {ready.device}"
            log.info("%s runs %s, with %s", name.ljust(width), runs, shown_size(ready.weight_bytes))
        if builder.predicted:
            streams = f" over {self._params.parallel} streams" * (
                self._params.optimize == "throughput"
            )
            log.info(
                "predicted: prefill %.1f tokens/s, decode %.1f tokens/s%s",
                *builder.predicted,
                streams,
            )

    def _plan_again(self, failure: RingFailure, serving: bool) -> None:
        """End a ring in which a rank has less of its GPU now. That rank has logged the cause."""
        if failure.suspects:
            log.warning("%s; planning again", str(failure).removesuffix("."))
        if serving:
            self._mark_degraded(failure)
        self._builder.tear_down(str(failure))
        for address in failure.suspects or [self._builder.own_address]:
            self._planner.forget(address)
        self._give_up_if_fruitless(failure)

    def _mark_degraded(self, failure: RingFailure) -> None:
        self._degraded_at = self._degraded_at or time.monotonic()
        self._state = ("recovering", str(failure))

    def _give_up_if_fruitless(self, failure: RingFailure) -> None:
        """Fail the open requests, or the start, if the ring keeps failing with no progress."""
        progress = self._request_queue.progress() if self._has_served else "the start"
        is_stuck = progress is not None and progress == self._progress
        self._progress = progress
        self._failures_in_a_row = count = self._failures_in_a_row + 1 if is_stuck else 1
        if count > _MAX_FAILURES + len(self._builder.members):
            error = RingError(f"the ring failed {count} times in a row; last: {failure}")
            if not self._has_served:
                raise error
            self._request_queue.fail_requests(error)

    def _await_first_workers(self) -> None:
        """Wait until every worker that a flag names has answered once, and for --discover."""
        params, next_notice = self._params, self._began + 1.5
        follows = bool(self._coordinator and self._coordinator.preset_info.follows)
        goes_on = follows and params.on_failure != "fail"
        # Workers that served the last ring are up or lost, but those of --local start afresh.
        flag, patience = "--connect-timeout", params.connect_timeout
        if self._coordinator and self._coordinator.preset_info.keeps_workers:
            flag, patience = "--peer-timeout", params.peer_timeout
        discover_until = self._began
        if params.discover and params.discover_wait:
            discover_until += params.discover_wait
            log.info("looking for workers for %g s", params.discover_wait)
        while True:
            now, members = time.monotonic(), self._builder.members.values()
            for member in members:
                failed = member.problem and (member.instance is None or params.on_failure == "fail")
                if member.named and failed and not goes_on:
                    raise RingError(member.problem)
            absent = [one for one in members if one.named and one.instance is None]
            absent = [one for one in absent if not one.problem]
            if not absent and now >= discover_until:
                break
            missing = ", ".join(f"{one.label} on {self._link_to(one)}" for one in absent)
            if absent and now > self._began + patience:
                if not follows:
                    raise RingError(unanswered(missing, patience))
                self._give_up_on(absent, f"no answer within {flag} of {patience:g} s")
            elif absent and now >= next_notice:
                next_notice = now + 10
                log.info("waiting for %s", missing)
            self._pause()
        for member in (one for one in members if one.named and not one.present):
            if member.instance is None:  # Membership has logged the loss of any other
                log.warning("%s", member.problem)
            self._mark_degraded(RingFailure(member.problem, Fault.RANK))
        if params.discover and self._coordinator:
            self._greet_discovered(self._coordinator, now + _GREETING_S)

    def _greet_discovered(self, coordinator: Coordinator, deadline: float) -> None:
        self._builder.wait(coordinator.call(coordinator.start_discovery))
        found = [one for one in self._builder.members.values() if not (one.named or one.problem)]
        while time.monotonic() < deadline and not all(one.present for one in found):
            self._pause()
        names = [f"{one.label}: {one.busy}" if one.busy else one.label for one in found]
        if names or self._params.discover_wait:
            nobody = "no worker. Later ones will be taken in, and pipeline-ctl doctor may say why"
            log.info("found %s", ", ".join(names) or nobody)

    def _give_up_on(self, absent: list[Member], why: str) -> None:
        assert self._coordinator
        for member in absent:
            problem = f"{member.label} is lost: {why} ({self._link_to(member)})"
            give_up = partial(self._coordinator.membership.give_up, member, problem)
            self._builder.wait(self._coordinator.call(give_up))

    def _link_to(self, member: Member) -> str:
        assert self._coordinator
        return self._coordinator.membership.link_to(member)

    def _ping_all(self) -> None:
        """Wait until each present worker has answered a new ping, or has been lost."""
        if head := self._coordinator:
            self._builder.wait(head.call(head.membership.ping_all), self._pause)
            while any(one.present and one.unanswered for one in self._builder.members.values()):
                self._pause()

    def _await_others(self, error: PipelineError, what: str, longest_s: float = math.inf) -> None:
        """Wait for a newcomer to plan with. Open requests wait a while, and then fail."""
        params, began = self._params, time.monotonic()
        patience = params.peer_timeout  # time for a quick restart
        if self._degraded_at is None and not self._has_served:
            if not params.discover:
                raise error
            if not (self._coordinator and self._coordinator.preset_info.follows):
                patience = params.connect_timeout
        else:
            cause = self._state[1].removesuffix(".") if self._degraded_at else ""
            error = RingError(f"{what}: {error} (since {cause})" if cause else f"{what}: {error}")
        self._builder.tear_down(str(error))
        log.warning("%s; waiting for a worker", str(error).removesuffix("."))
        while not self._has_newcomers() and time.monotonic() - began < patience + longest_s:
            if time.monotonic() - began > patience or self._state[0] == "broken":
                if not self._has_served:
                    raise error
                if self._state[0] != "broken":
                    self._state = ("broken", str(error))
                self._request_queue.fail_requests(RingError(self._state[1]))
            self._request_queue.idle(_IDLE_S)
        if self._has_served:
            self._state = ("recovering", "")

    def _forget_restarted_workers(self) -> None:
        """Have the planner measure a worker again if another process answers there now."""
        for address, member in self._builder.members.items():
            if self._instances.get(address, member.instance) != member.instance:
                self._planner.forget(address)
            self._instances[address] = member.instance

    def _usable(self) -> dict[str, int]:
        """The incarnation of each worker that can take layers now, by its address.

        At the start, a named worker that is busy is asked anyway, and its refusal is final.
        """
        return {
            address: one.incarnation
            for address, one in self._builder.members.items()
            if one.usable
            or (one.present and one.named and not one.incarnation and not self._has_served)
        }

    def _are_usable(self, incarnations: Mapping[str, int]) -> bool:
        return incarnations.items() <= self._usable().items()

    def _has_newcomers(self) -> bool:
        return not self._usable().items() <= self._incarnations.items()

    def _pause(self) -> None:
        self._request_queue.raise_if_ended()
        time.sleep(_LOOK_EVERY_S)


def _layers_of(plan: Plan) -> dict[str, list[list[int]]]:
    return {
        address: [[window.start, window.stop] for window in assignment.windows]
        for address, assignment in zip(plan.members, plan.assignments, strict=True)
    }
