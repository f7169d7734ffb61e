"""From members that answer to a ring that is ready: plan, attach, supply, load, choose codecs.

All of it blocks, on the head's computing thread.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..batch import Batch
from ..cluster.duties import Duties
from ..cluster.epoch import Epoch
from ..cluster.head import Head
from ..cluster.holding import Holding
from ..cluster.hop import Hop
from ..cluster.invitation import address_for, entries_for, make_offer, provide
from ..cluster.keeper import Keeper
from ..cluster.plan import Planner, Unreachable
from ..cluster.protocol import Tag, rank_name
from ..cluster.report import make_report
from ..cluster.setback import Fault, Setback, own_failure
from ..cluster.skips import Skips
from ..cluster.steering import Steering
from ..kernels.interface import Floats
from ..model.checkpoint import Checkpoint
from ..model.ends import Ends
from ..model.manifest import verify_download
from ..params import MAX_CHUNK, CommParams, ContextParams
from ..placement import Assignment, Plan
from ..system.watchdog import Watchdog
from ..trace.recorder import Recorder
from ..trace.tracer import Tracer
from .desk import Desk

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_CHECK_EVERY_S = 0.02


@dataclass(frozen=True)
class Formation:
    """What a batch needs on its way round."""

    plan: Plan
    holding: Holding
    ends: Ends
    hop: Hop | None  # a ring of one has none
    recorder: Recorder
    laps: int
    skips: Skips  # the head's own, for a batch's later laps
    # Back for another lap. Together they take one read of layers that come from disk.
    lapping: list[tuple[Batch, Floats]] = field(default_factory=list)


class Former:
    """`deliver` and `alarm` are as for an Epoch."""

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        planner: Planner,
        keeper: Keeper,
        head: Head | None,
        desk: Desk,
        watchdog: Watchdog,
        deliver: Callable[[Hop, list[bytes]], None],
        alarm: Callable[[Setback], None],
    ) -> None:
        self._params, self._checkpoint, self._planner = params, checkpoint, planner
        self._keeper, self._head = keeper, head
        self.check_engine, self._deliver, self._alarm = desk.raise_if_ended, deliver, alarm
        self._desk, self._watchdog = desk, watchdog
        self.steering = Steering(self._ask, checkpoint.config.hidden)
        self.formation: Formation | None = None
        self.plan: Plan | None = None  # the latest, even while it is being loaded
        self.own_address = head.port.neighbourhood.own_address() if head else ""
        self._comm, self._switched = params.comm, False
        self._terms: Mapping[str, int] = {}
        self._epoch: Epoch | None = None
        self._epochs = 0
        self._duties: Duties | None = None
        self._ends: tuple[Holding, Ends] | None = None
        self._tracer: Tracer | None = None
        self._traces = 0  # that hold a batch

    def propose(self, terms: Mapping[str, int], check: Callable[[], None]) -> Plan:
        """A plan for the head and, as the planner sees fit, these workers. It changes no ring.

        Any one thread may call this. Raises Setback or DoesNotFit.
        """
        workers = list(terms)
        own = address_for(self._head, workers[0]) if self._head and workers else self.own_address
        try:
            return self._planner.plan([own, *workers], check)
        except Unreachable as error:
            raise Setback(str(error), Fault.WORK, error.address) from None

    def form(self, terms: Mapping[str, int], plan: Plan | None = None) -> Plan:
        """Replace the ring by that of `plan`, or else of a new plan for these workers.

        `terms` has the term of each as it was planned with. Raises Setback or DoesNotFit.
        """
        self._terms = terms
        plan = plan or self.propose(terms, partial(self.check_members, terms))
        self.check_members(terms)
        self.disband("")
        for note in plan.notes:
            if not self.plan or note not in self.plan.notes:
                log.info("%s", note)
        self.plan, self.own_address = plan, plan.members[0]
        self._planner.adopt(plan)
        recorder = self._begin_trace(plan)
        if self._head and len(plan.members) > 1:
            self._attach(self._head, plan)
        holding, ends = self._load(plan.assignments[0])
        if epoch := self._epoch:
            self.wait(epoch.ready)
            self.steering.start(plan, epoch.links)
            if self._switched:
                self.set_comm(self._comm)
        chunk_tokens = min(holding.chunk_tokens, epoch.chunk_tokens if epoch else MAX_CHUNK)
        self.plan = plan = plan._replace(chunk_tokens=chunk_tokens)
        hop, laps = epoch.hop if epoch else None, len(plan.assignments[0].windows)
        self.formation = Formation(plan, holding, ends, hop, recorder, laps, Skips(recorder))
        return plan

    @property
    def is_whole(self) -> bool:
        return self.formation is not None and not (self._epoch and self._epoch.failure)

    @property
    def comm(self) -> CommParams:
        """The head's options for the wire, as they were last set."""
        return self._comm

    def disband(self, error: str) -> None:
        """End the epoch, if there is one. Every rank keeps its weights, and no sequence."""
        epoch, self._epoch, self.formation = self._epoch, None, None
        self._desk.scheduler.reset()
        if epoch and self._head:
            self._head.call(epoch.end)
            self.wait(epoch.over, self.check_engine)
        self.steering.stop()
        self.end_trace(error)

    def drop_weights(self) -> None:
        self.formation = self._ends = None
        self._keeper.drop()

    def end_trace(self, error: str) -> None:
        """Any thread may call this."""
        if self._tracer:
            self._tracer.close(error)

    def check(self) -> None:
        """Raise whatever has befallen the ring. Any thread may call this."""
        self.check_engine()
        if (epoch := self._epoch) and epoch.failure:
            raise epoch.failure

    def wait(self, future: Future[Result], check: Callable[[], None] | None = None) -> Result:
        while not wait([future], _CHECK_EVERY_S).done:
            (check or self.check)()
        return future.result()

    def set_comm(self, comm: CommParams) -> None:
        if self._epoch:
            self.steering.switch(comm, entries_for(self._params, comm, self._epoch.seat.ring))
        self._comm, self._switched = comm, True

    def skip(self, batches: list[int]) -> None:
        """Have every rank pass over these, if it has not begun them."""
        if self.formation and self._epoch and self._head:
            self.formation.skips.add(batches)
            self._head.call(partial(self._epoch.skip, batches))

    def reports(self) -> list[Future[dict[str, Any]]]:
        ranks = self._epoch.seat.ranks if self._epoch else 1
        return [self.put(rank, Tag.REPORT, {}) for rank in range(ranks)]

    def own_failure(self, error: Exception) -> Setback:
        fault = Fault.DEVICE if self._keeper.retreat(error) else Fault.WORK
        return own_failure(rank_name(0, self.own_address), error, fault)

    def check_members(self, terms: Mapping[str, int]) -> None:
        """As `check`, and also if one of these workers has been lost. Any thread may call this."""
        self.check()
        members = self._head.roster.members if self._head else {}
        for address, term in terms.items():
            if not (member := members.get(address)) or member.term != term:
                problem = member.problem if member else f"{address} is lost"
                raise Setback(problem, Fault.RANK, address)

    def next_epoch(self) -> int:
        """Its number. A worker takes an attach only if that is later than its last."""
        self._epochs += 1
        return self._epochs

    def _attach(self, head: Head, plan: Plan) -> None:
        def begin() -> Epoch:
            self.check_members(self._terms)  # on this thread, so that no loss can fall between
            members = [head.roster.members[address] for address in plan.members[1:]]
            head.epoch = Epoch(
                head.port, offer, members, self._deliver, self._alarm, self._tracer, self._duties
            )
            return head.epoch

        offer = make_offer(head, self._checkpoint, self._comm, plan, self.next_epoch())
        self._epoch = epoch = self.wait(head.call(begin))
        self._duties = epoch.duties
        self.wait(epoch.linked)
        for rank in range(1, len(plan.members)):
            work = partial(provide, head, self._checkpoint, epoch, rank, plan.assignments[rank])
            threading.Thread(target=work, name="supply", daemon=True).start()

    def _load(self, assignment: Assignment) -> tuple[Holding, Ends]:
        checkpoint, keeper = self._checkpoint, self._keeper
        if self._ends and self._ends[0].assignment == assignment:
            keeper.forget_all()
            return self._ends
        self._ends = None
        try:
            names = checkpoint.end_tensors() + checkpoint.layer_tensors(assignment.layers)
            checkpoint.fetch(names)
            verify_download(checkpoint, names)
            holding = keeper.hold(self._params, checkpoint, "", assignment, self.check)
            self._ends = holding, holding.share.load_ends()
        except Exception as error:
            self.check()  # which is what ended the load, if it raises
            raise self.own_failure(error) from error
        return self._ends

    def _begin_trace(self, plan: Plan) -> Recorder:
        """Each ring has its own file, since a rank's number and layers hold for one alone."""
        if not (path := self._params.trace):
            return Recorder()
        self._traces += bool(self._tracer and self._tracer.has_batches)
        if self._traces:
            path = str(Path(path).with_stem(f"{Path(path).stem}.epoch{self._traces + 1}"))
        windows = [assignment.windows for assignment in plan.assignments]
        self._tracer = Tracer(path, self._params.model, windows, plan.members, self._traces > 0)
        self._tracer.start()
        return self._tracer.recorder

    def _ask(self, rank: int, tag: Tag, meta: dict[str, Any]) -> dict[str, Any]:
        return self.wait(self.put(rank, tag, meta))

    def put(self, rank: int, tag: Tag, meta: dict[str, Any]) -> Future[dict[str, Any]]:
        """One of the QUESTIONS. If the ring changes before the answer, that raises a Setback."""
        assert self._ends
        answer: Future[dict[str, Any]] = Future()
        (holding, ends), epoch, idle_rss = self._ends, self._epoch, self._keeper.idle_rss
        if not epoch or not self._head:  # a ring of one has no link, and is asked for nothing else
            answer.set_result(asdict(make_report(0, holding, idle_rss)))
        elif rank:
            self._head.call(partial(epoch.ask, rank, tag, meta, answer))
        else:
            with self._watchdog.step(self._params.peer_timeout):
                own = epoch.duties.answer(tag, meta, holding, idle_rss, self.check, ends.logits)
            answer.set_result(own)
        return answer
