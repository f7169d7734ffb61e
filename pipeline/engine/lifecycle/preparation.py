"""Getting the next ring ready while the present one serves.

Whatever could keep a new worker out is tried here: the plan, its options, its links, the transfer
of its weights, their load and a few tokens. So one that cannot serve costs the ring nothing.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from itertools import pairwise
from typing import TypeVar

from msgspec.structs import replace

from pipeline.cluster.failures import Fault, RingFailure, reason_of
from pipeline.cluster.head.epoch import Preload
from pipeline.cluster.protocol import Description, LinkRequest, PlanTag, Refused, Tag
from pipeline.cluster.weights.sender import WeightsRefused
from pipeline.comm.calls import Call
from pipeline.comm.schema import Body
from pipeline.comm.wire import Message
from pipeline.errors import RingError
from pipeline.placement import Assignment, Plan

from .builder import RingBuilder

log = logging.getLogger(__name__)
Result = TypeVar("Result")


class Preparation:
    """One attempt to get ready a ring of the workers in `incarnations`, on threads of its own.

    `outcome` gives the plan, or None if the present ring is as good, or raises a RingFailure. The
    planner is in use until then, or until `end` returns.
    """

    def __init__(self, builder: RingBuilder, incarnations: Mapping[str, int]) -> None:
        assert builder.plan
        assert builder.coordinator
        self.incarnations = incarnations
        self._builder, self._present = builder, builder.plan
        self._coordinator, self._checkpoint = builder.coordinator, builder.checkpoint
        self._epoch, self._number = self._coordinator.epoch, builder.next_epoch()
        self._preload: Preload | None = None
        self._planned, self._ended = threading.Event(), False
        self.outcome = _in_thread(self._run)

    @property
    def is_ready(self) -> bool:
        return self.outcome.done() and not self.outcome.exception()

    def end(self) -> None:
        """Stop what is under way. What has been sent or loaded stays."""
        self._ended = True
        self._coordinator.call(self._coordinator.end_preload)
        self._planned.wait()

    def _run(self) -> Plan | None:
        try:
            plan = self._builder.propose(self.incarnations, self._check)
        finally:
            self._planned.set()
        present = self._present  # the head's address depends on the workers, so is not compared
        if (plan.members[1:], plan.assignments) == (present.members[1:], present.assignments):
            return None
        self._prepare(plan)
        return plan

    def _prepare(self, plan: Plan) -> None:
        planned = dict(zip(plan.members[1:], plan.assignments[1:], strict=True))
        held = dict(zip(self._present.members[1:], self._present.assignments[1:], strict=True))
        joining = {address: planned[address] for address in planned if address not in held}
        preload = self._attach(plan, list(joining))
        self._try_links(plan)
        can_load = self._who_can_load(joining)
        jobs = [partial(self._fetch, plan.assignments[0])]
        for address, assignment in planned.items():
            if address in joining:
                jobs.append(partial(self._join, preload, address, assignment, address in can_load))
            elif not _holds(held[address], assignment):
                jobs.append(partial(self._top_up, address, assignment))
        for future in wait([*map(_in_thread, jobs)], return_when=FIRST_EXCEPTION).done:
            future.result()  # after a failure, the others stop at their next check

    def _attach(self, plan: Plan, joining: list[str]) -> Preload:
        """Attach the joining workers, so that each can refuse the ring's options and codecs."""
        head, links = self._coordinator, self._builder.links
        spec = head.make_epoch_spec(self._checkpoint, self._builder.codecs, plan, self._number)
        ranks = zip(self._present.members, links, strict=False)
        own = {address: link.datatype for address, link in ranks if link.own}
        attaches = {}
        for address in joining:
            attach = spec.attaches[plan.members.index(address) - 1]
            before = attach.info.previous_rank
            receives = own.get(plan.members[before], spec.links[before].datatype)
            member = self._builder.members[address]
            attaches[member] = replace(attach, receives=receives)

        def begin() -> Preload:
            self._check()
            return head.begin_preload(attaches)

        self._preload = preload = self._wait(head.call(begin))
        for accepted in preload.accepted.values():
            self._wait(accepted)
        return preload

    def _try_links(self, plan: Plan) -> None:
        """Try each new link that leaves a worker. The head is known to reach them all."""
        known = _links_of(self._present)
        for sender, receiver in _links_of(plan):
            if (sender, receiver) not in known:
                if receiver:
                    self._ask(receiver, PlanTag.EXPECT, LinkRequest(sender))
                to = receiver or self._coordinator.address_for(sender)
                self._ask(sender, PlanTag.TIME_LINK, LinkRequest(to))

    def _who_can_load(self, joining: Mapping[str, Assignment]) -> set[str]:
        """The workers that can load now. Others share their memory with the present ring."""
        taken, can_load = Counter[str](), set()
        for address, assignment in joining.items():
            machine = self._ask(address, PlanTag.DESCRIBE, Body()).read(Description)
            pools = machine.device_pool or machine.pools
            size = self._builder.planner.size_of(assignment)
            if all(taken[name] + size <= free for name, free in pools.items()):
                taken.update(dict.fromkeys(pools, size))
                can_load.add(address)
        return can_load

    def _fetch(self, assignment: Assignment) -> None:
        for name in self._checkpoint.layer_tensors(assignment.layers):
            self._check()
            self._checkpoint.fetch([name])

    def _join(self, preload: Preload, address: str, assignment: Assignment, load: bool) -> None:
        model_hash = self._send(address, assignment, preload.accepted[address].result())
        if load:
            member = self._builder.members[address]
            self._coordinator.call(partial(preload.load, member, model_hash))
            self._wait(preload.ready[address])

    def _top_up(self, address: str, assignment: Assignment) -> None:
        """Send a worker that serves the layers that will be new to it."""
        strict = bool(self._epoch and self._present.members.index(address) in self._epoch.strict)
        try:
            self._send(address, assignment, strict)
        except RingFailure as failure:
            cause = failure.__cause__
            if not (isinstance(cause, WeightsRefused) and cause.fits_alone):
                raise  # otherwise there will be room once it has unloaded its present layers

    def _send(self, address: str, assignment: Assignment, strict: bool) -> str:
        head, name = self._coordinator, self._builder.members[address].label
        return head.send_layers(self._checkpoint, address, name, assignment, strict, self._check)

    def _ask(self, address: str, tag: PlanTag, question: Body) -> Message:
        endpoint = self._coordinator.endpoint
        name = self._builder.members[address].label
        dial, timeout = endpoint.address_book.dial(address), endpoint.params.peer_timeout
        with Call(dial, endpoint.key, timeout, self._check, keep_alive=True, name=name) as call:
            answer = call.ask(tag, question)
        if answer.tag == Tag.REFUSED:
            raise RingFailure(f"{name}: {answer.read(Refused).reason}", Fault.WORK, address)
        return answer

    def _wait(self, future: Future[Result]) -> Result:
        return self._builder.wait(future, self._check)

    def _check(self) -> None:
        if self._ended:
            raise RingError("the next ring is no longer being prepared")
        self._builder.check_members(self.incarnations)
        if self._preload and self._preload.failure:
            raise self._preload.failure


def _links_of(plan: Plan) -> list[tuple[str, str]]:
    """Those that leave a worker, where "" is the head. The planner has tried those in a group."""
    return list(pairwise([*(plan.members[rank] for rank in plan.leaders[1:]), ""]))


def _holds(present: Assignment, wanted: Assignment) -> bool:
    same = (present.share, present.shares_output) == (wanted.share, wanted.shares_output)
    return (
        same
        and present.output_cut == wanted.output_cut
        and set(wanted.layers) <= set(present.layers)
    )


def _in_thread(job: Callable[[], Result]) -> Future[Result]:
    """Run a job on a daemon thread, since a download must not hold up the exit.

    Whatever the job raises, the future raises a RingFailure.
    """

    def run() -> None:
        try:
            future.set_result(job())
        except RingFailure as failure:
            future.set_exception(failure)
        except Exception as error:
            log.debug("the next ring cannot be prepared", exc_info=True)
            future.set_exception(RingFailure(reason_of(error), Fault.WORK))

    future: Future[Result] = Future()
    threading.Thread(target=run, name="prepare", daemon=True).start()
    return future
