"""Turning workers that answer into a ring that can serve, and taking that ring down again."""

import logging
import secrets
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pipeline.cluster.failures import Fault, RingFailure, own_failure
from pipeline.cluster.head.coordinator import Coordinator
from pipeline.cluster.head.epoch import HeadEpoch
from pipeline.cluster.head.membership import Member
from pipeline.cluster.head.roster import Published
from pipeline.cluster.plan import DoesNotFit, Planner, Unreachable
from pipeline.cluster.protocol import Dump, RankReport, Ready, Restore, Tag, rank_name
from pipeline.cluster.rank.model_runner import ModelRunner
from pipeline.cluster.rank.pipeline_stage import PipelineStage
from pipeline.cluster.rank.rpc import RpcHandlers, answer_piece, make_report
from pipeline.cluster.transport import group_link
from pipeline.cluster.transport.link_codecs import CodecChooser, Links
from pipeline.comm import dump
from pipeline.comm.schema import Body
from pipeline.engine.request_queue import RequestQueue
from pipeline.errors import DeviceError, GroupError
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.embedding_and_lm_head import EmbeddingAndLmHead
from pipeline.model.manifest import verify_download
from pipeline.model.shard import Work
from pipeline.params import MAX_CHUNK, CommParams, ContextParams
from pipeline.placement import Assignment, Plan
from pipeline.progress import LAYERS, Progress
from pipeline.system.watchdog import Watchdog
from pipeline.trace.recorder import Recorder
from pipeline.trace.tracer import Tracer

from .link_statistics import StatisticsSource

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_CHECK_EVERY_S = 0.02


@dataclass(frozen=True)
class ActiveRing:
    """The ring that serves now: all that the head needs to send a batch round."""

    plan: Plan
    runner: ModelRunner
    stage: PipelineStage
    ends: EmbeddingAndLmHead
    logits: Callable[[Floats], Floats]  # with the head's group, if it has one
    laps: int
    # Batches that are back for another lap. They share one read of layers that come from disk.
    lapping: list[Work] = field(default_factory=list)


class Spare(Protocol):
    """Something on the head that the planner leaves room for, and that the ring can do without."""

    size: int

    def give_way(self) -> None: ...


class SpareTower(Spare, Protocol):
    gpu_size: int  # the part of its size that is reserved as a drafter's is


