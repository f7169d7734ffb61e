"""A worker's part in one epoch, from PIPELINE_ATTACH to the next one or to DETACH."""

import logging
import selectors
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pipeline import progress
from pipeline.cluster.failures import Fault, RingFailure, reason_of
from pipeline.cluster.protocol import (
    RPCS,
    Attach,
    Detach,
    Failed,
    Link,
    LinkCodec,
    Load,
    Loading,
    Skip,
    Tag,
    TraceRequest,
)
from pipeline.cluster.rank import trace_sync
from pipeline.cluster.rank.compute_thread import JobQueue
from pipeline.cluster.rank.model_runner import ModelRunner
from pipeline.cluster.rank.pipeline_stage import PipelineStage
from pipeline.cluster.rank.rpc import RpcHandlers
from pipeline.cluster.rank.tensor_parallel import Follower
from pipeline.cluster.transport import group_link
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.transport.heartbeat import Heartbeat
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.cluster.weights.receiver import WeightReceiver
from pipeline.comm.codecs.datatypes import EXACT
from pipeline.comm.reactor import Event, PeerId, Received, Unparsed
from pipeline.comm.schema import Body
from pipeline.comm.wire import Message
from pipeline.errors import DeviceError, GroupError, InputError, PipelineError, RingError
from pipeline.kernels.group import Group
from pipeline.params import ContextParams
from pipeline.progress import LAYERS
from pipeline.system.watchdog import Watchdog
from pipeline.trace.recorder import Recorder

log = logging.getLogger(__name__)

_BETWEEN_TOKENS_S = 0.01  # for which a follower waits on its leader alone, spinning only at first


