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

from pipeline.batch import Batch
from pipeline.cluster.failures import Fault, RingFailure, own_failure
from pipeline.cluster.head.attach import address_for, entries_for, make_epoch_spec, send_weights
from pipeline.cluster.head.coordinator import Coordinator
from pipeline.cluster.head.epoch import HeadEpoch
from pipeline.cluster.plan import Planner, Unreachable
from pipeline.cluster.protocol import Tag, rank_name
from pipeline.cluster.rank.cancelled import CancelledBatches
from pipeline.cluster.rank.model_runner import ModelRunner
from pipeline.cluster.rank.report import make_report
from pipeline.cluster.rank.rpc import RpcHandlers
from pipeline.cluster.rank.runner_cache import RunnerCache
from pipeline.cluster.transport.link_codecs import LinkCodecs
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.engine.request_queue import RequestQueue
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.embedding_and_lm_head import EmbeddingAndLmHead
from pipeline.model.manifest import verify_download
from pipeline.params import MAX_CHUNK, CommParams, ContextParams
from pipeline.placement import Assignment, Plan
from pipeline.system.watchdog import Watchdog
from pipeline.trace.recorder import Recorder
from pipeline.trace.tracer import Tracer

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_CHECK_EVERY_S = 0.02


@dataclass(frozen=True)
class ActiveRing:
    """What a batch needs on its way round."""

    plan: Plan
    runner: ModelRunner
    ends: EmbeddingAndLmHead
    stage_link: StageLink | None  # a ring of one has none
    recorder: Recorder
    laps: int
    cancelled: CancelledBatches  # the head's own, for a batch's later laps
    # Back for another lap. Together they take one read of layers that come from disk.
    lapping: list[tuple[Batch, Floats]] = field(default_factory=list)