class RingBuilder:
    """Builds the ring: plans the split, attaches each worker, and waits until all have loaded.

    It also carries the head's calls to the ranks. Its methods block, and belong to the compute
    thread unless they say otherwise. `coordinator` is None if the head has no port. The engine's
    other parts take what they need of the head from its attributes.
    """

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        planner: Planner,
        runner: ModelRunner,
        coordinator: Coordinator | None,
        request_queue: RequestQueue,
        watchdog: Watchdog,
    ) -> None:
        self.params, self.checkpoint, self.planner = params, checkpoint, planner
        self.runner, self.coordinator = runner, coordinator
        self.request_queue, self._watchdog = request_queue, watchdog
        statistics = StatisticsSource(params, checkpoint, self._ask, self.embed, self.logits)
        self.codecs = CodecChooser(params, checkpoint.config.width, self._ask, statistics)
        self.active_ring: ActiveRing | None = None
        self.plan: Plan | None = None  # the latest, even while it is being loaded
        self.own_address = coordinator.endpoint.address_book.own_address() if coordinator else ""
        self.name = params.machine_name
        self.holdings: dict[str, Ready] = {}  # of the latest ring's members, by address
        self.has_served = False  # this ring or its last head's, so that clients may be waiting
        self.predicts = False  # whether `form` is to set `predicted`
        self.predicted: tuple[float, float] | None = None  # prefill and decode, in tokens a second
        self.spare_drafter: Spare | None = None
        self.spare_tower: SpareTower | None = None
        self._reserved = 0, 0
        self._epoch: HeadEpoch | None = None
        self._epochs = 0
        self._rpc: RpcHandlers | None = None  # the last epoch's, whose traffic counts go on
        self._ends: EmbeddingAndLmHead | None = None
        self._tracer: Tracer | None = None
        self._traces = 0  # how many earlier trace files hold a batch

    def propose(self, incarnations: Mapping[str, int], check: Callable[[], None]) -> Plan:
        """A plan for the head and, as the planner sees fit, these workers. It changes no ring.

        Any one thread may call this. Raises RingFailure or DoesNotFit.
        """
        workers = list(incarnations)
        own = self.own_address
        if self.coordinator and workers:
            own = self.coordinator.address_for(workers[0])
        labels = {address: member.label for address, member in self.members.items()}
        self.planner.labels = labels | {own: rank_name(self.name, own)}
        try:
            return self.planner.plan([own, *workers], check)
        except Unreachable as error:
            raise RingFailure(str(error), Fault.WORK, error.address) from None

    def form(self, incarnations: Mapping[str, int], plan: Plan | None = None) -> Plan:
        """Replace the ring by that of `plan`, or else of a new plan for these workers.

        `incarnations` has each worker's count of losses when it was chosen, by its address, so that
        a later loss is noticed. Raises RingFailure or DoesNotFit.
        """
        plan = plan or self._propose_with_room(incarnations)
        self.check_members(incarnations)
        self.tear_down("")
        for note in plan.notes:
            if not self.plan or note not in self.plan.notes:
                log.info("%s", note)
        if self.predicts:
            with suppress(Unreachable, DoesNotFit):  # the ring's own start reports a fault
                self.predicted = self.planner.predict(
                    plan, partial(self.check_members, incarnations)
                )
        self.plan, self.own_address = plan, plan.members[0]
        self.planner.adopt(plan)
        recorder = self._begin_trace(plan)
        if self.coordinator and len(plan.members) > 1:
            self._attach(self.coordinator, plan, incarnations)
        ends = self._load(plan.assignments[0])
        if epoch := self._epoch:
            layers = sum(len(one.layers) for one in plan.assignments[1:])
            label = f"loading on {', '.join(epoch.info.names[1:])}"
            with Progress(label, layers, LAYERS, lambda: sum(epoch.loaded.values()), is_outer=True):
                self.wait(epoch.ready)
            if epoch.rpc.group:
                self.runner.join(epoch.rpc.group, epoch.links[0])
            epoch.links = self.codecs.start(plan, epoch.links, may_wait=not self.has_served)
        self.has_served = True
        shard = self.runner.shard
        stated = {0: self.runner.ready()} | (epoch.stated if epoch else {})
        self.holdings = {plan.members[rank]: ready for rank, ready in stated.items()}
        chunk_tokens = min(MAX_CHUNK, *(ready.chunk_tokens for ready in stated.values()))
        self.plan = plan = plan._replace(chunk_tokens=chunk_tokens)
        link = epoch.stage_link if epoch and epoch.info.has_links else None
        own_dump = None
        if (folder := self.params.dump_folder) and not link:
            own_dump = dump.Dump(folder, secrets.randbits(63), 0, 1, self.params.model)
        stage = PipelineStage(self.runner, link, recorder, is_head=True, dump=own_dump)
        self.active_ring = ActiveRing(plan, self.runner, stage, ends, self.logits, shard.laps)
        return plan

    @property
    def is_whole(self) -> bool:
        """Whether there is a ring, and it has not failed."""
        return self.active_ring is not None and not (self._epoch and self._epoch.failure)

    @property
    def members(self) -> dict[str, Member]:
        """Every worker that the head knows of, by its address. Any thread may read it."""
        return self.coordinator.membership.members if self.coordinator else {}

    @property
    def links(self) -> Links:
        """What each rank sends. Empty unless a ring of several ranks serves."""
        epoch = self._epoch
        return epoch.links if epoch and self.active_ring else ()

    def publish(self) -> None:
        """Tell each worker where it stands, after a plan has been made."""
        if head := self.coordinator:
            published = Published(self.checkpoint, self.planner.left_out, self.planner.profile())
            head.call(partial(head.publish, published))

    def tear_down(self, error: str) -> None:
        """End the epoch, if there is one. Every rank keeps its weights, and no sequence."""
        epoch, self._epoch, self.active_ring = self._epoch, None, None
        self.request_queue.requeue()
        self.codecs.end()
        if epoch and self.coordinator:
            self.coordinator.call(epoch.end)
            self.wait(epoch.over, self.request_queue.raise_if_ended)
        self.end_trace(error)

    def drop_weights(self) -> None:
        self.active_ring = self._ends = None
        self.runner.unload()

    def end_trace(self, error: str) -> None:
        """Any thread may call this."""
        if self._tracer:
            self._tracer.close(error)

    def check(self) -> None:
        """Raise if the engine has ended or the ring has failed. Any thread may call this."""
        self.request_queue.raise_if_ended()
        if (epoch := self._epoch) and epoch.failure:
            raise epoch.failure

    def wait(self, future: Future[Result], check: Callable[[], None] | None = None) -> Result:
        """Wait for a future, for as long as `check`, or else `self.check`, does not raise."""
        while not wait([future], _CHECK_EVERY_S).done:
            (check or self.check)()
        return future.result()

    def set_comm(self, comm: CommParams) -> None:
        assert self.plan
        links = self.codecs.switch(self.plan, self.links, comm)
        if self._epoch:
            self._epoch.links = links

    def follow_links(self) -> bool:
        """Let `auto` take its next step, if one is due. Returns whether it chose again."""
        if not (self.plan and self._epoch and (present := self.links)):
            return False
        if self.codecs.is_fitting:
            gives_up = self.request_queue.open > 0
            self._epoch.links = self.codecs.go_on_fitting(self.plan, present, gives_up)
        else:
            self._epoch.links = self.codecs.look_again(self.plan, present)
        return self._epoch.links != present

    def skip(self, batches: list[int]) -> None:
        """Have every rank skip these batches, if it has not begun them."""
        if self.active_ring and self._epoch and self.coordinator:
            self.active_ring.stage.cancel(batches)
            self.coordinator.call(partial(self._epoch.skip, batches))

    def reports(self) -> list[Future[RankReport]]:
        ranks = self._epoch.info.ranks if self._epoch else 1
        return [self.put(rank, Tag.REPORT, Body()) for rank in range(ranks)]

    def own_failure(self, error: Exception) -> RingFailure:
        """The failure for an error in the head's own work, or in its wait for its group."""
        if isinstance(error, GroupError) and (epoch := self._epoch) and self.coordinator:
            # The epoch may know the cause already, and otherwise tells of this one.
            suspects = epoch.info.ring[error.member], self.own_address
            failure = RingFailure(str(error), Fault.LINK, *suspects)
            told = self.coordinator.call(partial(epoch.fail, failure))
            self.wait(told, self.request_queue.raise_if_ended)
            return epoch.failure or failure
        fault = Fault.DEVICE if self.runner.retreat(error) else Fault.WORK
        return own_failure(rank_name(self.name, self.own_address), error, fault)

    def check_members(self, incarnations: Mapping[str, int]) -> None:
        """As `check`, and also if one of these workers has been lost. Any thread may call this."""
        self.check()
        members = self.members
        for address, incarnation in incarnations.items():
            if not (member := members.get(address)) or member.incarnation != incarnation:
                problem = member.problem if member else f"{address} is lost"
                raise RingFailure(problem, Fault.RANK, address)

    def next_epoch(self) -> int:
        """A new epoch's number. A worker refuses an epoch that is not later than its last."""
        self._epochs += 1
        return self._epochs

    def _propose_with_room(self, incarnations: Mapping[str, int]) -> Plan:
        """What is spare gives way if only then the model fits, or need not be read from disk.

        The draft layer goes before the vision tower, since it changes no reply.
        """
        propose = partial(self.propose, incarnations, partial(self.check_members, incarnations))
        if not (spares := [one for one in (self.spare_drafter, self.spare_tower) if one]):
            return propose()
        plans: dict[int, Plan] = {}

        def propose_without(option: int) -> Plan:
            plans.clear()  # the planner goes by its latest
            self._reserve(without=options[option])
            try:
                plans[option] = propose()
            finally:
                self._reserve()
            return plans[option]

        options = [one for n in range(len(spares) + 1) for one in combinations(spares, n)]
        best = options[chosen := first_that_fits(len(options), propose_without)]
        self._reserved = self._reserve(without=best)
        for spare in best:
            spare.give_way()
        self.spare_drafter = None if self.spare_drafter in best else self.spare_drafter
        self.spare_tower = None if self.spare_tower in best else self.spare_tower
        return plans[chosen] if chosen in plans else propose()

    def reserve(self, draft: int, other: int) -> None:
        """As Planner.reserve. The sizes include those of what is spare."""
        self._reserved = draft, other
        self._reserve()

    def _reserve(self, without: Collection[Spare] = ()) -> tuple[int, int]:
        draft, other = self._reserved
        if self.spare_drafter and self.spare_drafter in without:
            draft -= self.spare_drafter.size
        if (tower := self.spare_tower) and tower in without:
            draft, other = draft - tower.gpu_size, other - tower.size + tower.gpu_size
        self.planner.reserve(draft, other)
        return draft, other

    def embed(self, tokens: Sequence[int]) -> Floats:
        assert self._ends
        return self._ends.embed(tokens)

    def _attach(self, head: Coordinator, plan: Plan, incarnations: Mapping[str, int]) -> None:
        """Begin the epoch, wait for its links, and start sending each worker its weights."""

        def begin() -> HeadEpoch:
            self.check_members(incarnations)  # on the reactor thread, so no loss can fall between
            return head.begin_epoch(spec, plan.members[1:], self._tracer, self._rpc)

        spec = head.make_epoch_spec(self.checkpoint, self.codecs, plan, self.next_epoch())
        self._epoch = epoch = self.wait(head.call(begin))
        self._rpc = epoch.rpc
        self.wait(epoch.linked)
        if plan.assignments[0].share:
            self._join_group(head, epoch)
        for rank, assignment in enumerate(plan.assignments[1:], start=1):
            send = partial(head.send_weights, self.checkpoint, epoch, rank, assignment)
            threading.Thread(target=send, name="supply", daemon=True).start()

    def _join_group(self, head: Coordinator, epoch: HeadEpoch) -> None:
        info = epoch.info
        try:
            packs = self.runner.packs(info.assignment)
            group = group_link.join(head.endpoint, info, epoch.own_link, None, packs, self.check)
        except GroupError as error:
            raise RingFailure(str(error), Fault.WORK, info.ring[error.member]) from None
        except DeviceError as error:
            raise self.own_failure(error) from error
        epoch.rpc.group = group

    def logits(self, x: Floats) -> Floats:
        assert self._ends
        leader = self.runner.leader
        return leader.logits(self._ends, x) if leader else self._ends.logits(x)

    def _load(self, assignment: Assignment) -> EmbeddingAndLmHead:
        """Load the head's own layers, unless it has them, with the embedding and the LM head."""
        checkpoint, runner = self.checkpoint, self.runner
        if self._ends and runner.assignment == assignment:
            runner.forget_all()
            return self._ends
        self._ends = None
        try:
            names = checkpoint.end_tensors() + checkpoint.layer_tensors(assignment.layers)
            checkpoint.fetch(names)
            verify_download(checkpoint, names)
            runner.load(self.params, checkpoint, runner.model_hash, assignment, self.check)
            self._ends = runner.shard.load_ends()
        except Exception as error:
            self.check()  # if this raises, that is what ended the load
            raise self.own_failure(error) from error
        return self._ends

    def _begin_trace(self, plan: Plan) -> Recorder:
        """Each ring has its own trace file, since a rank's number and layers hold for it alone."""
        if not (path := self.params.trace):
            return Recorder()
        if self._tracer and self._tracer.has_batches:
            self._traces += 1
        if self._traces:
            path = str(Path(path).with_stem(f"{Path(path).stem}.epoch{self._traces + 1}"))
        windows = [assignment.windows for assignment in plan.assignments]
        self._tracer = Tracer(path, self.params.model, windows, plan.members, self._traces > 0)
        self._tracer.start()
        return self._tracer.recorder

    def _ask(self, rank: int, tag: Tag, question: Body) -> Any:
        return self.wait(self.put(rank, tag, question))

    def put(self, rank: int, tag: Tag, question: Body) -> Future[Any]:
        """Call a rank with one of the RPCS. If the ring changes first, the answer raises."""
        assert self._ends
        answer: Future[Any] = Future()
        epoch = self._epoch
        if not epoch or not self.coordinator:  # a ring of one has no links to be asked about
            if isinstance(question, Dump | Restore):
                answer.set_result(answer_piece(question, self.runner))
            else:
                answer.set_result(make_report(0, self.runner))
        elif rank:
            self.coordinator.call(partial(epoch.ask, rank, tag, question, answer))
        else:
            try:
                with self._watchdog.step(self.params.peer_timeout):
                    own = epoch.rpc.answer(tag, question, self.runner, self.check, self.logits)
                answer.set_result(own)
            except GroupError as error:
                answer.set_exception(self.own_failure(error))
        return answer


def first_that_fits(options: int, propose: Callable[[int], Plan]) -> int:
    """The first option whose plan reads nothing from disk, or else the first that has a plan."""
    fitting: list[int] = []
    for option in range(options):
        try:
            plan = propose(option)
        except DoesNotFit:
            if not fitting and option == options - 1:
                raise
            continue
        budgets = ((one.weight_budget, one.expert_budget) for one in plan.assignments)
        if all(pair == (None, None) for pair in budgets):
            return option
        fitting.append(option)
    return fitting[0]