class WorkerEpoch:
    """Takes the head's commands and the previous rank's batches, and queues the work they ask for.

    The reactor thread calls the public methods, and the jobs run on the compute thread. A failure
    is only reported: the head, which sees every rank, decides what follows.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        runner: ModelRunner,
        jobs: JobQueue,
        watchdog: Watchdog,
        receiver: WeightReceiver,
        params: ContextParams,
        head: PeerId,
        attach: Attach,
        codec: LinkCodec,
        earlier: "WorkerEpoch | None",
    ) -> None:
        """`earlier` is this head's last epoch here, if there was one."""
        self._head, self.attach, self.params = head, attach, params
        self.info = info = attach.info
        self.idle = False  # the epoch is over, but this is still that head's worker
        self.ended = False
        self.dropped = False  # it ended without a word from the head
        self.error: str | None = None  # why it ended, unless the head simply finished
        self._endpoint, self._receiver = endpoint, receiver
        self._runner, self._jobs, self._watchdog = runner, jobs, watchdog
        self.listener = None
        if info.assignment.follows:
            self.listener = group_link.Listener(endpoint.address_book, params.exchange_ports)
        callers = info.previous_rank, *range(info.group.start, info.rank)
        endpoint.address_book.admit("ring", [info.ring[rank] for rank in callers])
        self._recorder = Recorder()
        self._stage_link = StageLink(endpoint, info, codec, self._recorder)
        self._stage = PipelineStage(runner, self._stage_link, self._recorder, is_head=False)
        self._rpc: RpcHandlers = RpcHandlers(self._stage_link, earlier._rpc if earlier else None)
        # By rank: the next stage's leader, and the later members of this rank's group.
        self._heartbeats: dict[int, Heartbeat] = {}
        self._is_linked = False
        self._name = info.name(info.rank)
        self._failed = False
        self._heard = time.monotonic()

    def handle(self, event: Event) -> bool:
        """Whether the event was this epoch's."""
        try:
            if isinstance(event, Unparsed):
                if not self.idle and self._stage_link.admit(event):
                    job = partial(self._unloading_on_error, self._run_batches)
                    self._submit_watched(job, unforeseen=Fault.RANK)
            elif ends := [
                r for r, one in self._heartbeats.items() if event.source is one.connection
            ]:
                self._check_link(ends[0], lambda heartbeat: heartbeat.notice(event))
            elif event.source == self._head and isinstance(event, Received):
                self._heard = time.monotonic()
                return self._handle_command(event.message)
            else:
                linked = self._stage_link.upstream
                if self.idle or not self._stage_link.handle(event):
                    return False
                if self._stage_link.upstream and not linked:
                    self._tell(Tag.LINKED)
        except RingFailure as failure:
            self._fail(self._seen(failure), failure.fault)
        except PipelineError as error:
            self._fail(self._seen(error), Fault.WORK)
        return True

    def tick(self, is_wanted: bool = False) -> None:
        """`is_wanted` says that another head asks, which need not wait for this one's goodbye."""
        head, timeout = self.info.name(0), self.params.peer_timeout
        now, reactor = time.monotonic(), self._endpoint.reactor
        if (
            not reactor.reply(self._head, Tag.PONG)
            if is_wanted
            else reactor.has_left(self._head, Tag.PONG)
        ):
            self.leave(f"the head, {head}, is lost: its connection closed")
        elif now - self._heard > timeout:
            self.leave(f"the head, {head}, is lost: silent for {timeout:g} s")
        elif problem := self._watchdog.problem:
            self._fail(f"{self._name} is lost: {problem}", Fault.RANK)
        else:
            for loading in (one for one in progress.under_way(0) if one.unit == LAYERS):
                self._tell(Tag.LOADING, Loading(loading.done))
            for rank in self._heartbeats:
                self._check_link(rank, Heartbeat.tick)

    def outlet(self) -> tuple[StageLink | None, float]:
        """The link to the next rank while it is open, and a ping's round trip or 0."""
        if not (heartbeat := self._heartbeats.get(self.info.next_rank)):
            return None, 0.0
        return self._stage_link, min(heartbeat.round_trips or [0.0])

    def go_idle(self) -> None:
        """Leave the ring, and free every sequence."""
        if not self.idle:
            self.idle = True
            self._stage_link.close()
            while self._heartbeats:
                self._endpoint.reactor.hang_up(self._heartbeats.popitem()[1].connection)
            for opened in self.listener, self._rpc.group:
                if opened:
                    opened.close()
            self._endpoint.address_book.admit("ring", [])
            self._jobs.put(self._stage_link.inbox.clear)
            self._jobs.put(self._runner.forget_all)

    def end(self, error: str | None) -> None:
        self.go_idle()
        self.ended, self.error = True, error

    def leave(self, reason: str) -> None:
        # A head that was only paused must learn that it has been dropped.
        self._fail(f"{self._name}: left the ring, because {reason}", Fault.LEFT)
        self.dropped = True
        self.end(reason)

    def _handle_command(self, message: Message) -> bool:
        match message.tag:
            case Tag.DETACH:
                self.end(message.read(Detach).error or None)
            case Tag.REST:
                self.go_idle()
            case _ if self.idle:
                return False
            case Tag.LINK:
                self._link(message.read(Link))
            case Tag.LOAD:
                for heartbeat in self._heartbeats.values():  # from now on their silence counts
                    heartbeat.answered = True
                load = message.read(Load)
                self._submit(partial(self._load, load.model_hash, load.try_out))
            case Tag.SKIP:
                self._stage.cancel(message.read(Skip).batches)
            case tag if tag in RPCS:
                self._submit_watched(partial(self._answer, Tag(tag), message.read(RPCS[tag][0])))
            case Tag.TRACE if message.read(TraceRequest).last:
                # After the batch in hand, whose result can reach the head before its last slice.
                self._jobs.put(partial(self._endpoint.reactor.call_soon, self._tell_trace))
            case Tag.TRACE:
                self._tell_trace()
            case _:
                return False
        return True

    def _link(self, link: Link) -> None:
        """Dial the next ranks, which admit this one only now that they have been attached too."""
        info, timeout = self.info, self.params.peer_timeout
        if problem := self._rpc.lacking(EXACT, link.receives):
            self._fail(f"{self._name}: {problem}", Fault.WORK)
        elif not self._is_linked:
            self._is_linked = True
            for to in [*range(info.rank + 1, info.group.stop), *[info.next_rank] * info.has_links]:
                ends = info.name(to), info.link(info.rank, to)
                self._heartbeats[to] = Heartbeat(self._endpoint, info.ring[to], *ends, timeout)
            if info.assignment.share:
                self._submit(partial(self._join_group, link))
            if info.has_links:
                self._stage_link.open()
            else:
                self._tell(Tag.LINKED)

    def _check_link(self, to: int, act: Callable[[Heartbeat], None]) -> None:
        heartbeat = self._heartbeats[to]
        try:
            act(heartbeat)
        except RingError as error:
            fault = Fault.LINK if heartbeat.answered else Fault.WORK
            self._fail(self._seen(error), fault, beyond=to)

    def _join_group(self, link: Link) -> None:
        packs, listener = self._runner.packs(self.info.assignment), self.listener
        group = group_link.join(self._endpoint, self.info, link, listener, packs, self._check)
        self._rpc.group = group
        if listener:
            listener.close()
        if self.idle:  # the reactor thread may have looked for the group just too soon
            group.close()

    def _follow(self, group: Group, follower: Follower) -> None:
        """Wake the compute thread whenever the leader speaks. This runs on a thread of its own."""
        is_asleep = threading.Event()

        def obey() -> None:
            while group.has_message(0, _BETWEEN_TOKENS_S):
                with self._watchdog.step(self.params.peer_timeout):
                    self._unloading_on_error(follower.obey)
                if not self._jobs.empty():  # those go first
                    return wake()
            return is_asleep.set()

        def wake() -> None:
            self._submit(obey, Fault.RANK, device=Fault.RANK)

        with selectors.DefaultSelector() as selector:
            selector.register(group.socket_to(0), selectors.EVENT_READ)
            while selector.select() and not group.is_closed:
                is_asleep.clear()
                wake()
                while not (is_asleep.wait(1) or group.is_closed):
                    pass

    def _run_batches(self) -> None:
        """Run the next batch. Where layers come from disk, all that wait share one read of them."""
        count = len(self._stage_link.inbox) if self._runner.shard.streams else 1
        work = [self._stage_link.receive() for _ in range(count)]
        self._stage.run(work, time.perf_counter())

    def _unloading_on_error(self, work: Callable[[], object]) -> None:
        try:
            work()
        except GroupError:
            raise  # the next epoch forgets every sequence, and the weights are as they were
        except Exception:
            self._runner.unload()  # it may have stopped half way through anything
            raise

    def _load(self, model_hash: str, try_out: bool) -> None:
        began, assignment = time.monotonic(), self.info.assignment
        checkpoint = self._receiver.checkpoint(model_hash)
        config = checkpoint.config
        if (config.layers, config.width) != (self.info.layers, self.info.hidden):
            raise RingError("the model to load is not of the size that the head attached it for")
        if self._runner.load(self.params, checkpoint, model_hash, assignment, self._check):
            shown = ", ".join(f"{one.start} to {one.stop - 1}" for one in assignment.windows)
            what = "its slices of layers" if assignment.share else "layers"
            log.info("loaded %s %s in %.1f s", what, shown, time.monotonic() - began)
        if group := self._rpc.group:
            self._runner.join(group, self._stage_link.encoder.codec)
            if assignment.follows:
                layers = self._runner.shard, self._runner.lm_head, self.info.hidden
                follow = partial(self._follow, group, Follower(group, *layers, self._recorder))
                threading.Thread(target=follow, name="follower", daemon=True).start()
        elif try_out and not assignment.share:  # a member cannot compute alone
            self._try_out()
        self._tell_soon(Tag.READY, self._runner.ready())

    def _try_out(self) -> None:
        """Run a few tokens, so that a rank that cannot compute fails before a ring counts on it."""
        with self._watchdog.step(self.params.peer_timeout):
            self._unloading_on_error(partial(self._rpc.time_compute, self._runner, lambda x: None))

    def _check(self) -> None:
        if self.idle:
            raise RingError("the head has left")

    def _answer(self, tag: Tag, question: Body) -> None:
        answer = self._rpc.answer(tag, question, self._runner, self._check)
        if tag == Tag.REPORT:
            answer = replace(answer, weight_bytes_received=self._receiver.received)
        self._tell_soon(tag, answer)

    def _submit_watched(self, job: Callable[[], None], unforeseen: Fault = Fault.WORK) -> None:
        """Queue work on loaded layers, which the watchdog holds to making progress."""

        def watched() -> None:
            with self._watchdog.step(self.params.peer_timeout):
                job()

        self._submit(watched, unforeseen, device=Fault.RANK)

    def _submit(
        self, job: Callable[[], None], unforeseen: Fault = Fault.WORK, device: Fault = Fault.WORK
    ) -> None:
        """Queue a job for the compute thread. If it raises, the head is told.

        `device` is the fault of a GPU error that no new plan can mend, and `unforeseen` that of an
        error which nothing here raises on purpose. Either may be this machine's alone.
        """

        def guarded() -> None:
            if self.idle or self._failed:
                return
            try:
                job()
            except Exception as error:
                log.debug("this rank failed", exc_info=True)
                fault = Fault.WORK if isinstance(error, PipelineError) else unforeseen
                if isinstance(error, DeviceError):
                    fault = Fault.DEVICE if self._runner.retreat(error) else device
                reason = f"{self._name}: {reason_of(error)}"
                beyond = None
                if isinstance(error, GroupError):
                    reason, beyond = self._seen(error), self.info.group.start + error.member
                    fault = Fault.LINK if self._rpc.group else Fault.WORK
                report = partial(self._fail, reason, fault, isinstance(error, InputError), beyond)
                self._endpoint.reactor.call_soon(report)

        self._jobs.put(guarded)

    def _seen(self, error: Exception) -> str:
        return f"{error} [seen by {self._name}]"

    def _fail(
        self, reason: str, fault: Fault, bad_input: bool = False, beyond: int | None = None
    ) -> None:
        if not self._failed:
            self._failed = True
            self._tell(Tag.FAILED, Failed(reason, fault, bad_input, beyond))

    def _tell(self, tag: Tag, meta: Body | None = None) -> None:
        if not self.idle:
            self._endpoint.reactor.reply(self._head, tag, meta)

    def _tell_trace(self) -> None:
        self._tell(Tag.TRACE, trace_sync.answer(self._recorder))

    def _tell_soon(self, tag: Tag, meta: Body) -> None:
        """As `_tell`, for the compute thread."""
        self._endpoint.reactor.call_soon(lambda: self._tell(tag, meta))
