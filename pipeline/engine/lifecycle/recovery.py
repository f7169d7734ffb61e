"""Whom to form a ring with, and what to do when it fails. Runs on the head's computing thread."""

import logging
import math
import time
from collections.abc import Mapping
from functools import partial

from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.head.coordinator import Coordinator
from pipeline.cluster.head.epoch import unanswered
from pipeline.cluster.head.membership import Member
from pipeline.cluster.plan import DoesNotFit, Planner
from pipeline.engine.request import Request
from pipeline.engine.request_queue import RequestQueue
from pipeline.errors import PipelineError, RingError
from pipeline.model.checkpoint import Checkpoint
from pipeline.params import ContextParams
from pipeline.placement import Plan

from .builder import RingBuilder
from .preparation import Preparation
from .status import MemberStatus, RingStatus

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.005  # while workers owe an answer
_REST_S = 0.1  # while there is no ring
_GREETING_S = 2.0  # for a discovered worker to answer at the start
_RETRY_S = 30.0  # after the head itself failed to load
_FRUITLESS = 8  # setbacks without a token between them, beyond one for each worker
_LONGEST_WAIT_S = 60.0  # of a newcomer, for a moment at which no request runs


class Recovery:
    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        head: Coordinator | None,
        planner: Planner,
        builder: RingBuilder,
        request_queue: RequestQueue,
    ) -> None:
        self._params, self._head, self._planner = params, head, planner
        self._checkpoint, self._builder, self._request_queue = checkpoint, builder, request_queue
        self.count = 0
        self._state = ("loading", "")
        self._began = time.monotonic()
        self._has_served = False
        self._degraded_at: float | None = None  # when the loss came that is not yet made good
        self._incarnations: dict[str, int] = {}  # of the workers that the planner was last given
        self._instances: dict[str, int | None] = {}
        self._layers: dict[str, list[list[int]]] = {}
        self._newcomers_since: float | None = None
        self._preparation: Preparation | None = None
        self._positions: dict[Request, int] | None = None  # when that was ready and overdue
        self._progress: object = None
        self._fruitless = 0

    def form(self) -> None:
        """Blocks until there is a ring. What it raises ends the run."""
        if not self._has_served:
            self._gather()
        if self._builder.active_ring:
            return self._switch()
        if self._state[0] == "serving":
            self._state = ("loading", "the ring is being planned again")
        return self._form_afresh()

    def handle_failure(self, failure: RingFailure) -> None:
        """End the ring that was serving. Raises if the run is to end as well."""
        self._handle_failure(failure, serving=True)

    def alarm(self, failure: RingFailure) -> None:
        """For the port's thread, which knows first: the computing one may be deep in a batch."""
        if failure.fault not in (Fault.WORK, Fault.DEVICE):
            log.warning("%s; recovering", str(failure).removesuffix("."))
            self._mark_degraded(failure)

    def tend_newcomers(self, busy: bool) -> bool:
        """Prepare a ring with the workers that this one could not count on.

        Returns whether to `form` that ring now.
        """
        now, preparation = time.monotonic(), self._preparation
        if not preparation and not self._has_newcomers():
            self._newcomers_since = None
            return False
        self._newcomers_since = self._newcomers_since or now
        may_disturb = not busy or now - self._newcomers_since > _LONGEST_WAIT_S
        if not preparation:
            if may_disturb or not self._must_time_the_ring():
                assert self._head
                parts = self._head, self._checkpoint, self._planner, self._builder
                self._preparation = Preparation(*parts, self._fresh_terms(self._usable()))
            return False
        if not preparation.outcome.done():
            return False
        try:
            if preparation.outcome.result():
                return not busy or (may_disturb and self._requests_have_advanced())
            self._incarnations = dict(preparation.incarnations)
        except RingFailure as failure:
            self._turn_away(preparation.incarnations, failure)
        self._end_preparation()
        return False

    def status(self) -> RingStatus:
        """For any thread."""
        (state, reason), builder = self._state, self._builder
        plan, links, members = builder.plan, builder.link_codecs.links, self._members()
        ring = plan.members if plan and state != "broken" else (builder.own_address,)
        layers = self._layers | (_layers_of(plan) if plan else {})

        def describe(address: str) -> MemberStatus:
            rank, member = ring.index(address) if address in ring else None, members.get(address)
            place, why = "in_ring", ""
            if member and (rank is None or not member.present):
                place = "spare" if member.present else "lost" if member.incarnation else "awaited"
                rank, why = None, "" if member.usable else member.busy or member.problem
                if (
                    member.usable
                    and self._preparation
                    and self._incarnations.get(address) != member.incarnation
                ):
                    why = "it is being made ready to join"
            datatype = links[rank].entry if rank is not None and len(links) == len(ring) else ""
            return MemberStatus(
                address=address,
                state=place,
                rank=rank,
                layers=layers.get(address, []),
                datatype=datatype,
                reason=why,
            )

        listed = (address for address, one in members.items() if one.is_listed)
        described = tuple(map(describe, dict.fromkeys([*ring, *listed])))
        return RingStatus(state=state, reason=reason, recoveries=self.count, members=described)

    def _switch(self) -> None:
        """To the ring that has been prepared. The present one stays if a worker has gone since."""
        preparation = self._preparation
        assert preparation
        self._end_preparation()
        self._ping_all()
        if not (
            self._builder.is_whole and preparation.incarnations.items() <= self._usable().items()
        ):
            return
        self._incarnations, self._state = (
            dict(preparation.incarnations),
            ("loading", "the ring is changing"),
        )
        try:
            self._serve(self._builder.form(self._incarnations, preparation.outcome.result()))
        except RingFailure as failure:
            self._handle_failure(failure, serving=False)
            self._form_afresh()

    def _form_afresh(self) -> None:
        """A worker that is not ready is left to be prepared later, unless it is needed."""
        unready = self._unready()
        self._end_preparation()
        while True:
            self._ping_all()
            usable = {
                one: incarnation
                for one, incarnation in self._usable().items()
                if one not in unready
            }
            self._incarnations = self._fresh_terms(usable)
            try:
                return self._serve(self._builder.form(self._incarnations))
            except RingFailure as failure:
                self._handle_failure(failure, serving=False)
            except DoesNotFit as error:
                if not unready:
                    self._await_others(error, "too little is left to go on")
            unready = set()

    def _unready(self) -> set[str]:
        """The workers that came while the last ring served, and may lack their weights."""
        plan, preparation = self._builder.plan, self._preparation
        if not plan or (preparation and preparation.is_ready):
            return set()
        return {one for one, _ in self._usable().items() - self._incarnations.items()} - {
            *plan.members
        }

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
        """Whether those that ran at the first call have got further. So any prefill ends."""
        running = {
            request: len(request.tokens) for request in self._request_queue.scheduler.running
        }
        if self._positions is None:
            self._positions = running
        return self._positions.items().isdisjoint(running.items())

    def _turn_away(self, incarnations: Mapping[str, int], failure: RingFailure) -> None:
        """Bench a newcomer, since the ring that was to have it cannot be formed."""
        assert self._builder.plan
        if (
            incarnations.items() <= self._usable().items()
        ):  # or a loss is the cause, and has been told
            outside = [one for one in incarnations if one not in self._builder.plan.members]
            suspects = [one for one in outside if one in failure.suspects]
            suspects = suspects or [
                one for one in outside if self._incarnations.get(one) != incarnations[one]
            ]
            for address in suspects:
                self._planner.forget(address)  # it may have given up its GPU
            if suspects:
                self._quarantine([self._members()[one] for one in suspects], failure)

    def _quarantine(self, suspects: list[Member], failure: RingFailure) -> None:
        assert self._head
        quarantine = self._head.call(
            partial(self._head.membership.quarantine, suspects, str(failure))
        )
        member, seconds = self._builder.wait(quarantine, self._pause)
        why = f": {failure}" * (failure.fault == Fault.WORK or self._builder.is_whole)
        log.warning("going on without %s for at least %g s%s", member.name, seconds, why)

    def _serve(self, plan: Plan) -> None:
        layers = _layers_of(plan)
        shown = ", ".join(
            f"{address if rank else 'the head'} "
            + " and ".join(f"{first} to {end - 1}" for first, end in windows)
            for rank, (address, windows) in enumerate(layers.items())
        )
        if self._degraded_at is not None:
            self.count += 1
            log.warning(
                "recovered in %.1f s; layers: %s", time.monotonic() - self._degraded_at, shown
            )
        elif self._has_served and not layers.items() <= self._layers.items():
            log.info("the ring has changed; layers: %s", shown)
        self._layers = self._layers | layers
        self._state, self._has_served, self._degraded_at = ("serving", ""), True, None

    def _handle_failure(self, failure: RingFailure, serving: bool) -> None:
        if failure.fault == Fault.DEVICE and not (serving and self._params.on_failure == "fail"):
            self._plan_again(failure, serving)
            return
        members = self._members()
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
        gone = {
            one
            for one, incarnation in self._incarnations.items()
            if one in members and members[one].incarnation != incarnation
        }
        if gone and not failure.refusal and (is_work or gone & set(failure.suspects)):
            self._mark_degraded(failure)
        elif is_work and named and not self._has_served:
            raise failure.as_error()
        elif is_work and not suspects:
            self._await_others(failure.as_error(), "the ring cannot be formed", _RETRY_S)
        elif suspects and failure.fault != Fault.LEFT:
            self._quarantine(suspects, failure)
        self._give_up_if_fruitless(failure)

    def _plan_again(self, failure: RingFailure, serving: bool) -> None:
        """With the same members, one of which has less to offer. It has said why in its own log."""
        if failure.suspects:
            log.warning("%s; planning again", str(failure).removesuffix("."))
        if serving:
            self._mark_degraded(failure)
        self._builder.tear_down(str(failure))
        for address in failure.suspects or [self._builder.own_address]:
            self._planner.forget(address)
        self._give_up_if_fruitless(failure)

    def outgrows_gpus(self) -> bool:
        """Whether the ring has been ended, to form one whose GPUs have more room for a sequence."""
        plan, running = self._builder.plan, self._request_queue.scheduler.running
        if not (plan and plan.gpu_context):
            return False
        longest = max((len(request.tokens) for request in running), default=0)
        if longest <= plan.gpu_context:
            return False
        log.info("a sequence has come to %d tokens, so layers make room for it on the GPU", longest)
        self._planner.least_context = min(longest * 3 // 2, plan.context)
        self._builder.tear_down("")
        return True

    def _mark_degraded(self, failure: RingFailure) -> None:
        self._degraded_at = self._degraded_at or time.monotonic()
        self._state = ("recovering", str(failure))

    def _give_up_if_fruitless(self, failure: RingFailure) -> None:
        progress = self._request_queue.progress() if self._has_served else "the start"
        same = progress is not None and progress == self._progress
        self._progress, self._fruitless = progress, self._fruitless + 1 if same else 1
        if self._fruitless > _FRUITLESS + len(self._members()):
            error = RingError(f"the ring failed {self._fruitless} times in a row; last: {failure}")
            if not self._has_served:
                raise error
            self._request_queue.fail_requests(error)

    def _gather(self) -> None:
        """Wait until every worker that a flag names has answered once, and for --discover."""
        params, next_notice = self._params, self._began + 1.5
        follows = bool(self._head and self._head.preset_info.follows)
        goes_on = follows and params.on_failure != "fail"
        # Workers that served the last ring are up or lost, but those of --local start afresh.
        flag, patience = "--connect-timeout", params.connect_timeout
        if self._head and self._head.preset_info.keeps_workers:
            flag, patience = "--peer-timeout", params.peer_timeout
        if params.discover:
            log.info("looking for workers for %g s", params.discover_wait)
        while True:
            now, members = time.monotonic(), self._members().values()
            for member in members:
                failed = member.problem and (member.instance is None or params.on_failure == "fail")
                if member.named and failed and not goes_on:
                    raise RingError(member.problem)
            absent = [one for one in members if one.named and one.instance is None]
            absent = [one for one in absent if not one.problem]
            if not absent and now >= self._began + params.discover_wait * params.discover:
                break
            missing = ", ".join(f"{one.name} on {one.link}" for one in absent)
            if absent and now > self._began + patience:
                if not follows:
                    raise RingError(unanswered(missing, patience))
                self._give_up_on(absent, f"no answer within {flag} of {patience:g} s")
            elif absent and now >= next_notice:
                next_notice = now + 10
                log.info("waiting for %s", missing)
            self._pause()
        for member in (one for one in members if one.named and not one.present):
            if member.instance is None:  # the roster tells of the others
                log.warning("%s", member.problem)
            self._mark_degraded(RingFailure(member.problem, Fault.RANK))
        if params.discover and self._head:
            self._builder.wait(self._head.call(self._head.look))
            found = [one for one in self._members().values() if not one.named]
            while time.monotonic() < now + _GREETING_S and not all(one.present for one in found):
                self._pause()
            names = [one.address + f" ({one.busy})" * bool(one.busy) for one in found]
            log.info("found %s", ", ".join(names) or "no worker; later ones will be taken in")

    def _give_up_on(self, absent: list[Member], why: str) -> None:
        assert self._head
        for member in absent:
            problem = f"{member.name} is lost: {why} ({member.link})"
            self._builder.wait(
                self._head.call(partial(self._head.membership.give_up, member, problem))
            )

    def _ping_all(self) -> None:
        """Afterwards, whoever is present has answered since this began."""
        if self._head:
            self._builder.wait(self._head.call(self._head.membership.ping_all), self._pause)
            while any(one.present and one.owes for one in self._members().values()):
                self._pause()

    def _await_others(self, error: PipelineError, what: str, longest_s: float = math.inf) -> None:
        """Until there are other workers to plan with. Open requests wait a while, then fail."""
        params, began = self._params, time.monotonic()
        patience = params.peer_timeout  # time for a quick restart
        if self._degraded_at is None and not self._has_served:
            follows = self._head and self._head.preset_info.follows
            patience = (patience if follows else params.connect_timeout) * params.discover
        elif self._has_served or self._degraded_at:
            cause = self._state[1].removesuffix(".") if self._degraded_at else ""
            error = RingError(f"{what}: {error}" + f" (since {cause})" * bool(cause))
        if not patience:
            raise error
        self._builder.tear_down(str(error))
        log.warning("%s; waiting for a worker", str(error).removesuffix("."))
        while not self._has_newcomers() and time.monotonic() - began < patience + longest_s:
            if time.monotonic() - began > patience or self._state[0] == "broken":
                if not self._has_served:
                    raise error
                if self._state[0] != "broken":
                    self._state = ("broken", str(error))
                self._request_queue.fail_requests(RingError(self._state[1]))
            self._request_queue.idle(_REST_S)
        if self._has_served:
            self._state = ("recovering", "")

    def _fresh_terms(self, incarnations: dict[str, int]) -> dict[str, int]:
        """These, for the planner, which first forgets the workers that have restarted."""
        for address, member in self._members().items():
            if self._instances.get(address, member.instance) != member.instance:
                self._planner.forget(address)  # it is another process now
            self._instances[address] = member.instance
        return incarnations

    def _usable(self) -> dict[str, int]:
        """At the start, a named worker that is busy is asked anyway, and its refusal is final."""
        return {
            address: one.incarnation
            for address, one in self._members().items()
            if one.usable
            or (one.present and one.named and not one.incarnation and not self._has_served)
        }

    def _has_newcomers(self) -> bool:
        return not self._usable().items() <= self._incarnations.items()

    def _members(self) -> dict[str, Member]:
        return self._head.membership.members if self._head else {}

    def _pause(self) -> None:
        self._builder.check_engine()
        time.sleep(_LOOK_EVERY_S)


def _layers_of(plan: Plan) -> dict[str, list[list[int]]]:
    return {
        address: [[window.start, window.stop] for window in assignment.windows]
        for address, assignment in zip(plan.members, plan.assignments, strict=True)
    }