class RingBuilder:
    """`deliver` and `alarm` are as for an HeadEpoch."""

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        planner: Planner,
        runner_cache: RunnerCache,
        head: Coordinator | None,
        request_queue: RequestQueue,
        watchdog: Watchdog,
        deliver: Callable[[StageLink, list[bytes]], None],
        alarm: Callable[[RingFailure], None],
    ) -> None:
        self._params, self._checkpoint, self._planner = params, checkpoint, planner
        self._runner_cache, self._head = runner_cache, head
        self.check_engine, self._deliver, self._alarm = request_queue.raise_if_ended, deliver, alarm
        self._request_queue, self._watchdog = request_queue, watchdog
        self.link_codecs = LinkCodecs(self._ask, checkpoint.config.hidden)
        self.active_ring: ActiveRing | None = None
        self.plan: Plan | None = None  # the latest, even while it is being loaded
        self.own_address = head.endpoint.address_book.own_address() if head else ""
        self._comm, self._switched = params.comm, False
        self._incarnations: Mapping[str, int] = {}
        self._epoch: HeadEpoch | None = None
        self._epochs = 0
        self._rpc: RpcHandlers | None = None
        self._ends: tuple[ModelRunner, EmbeddingAndLmHead] | None = None
        self._tracer: Tracer | None = None
        self._traces = 0  # that hold a batch

    def propose(self, incarnations: Mapping[str, int], check: Callable[[], None]) -> Plan:
        """A plan for the head and, as the planner sees fit, these workers. It changes no ring.

        Any one thread may call this. Raises RingFailure or DoesNotFit.
        """
        workers = list(incarnations)
        own = address_for(self._head, workers[0]) if self._head and workers else self.own_address
        try:
            return self._planner.plan([own, *workers], check)
        except Unreachable as error:
            raise RingFailure(str(error), Fault.WORK, error.address) from None

    def form(self, incarnations: Mapping[str, int], plan: Plan | None = None) -> Plan:
        """Replace the ring by that of `plan`, or else of a new plan for these workers.

        `incarnations` are those that were planned with. Raises RingFailure or DoesNotFit.
        """
        self._incarnations = incarnations
        plan = plan or self.propose(incarnations, partial(self.check_members, incarnations))
        self.check_members(incarnations)
        self.tear_down("")
        for note in plan.notes:
            if not self.plan or note not in self.plan.notes:
                log.info("%s", note)
        self.plan, self.own_address = plan, plan.members[0]
        self._planner.adopt(plan)
        recorder = self._begin_trace(plan)
        if self._head and len(plan.members) > 1:
            self._attach(self._head, plan)
        runner, ends = self._load(plan.assignments[0])
        if epoch := self._epoch:
            self.wait(epoch.ready)
            self.link_codecs.start(plan, epoch.links)
            if self._switched:
                self.set_comm(self._comm)
        chunk_tokens = min(runner.chunk_tokens, epoch.chunk_tokens if epoch else MAX_CHUNK)
        self.plan = plan = plan._replace(chunk_tokens=chunk_tokens)
        stage_link, laps = epoch.stage_link if epoch else None, len(plan.assignments[0].windows)
        self.active_ring = ActiveRing(
            plan, runner, ends, stage_link, recorder, laps, CancelledBatches(recorder)
        )
        return plan

    @property
    def is_whole(self) -> bool:
        return self.active_ring is not None and not (self._epoch and self._epoch.failure)

    @property
    def comm(self) -> CommParams:
        """The head's options for the wire, as they were last set."""
        return self._comm

    def tear_down(self, error: str) -> None:
        """End the epoch, if there is one. Every rank keeps its weights, and no sequence."""
        epoch, self._epoch, self.active_ring = self._epoch, None, None
        self._request_queue.scheduler.reset()
        if epoch and self._head:
            self._head.call(epoch.end)
            self.wait(epoch.over, self.check_engine)
        self.link_codecs.stop()
        self.end_trace(error)

    def drop_weights(self) -> None:
        self.active_ring = self._ends = None
        self._runner_cache.drop()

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
            self.link_codecs.switch(comm, entries_for(self._params, comm, self._epoch.info.ring))
        self._comm, self._switched = comm, True

    def skip(self, batches: list[int]) -> None:
        """Have every rank pass over these, if it has not begun them."""
        if self.active_ring and self._epoch and self._head:
            self.active_ring.cancelled.add(batches)
            self._head.call(partial(self._epoch.skip, batches))

    def reports(self) -> list[Future[dict[str, Any]]]:
        ranks = self._epoch.info.ranks if self._epoch else 1
        return [self.put(rank, Tag.REPORT, {}) for rank in range(ranks)]

    def own_failure(self, error: Exception) -> RingFailure:
        fault = Fault.DEVICE if self._runner_cache.retreat(error) else Fault.WORK
        return own_failure(rank_name(0, self.own_address), error, fault)

    def check_members(self, incarnations: Mapping[str, int]) -> None:
        """As `check`, and also if one of these workers has been lost. Any thread may call this."""
        self.check()
        members = self._head.membership.members if self._head else {}
        for address, incarnation in incarnations.items():
            if not (member := members.get(address)) or member.incarnation != incarnation:
                problem = member.problem if member else f"{address} is lost"
                raise RingFailure(problem, Fault.RANK, address)

    def next_epoch(self) -> int:
        """Its number. A worker takes an attach only if that is later than its last."""
        self._epochs += 1
        return self._epochs

    def _attach(self, head: Coordinator, plan: Plan) -> None:
        def begin() -> HeadEpoch:
            self.check_members(
                self._incarnations
            )  # on this thread, so that no loss can fall between
            members = [head.membership.members[address] for address in plan.members[1:]]
            head.epoch = HeadEpoch(
                head.endpoint, spec, members, self._deliver, self._alarm, self._tracer, self._rpc
            )
            return head.epoch

        spec = make_epoch_spec(head, self._checkpoint, self._comm, plan, self.next_epoch())
        self._epoch = epoch = self.wait(head.call(begin))
        self._rpc = epoch.rpc
        self.wait(epoch.linked)
        for rank in range(1, len(plan.members)):
            work = partial(
                send_weights, head, self._checkpoint, epoch, rank, plan.assignments[rank]
            )
            threading.Thread(target=work, name="supply", daemon=True).start()

    def _load(self, assignment: Assignment) -> tuple[ModelRunner, EmbeddingAndLmHead]:
        checkpoint, runner_cache = self._checkpoint, self._runner_cache
        if self._ends and self._ends[0].assignment == assignment:
            runner_cache.forget_all()
            return self._ends
        self._ends = None
        try:
            names = checkpoint.end_tensors() + checkpoint.layer_tensors(assignment.layers)
            checkpoint.fetch(names)
            verify_download(checkpoint, names)
            runner = runner_cache.hold(self._params, checkpoint, "", assignment, self.check)
            self._ends = runner, runner.shard.load_ends()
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
        """One of the RPC_TAGS. If the ring changes before the answer, that raises a RingFailure."""
        assert self._ends
        answer: Future[dict[str, Any]] = Future()
        (runner, ends), epoch, idle_rss = self._ends, self._epoch, self._runner_cache.idle_rss
        if not epoch or not self._head:  # a ring of one has no link, and is asked for nothing else
            answer.set_result(asdict(make_report(0, runner, idle_rss)))
        elif rank:
            self._head.call(partial(epoch.ask, rank, tag, meta, answer))
        else:
            with self._watchdog.step(self._params.peer_timeout):
                own = epoch.rpc.answer(tag, meta, runner, idle_rss, self.check, ends.logits)
            answer.set_result(own)
        return answer
