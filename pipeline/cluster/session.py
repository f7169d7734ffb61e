"""A worker's part in one epoch, from PIPELINE_ATTACH to the next one or to DETACH."""

import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ..comm.links import Caller, Event, Received
from ..comm.payloads import MAX_FRAME_BYTES
from ..comm.wire import Message, field
from ..datatypes import EXACT
from ..errors import DeviceError, InputError, PipelineError, RingError
from ..params import ContextParams
from ..trace.recorder import Kind, Recorder
from . import gather
from .computer import Computer
from .duties import Duties
from .hop import Hop
from .port import Port
from .protocol import MAX_BYTES_IN_FLIGHT, QUESTIONS, Tag, text_field
from .seat import Seat
from .setback import Fault, Setback, reason_of
from .skips import Skips, parse_skip
from .watch import Watch, ping_interval
from .weights import Depot

log = logging.getLogger(__name__)

_MAX_QUEUED_BYTES = 4 * MAX_BYTES_IN_FLIGHT + MAX_FRAME_BYTES  # a payload may outgrow its values


class Tenant(NamedTuple):
    """The head that a worker serves."""

    caller: Caller
    run: int
    process: str


class Session:
    """A failure is only reported. The head, which sees every rank, decides what follows."""

    def __init__(
        self,
        port: Port,
        computer: Computer,
        depot: Depot,
        params: ContextParams,
        head: Tenant,
        seat: Seat,
        earlier: "Session | None",
    ) -> None:
        """`earlier` is this head's last epoch here, if there was one."""
        self.head, self.seat, self.params = head, seat, params
        self.interval = ping_interval(params.peer_timeout)
        self.resting = False  # the epoch is over, but this is still that head's worker
        self.ended = False
        self.dropped = False  # it ended without a word from the head
        self.error: str | None = None  # why it ended, unless the head simply finished
        self._port, self._computer, self._depot = port, computer, depot
        port.neighbourhood.admit("ring", [seat.ring[seat.previous_rank]])
        self._recorder = Recorder()
        self._hop = Hop(port, seat, self._take, self._recorder)
        self._skips = Skips(self._recorder)
        before = earlier._duties if earlier else None
        self._duties: Duties = Duties(self._hop, seat, params.comm, before)
        self._watch: Watch | None = None
        self._waiting: deque[list[bytes]] = deque()
        self._failed = False
        self._heard = time.monotonic()
        self._bytes_in = self._bytes_done = 0  # each has one writer, so neither needs a lock

    def handle(self, event: Event) -> bool:
        """Whether the event was this session's."""
        try:
            if self._watch and event.source is self._watch.line:
                self._mind_the_link(lambda watch: watch.notice(event))
            elif event.source == self.head.caller and isinstance(event, Received):
                self._heard = time.monotonic()
                return self._obey(event.message)
            else:
                linked = self._hop.upstream
                if self.resting or not self._hop.handle(event):
                    return False
                if self._hop.upstream and not linked:
                    self._tell(Tag.LINKED)
        except Setback as setback:
            self._fail(self._seen(setback), setback.fault)
        except PipelineError as error:
            self._fail(self._seen(error), Fault.WORK)
        return True

    def tick(self) -> None:
        head, timeout = self.seat.name(0), self.params.peer_timeout
        now = time.monotonic()
        if not self._port.board.reply(self.head.caller, Tag.PONG):
            self._leave(f"the head, {head}, is lost: its connection closed")
        elif now - self._heard > timeout:
            self._leave(f"the head, {head}, is lost: silent for {timeout:g} s")
        elif problem := self._computer.watchdog.problem:
            self._fail(f"{self._name} is lost: {problem}", Fault.RANK)
        else:
            self._mind_the_link(Watch.tick)

    def outlet(self) -> tuple[Hop, Seat, float] | None:
        """The link to the next rank while it is open, the seat, and a ping's round trip or 0."""
        if not self._watch:
            return None
        return self._hop, self.seat, min(self._watch.round_trips or [0.0])

    def rest(self) -> None:
        """Leave the ring, and free every sequence."""
        if not self.resting:
            self.resting = True
            self._hop.close()
            if self._watch:
                self._port.board.hang_up(self._watch.line)
                self._watch = None
            self._port.neighbourhood.admit("ring", [])
            self._computer.submit(self._waiting.clear)
            self._computer.submit(self._computer.keeper.forget_all)

    def end(self, error: str | None) -> None:
        self.rest()
        self.ended, self.error = True, error

    def _leave(self, reason: str) -> None:
        # A head that was only paused must learn that it has been dropped.
        self._fail(f"{self._name}: left the ring, because {reason}", Fault.LEFT)
        self.dropped = True
        self.end(reason)

    def _obey(self, message: Message) -> bool:
        match message.tag:
            case Tag.DETACH:
                self.end(text_field(message.meta, "error") or None)
            case Tag.REST:
                self.rest()
            case _ if self.resting:
                return False
            case Tag.LINK:
                self._link(field(message.meta, "receives", str))
            case Tag.LOAD:
                if self._watch:  # the link has opened, so from now on its silence counts
                    self._watch.answered = True
                model_hash = field(message.meta, "model_hash", str)
                self._compute(lambda: self._load(model_hash, message.meta.get("try_out") is True))
            case Tag.SKIP:
                self._skips.add(parse_skip(message.meta))
            case tag if tag in QUESTIONS:
                self._step(lambda: self._answer(Tag(tag), message.meta))
            case Tag.TRACE if field(message.meta, "last", bool):
                # After the batch in hand, whose result can reach the head before its last slice.
                self._computer.submit(lambda: self._port.board.call_soon(self._tell_trace))
            case Tag.TRACE:
                self._tell_trace()
            case _:
                return False
        return True

    def _link(self, receives: str) -> None:
        """Only now does the next rank admit this one."""
        seat, to = self.seat, self.seat.next_rank
        if problem := self._duties.lacking(EXACT, receives):
            self._fail(f"{self._name}: {problem}", Fault.WORK)
        elif not self._watch:
            self._hop.open()
            link, timeout = f"link {seat.rank} -> {to}", self.params.peer_timeout
            self._watch = Watch(self._port, seat.ring[to], seat.name(to), link, timeout)

    def _mind_the_link(self, act: Callable[[Watch], None]) -> None:
        if self._watch:
            try:
                act(self._watch)
            except RingError as error:
                self._fail(self._seen(error), Fault.LINK if self._watch.answered else Fault.WORK)

    def _take(self, frames: list[bytes]) -> None:
        self._bytes_in += sum(map(len, frames))
        if self._bytes_in - self._bytes_done > _MAX_QUEUED_BYTES:
            reason = f"{self._name}: more is in flight to it than the protocol allows"
            self._fail(reason, Fault.WORK)
        else:
            self._waiting.append(frames)
            self._step(self._run_batches, unforeseen=Fault.RANK)

    def _run_batches(self) -> None:
        """The next batch; or where layers come from disk, all that wait, on one read of them."""
        computer, hop, holding = self._computer, self._hop, self._computer.holding
        try:
            streams = holding.share.streams
            taken = [self._waiting.popleft() for _ in range(len(self._waiting) if streams else 1)]
            work = [self._skips.apply(*hop.receive(frames), holding) for frames in taken]
            began = time.perf_counter()
            for batch, x in holding.forward_all(work) if streams else [holding.forward(*work[0])]:
                self._recorder.lap(Kind.COMPUTE, batch)
                took_us = round((time.perf_counter() - began) * 1e6)
                hop.send(batch._replace(slowest_us=max(batch.slowest_us, took_us)), x)
                began = time.perf_counter()
        except Exception:
            computer.keeper.drop()  # it may have stopped half way through anything
            raise
        self._bytes_done += sum(len(frame) for frames in taken for frame in frames)

    def _load(self, model_hash: str, try_out: bool) -> None:
        keeper, began, assignment = self._computer.keeper, time.monotonic(), self.seat.assignment
        checkpoint, before = self._depot.checkpoint(model_hash), keeper.holding
        config = checkpoint.config
        if (config.layers, config.hidden) != (self.seat.layers, self.seat.hidden):
            raise RingError("the model to load is not of the size that the head attached it for")
        if keeper.hold(self.params, checkpoint, model_hash, assignment, self._check) is not before:
            layers = ", ".join(f"{one.start} to {one.stop - 1}" for one in assignment.windows)
            log.info("loaded layers %s in %.1f s", layers, time.monotonic() - began)
        if try_out:
            self._try_out()
        self._tell_soon(Tag.READY, {"chunk_tokens": self._computer.holding.chunk_tokens})

    def _try_out(self) -> None:
        """Run a few tokens, so that a rank that cannot compute fails before a ring counts on it."""
        computer = self._computer
        try:
            with computer.watchdog.step(self.params.peer_timeout):
                self._duties.time_compute(computer.holding.share, lambda x: None)
        except Exception:
            computer.keeper.drop()
            raise

    def _check(self) -> None:
        if self.resting:
            raise RingError("the head has left")

    def _answer(self, tag: Tag, meta: dict[str, Any]) -> None:
        holding, idle_rss = self._computer.holding, self._computer.keeper.idle_rss
        answer = self._duties.answer(tag, meta, holding, idle_rss, self._check)
        if tag == Tag.REPORT:
            answer["weight_bytes_received"] = self._depot.received
        self._tell_soon(tag, answer)

    def _step(self, job: Callable[[], None], unforeseen: Fault = Fault.WORK) -> None:
        """As `_compute`, for work on loaded layers, which the watchdog holds to making progress."""

        def watched() -> None:
            with self._computer.watchdog.step(self.params.peer_timeout):
                job()

        self._compute(watched, unforeseen, device=Fault.RANK)

    def _compute(
        self, job: Callable[[], None], unforeseen: Fault = Fault.WORK, device: Fault = Fault.WORK
    ) -> None:
        """A device's error, and one that nothing here raises on purpose, may be the machine's."""

        def guarded() -> None:
            if self.resting or self._failed:
                return
            try:
                job()
            except Exception as error:
                log.debug("this rank failed", exc_info=True)
                reason, bad_input = (
                    f"{self._name}: {reason_of(error)}",
                    isinstance(error, InputError),
                )
                fault = Fault.WORK if isinstance(error, PipelineError) else unforeseen
                if isinstance(error, DeviceError):
                    fault = Fault.DEVICE if self._computer.keeper.retreat(error) else device
                self._port.board.call_soon(lambda: self._fail(reason, fault, bad_input))

        self._computer.submit(guarded)

    @property
    def _name(self) -> str:
        return self.seat.name(self.seat.rank)

    def _seen(self, error: Exception) -> str:
        return f"{error} [seen by {self._name}]"

    def _fail(self, reason: str, fault: Fault, bad_input: bool = False) -> None:
        if not self._failed:
            self._failed = True
            self._tell(Tag.FAILED, {"reason": reason, "fault": fault, "bad_input": bad_input})

    def _tell(self, tag: Tag, meta: dict[str, Any] | None = None) -> None:
        if not self.resting:
            self._port.board.reply(self.head.caller, tag, meta)

    def _tell_trace(self) -> None:
        self._tell(Tag.TRACE, gather.answer(self._recorder))

    def _tell_soon(self, tag: Tag, meta: dict[str, Any]) -> None:
        self._port.board.call_soon(lambda: self._tell(tag, meta))
