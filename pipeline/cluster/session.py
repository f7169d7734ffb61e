"""A worker's run with one head, from ATTACH to DETACH."""

import logging
import time
from collections.abc import Callable
from typing import Any

from ..comm.links import Caller, Event, Received
from ..comm.payloads import MAX_FRAME_BYTES
from ..comm.wire import Message, field
from ..datatypes import EXACT
from ..errors import InputError, PipelineError, RingError
from ..params import ContextParams
from ..trace.recorder import Kind, Recorder
from . import gather
from .computer import Computer
from .duties import Duties
from .hop import Hop
from .port import Port
from .protocol import MAX_BYTES_IN_FLIGHT, QUESTIONS, Tag, rank_name, text_field
from .watch import Watch, ping_interval

log = logging.getLogger(__name__)

_MAX_QUEUED_BYTES = 4 * MAX_BYTES_IN_FLIGHT + MAX_FRAME_BYTES  # a payload may outgrow its values


class Session:
    """A failure is only reported. The head, which sees every rank, ends the run and says why."""

    def __init__(
        self,
        port: Port,
        computer: Computer,
        params: ContextParams,
        head: Caller,
        attach: dict[str, Any],
    ) -> None:
        self.head = head
        self.head_process = text_field(attach, "process")
        self.interval = ping_interval(params.peer_timeout)
        self.ended = False
        self.error: str | None = None  # why it ended, unless the head simply finished
        self._port, self._computer, self._params = port, computer, params
        self._layers = range(field(attach, "first_layer", int), field(attach, "end_layer", int))
        config = computer.checkpoint.config
        epoch, self._recorder = field(attach, "epoch", int), Recorder()
        self._hop = Hop(port, epoch, config, [self._layers], self._take, self._recorder)
        self._duties = Duties(self._hop, params.rank, params.ranks, config.hidden, params.comm)
        self._watch = Watch(port, self._hop.next_rank, params.peer_timeout)
        self._failed = False
        self._heard = time.monotonic()
        self._bytes_in = self._bytes_done = 0  # each has one writer, so neither needs a lock

    def handle(self, event: Event) -> bool:
        """Whether the event was this session's."""
        try:
            if event.source is self._watch.line:
                self._watch.notice(event)
            elif event.source == self.head and isinstance(event, Received):
                self._heard = time.monotonic()
                self._obey(event.message)
            else:
                linked = self._hop.upstream
                if not self._hop.handle(event):
                    return False
                if self._hop.upstream and not linked:
                    self._tell(Tag.LINKED)
        except PipelineError as error:
            self._fail(error, name_self=False)
        return True

    def tick(self) -> None:
        head = rank_name(self._params, 0)
        if not self._port.board.reply(self.head, Tag.PONG):
            self.end(f"the head, {head}, is lost: its connection closed")
        elif time.monotonic() - self._heard > self._params.peer_timeout:
            self.end(f"the head, {head}, is lost: silent for {self._params.peer_timeout:g} s")
        else:
            try:
                self._watch.tick()
            except RingError as error:
                self._fail(error, name_self=False)

    def end(self, error: str | None) -> None:
        if error:  # a head that was only paused must learn that it has been dropped
            self._fail(RingError(f"left the ring, because {error}"))
        self.ended, self.error = True, error
        self._hop.close()
        self._port.board.hang_up(self._watch.line)
        self._computer.submit(self._computer.forget_all)

    def _obey(self, message: Message) -> None:
        match message.tag:
            case Tag.PING:
                self._tell(Tag.PONG)
            case Tag.LINK:
                if problem := self._duties.lacking(EXACT, field(message.meta, "receives", str)):
                    self._fail(RingError(problem))
                else:
                    self._hop.open()
            case Tag.LOAD:
                self._compute(lambda: self._load(message.meta.get("manifest")))
            case tag if tag in QUESTIONS:
                self._compute(lambda: self._answer(Tag(tag), message.meta))
            case Tag.TRACE if field(message.meta, "last", bool):
                # After the batch in hand, whose result can reach the head before its last slice.
                self._computer.submit(lambda: self._port.board.call_soon(self._tell_trace))
            case Tag.TRACE:
                self._tell_trace()
            case Tag.DETACH:
                self.end(text_field(message.meta, "error") or None)

    def _take(self, frames: list[bytes]) -> None:
        def run() -> None:
            batch, x = self._hop.receive(frames)
            x = self._computer.share.forward(batch, x)
            self._recorder.lap(Kind.COMPUTE, batch)
            self._hop.send(batch, x)
            self._bytes_done += size

        size = sum(map(len, frames))
        self._bytes_in += size
        if self._bytes_in - self._bytes_done > _MAX_QUEUED_BYTES:
            self._fail(RingError("more is in flight to it than the protocol allows"))
        else:
            self._compute(run)

    def _load(self, manifest: object) -> None:
        unverified = self._computer.load(self._params, self._layers, manifest, self._check)
        self._tell_soon(Tag.READY, {"unverified": unverified})

    def _check(self) -> None:
        if self.ended:
            raise RingError("the head has left")

    def _answer(self, tag: Tag, meta: dict[str, Any]) -> None:
        share, idle_rss = self._computer.share, self._computer.idle_rss
        self._tell_soon(tag, self._duties.answer(tag, meta, share, idle_rss, self._check))

    def _compute(self, job: Callable[[], None]) -> None:
        def guarded() -> None:
            if self.ended or self._failed:
                return
            try:
                job()
            except Exception as error:
                log.debug("this rank failed", exc_info=True)
                failure = error  # the name `error` does not outlive this block
                self._port.board.call_soon(lambda: self._fail(failure))

        self._computer.submit(guarded)

    def _fail(self, error: Exception, name_self: bool = True) -> None:
        if self._failed:
            return
        self._failed = True
        reason = str(error) if isinstance(error, PipelineError) else repr(error)
        own = rank_name(self._params, self._params.rank)
        reason = f"{own}: {reason}" if name_self else f"{reason} [seen by {own}]"
        self._tell(Tag.FAILED, {"reason": reason, "bad_input": isinstance(error, InputError)})

    def _tell(self, tag: Tag, meta: dict[str, Any] | None = None) -> None:
        if not self.ended:
            self._port.board.reply(self.head, tag, meta)

    def _tell_trace(self) -> None:
        self._tell(Tag.TRACE, gather.answer(self._recorder))

    def _tell_soon(self, tag: Tag, meta: dict[str, Any]) -> None:
        self._port.board.call_soon(lambda: self._tell(tag, meta))
