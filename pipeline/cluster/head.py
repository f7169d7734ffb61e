"""The head's side of the ring: the handshake, and a thread that keeps watch on every worker."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from ..comm.links import Caller, Changed, Event, Received
from ..comm.wire import Message, field
from ..datatypes import EXACT, per_link
from ..errors import InputError, RingError, WireError
from ..model.checkpoint import Checkpoint
from ..model.manifest import describe
from ..options import pick
from ..params import ContextParams
from ..trace.recorder import Recorder
from ..trace.tracer import Tracer
from .duties import Duties
from .gather import Gatherer
from .hop import Hop
from .port import Port
from .protocol import LENT_OPTIONS, QUESTIONS, SHARED_OPTIONS, Tag, rank_name, text_field
from .steering import Sending
from .watch import Watch, ping_interval

log = logging.getLogger(__name__)

_STEPS = (Tag.ACCEPTED, Tag.LINKED, Tag.READY)  # each worker's answers, in order


class Head:
    """Calls `deliver` with each returning batch's frames and `fail` with a failure, on its thread.

    `check` runs there now and then, and may raise to end the run.
    """

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        placement: list[range],
        deliver: Callable[[list[bytes]], None],
        fail: Callable[[Exception], None],
        check: Callable[[], None],
        tracer: Tracer | None = None,
    ) -> None:
        self._params, self._checkpoint, self._placement = params, checkpoint, placement
        self._fail, self._check = fail, check
        entries = per_link(params.comm.datatype, params.ranks)
        self.links = list(map(Sending.of, entries))  # until each worker says what it will send
        self._port = Port(params)
        self._epoch = secrets.randbits(63)
        recorder = tracer.recorder if tracer else Recorder()
        self.hop = Hop(self._port, self._epoch, checkpoint.config, placement[:1], deliver, recorder)
        own = replace(params.comm, datatype=entries[0])
        self.duties = Duties(self.hop, 0, params.ranks, checkpoint.config.hidden, own)
        workers = range(1, params.ranks)
        self._watches = [Watch(self._port, rank, params.peer_timeout) for rank in workers]
        self._by_line = {watch.line: watch for watch in self._watches}
        self._gatherer = Gatherer(tracer, self._watches) if tracer else None
        self._owing = {step: set(workers) for step in _STEPS}
        self.ready: Future[None] = Future()
        self._asked: dict[int, list[Future[dict[str, Any]]]] = {rank: [] for rank in workers}
        self._manifests: dict[int, dict[str, Any]] = {}  # until they are sent
        self._began = time.monotonic()
        self._next_notice = self._began + 1.5
        self._goodbye: str | None = None
        self._thread = threading.Thread(target=self._run, name="control", daemon=True)
        self._thread.start()

    def send_manifests(self) -> None:
        """Describe each worker's weights, so that it can load. Hashes, on the caller's thread."""
        for watch in self._watches:
            names = self._checkpoint.layer_tensors(self._placement[watch.rank])
            entry = {watch.rank: describe(self._checkpoint, names)}
            self._port.board.call_soon(partial(self._manifests.update, entry))

    def ask(self, rank: int, tag: Tag, meta: dict[str, Any]) -> Future[dict[str, Any]]:
        """Put one of the QUESTIONS to a worker."""

        def send() -> None:
            self._asked[rank].append(answer)
            self._watches[rank - 1].line.send(tag, meta)

        answer: Future[dict[str, Any]] = Future()
        self._port.board.call_soon(send)
        return answer

    def close(self, error: str = "") -> None:
        """Let the workers go, telling them why if the run failed."""
        self._port.board.call_soon(lambda: setattr(self, "_goodbye", error))
        if self._thread is not threading.current_thread():  # a finaliser may run on any thread
            self._thread.join()

    def _run(self) -> None:
        interval, next_tick = ping_interval(self._params.peer_timeout), 0.0
        try:
            while self._goodbye is None:
                for event in self._port.board.poll(next_tick - time.monotonic()):
                    self._handle(event)
                if not self.ready.done():
                    self._advance_start()
                if time.monotonic() >= next_tick:
                    starting = self._owing[Tag.LINKED]
                    next_tick = time.monotonic() + (min(interval, 0.1) if starting else interval)
                    self._check()
                    for watch in self._watches:
                        watch.tick()
                    if self._gatherer:
                        self._gatherer.tick()
        except Exception as error:
            self._goodbye = str(error)
            self._fail(error)
        finally:
            if self._gatherer:
                self._gatherer.finish(self._port)
            self.hop.close()
            for watch in self._watches:
                watch.line.send(Tag.DETACH, {"error": self._goodbye})
                self._port.board.hang_up(watch.line, linger=watch.answered)
            self._port.board.close()

    def _handle(self, event: Event) -> None:
        if watch := self._by_line.get(event.source):  # type: ignore[arg-type]
            if event == Changed(watch.line, "connected") and not watch.answered:
                watch.line.send(Tag.PIPELINE_ATTACH, self._offer(watch.rank))
            try:
                if self._gatherer:
                    self._gatherer.notice(event)
                watch.notice(event)
                if isinstance(event, Received):
                    self._hear(watch, event.message)
            except WireError as error:
                raise RingError(f"{watch.name} sent a malformed message: {error}") from None
        elif not self.hop.handle(event):
            match event:
                case Received(Caller() as rival, Message(tag=Tag.PIPELINE_ATTACH)):
                    reason = f"rank 0 is taken twice: {self._port.process} is a head too"
                    self._port.refuse(rival, reason)
                case _:
                    self._port.answer(event)

    def _offer(self, rank: int) -> dict[str, Any]:
        params, layers = self._params, self._placement[rank]
        options = params.as_options() | {"comm_datatype": self.links[rank].entry}
        return {
            "epoch": self._epoch,
            "process": self._port.process,
            "rank": rank,
            "peers": ",".join(params.peers),
            "first_layer": layers.start,
            "end_layer": layers.stop,
            "options": pick(options, SHARED_OPTIONS + LENT_OPTIONS),
            "manifest": describe(self._checkpoint, []),
        }

    def _hear(self, watch: Watch, message: Message) -> None:
        tag, meta = message.tag, message.meta
        if tag == Tag.REFUSED:
            raise RingError(f"{watch.name} refuses: {text_field(meta, 'reason')}")
        if tag == Tag.FAILED:
            kind = InputError if field(meta, "bad_input", bool) else RingError
            raise kind(text_field(meta, "reason"))
        if tag in QUESTIONS and self._asked[watch.rank]:
            self._asked[watch.rank].pop(0).set_result(meta)
        if tag == Tag.ACCEPTED:
            entry, stateful = text_field(meta, "entry"), field(meta, "stateful", bool)
            self.links[watch.rank] = Sending(entry, stateful, field(meta, "own", bool))
        if tag == Tag.READY and (count := field(meta, "unverified", int)):
            log.warning(
                "%s had nothing to compare %d tensors with: their shards are not on this machine",
                *(watch.name, count),
            )
        if tag in _STEPS:
            self._owing[Tag(tag)].discard(watch.rank)
        if tag == Tag.ACCEPTED and not self._owing[Tag.ACCEPTED]:
            if problem := self.duties.lacking(EXACT, self.links[-1].entry):
                raise RingError(problem)
            self.hop.open()
            for each in self._watches:
                each.line.send(Tag.LINK, {"receives": self.links[each.rank - 1].entry})

    def _advance_start(self) -> None:
        now, params = time.monotonic(), self._params
        if missing := self._missing_links():
            if now - self._began > params.connect_timeout:
                raise RingError(
                    f"no answer within --connect-timeout of {params.connect_timeout:g} s from "
                    f"{missing}. Check that it runs, with the same --peers, and its port is open."
                )
        else:
            for rank in list(self._manifests):
                self._watches[rank - 1].line.send(Tag.LOAD, {"manifest": self._manifests.pop(rank)})
            if not self._owing[Tag.READY]:
                return self.ready.set_result(None)
        if now >= self._next_notice:
            self._next_notice = now + 10
            loading = ", ".join(rank_name(params, rank) for rank in sorted(self._owing[Tag.READY]))
            log.info("waiting for %s", missing or f"{loading} to load")
        return None

    def _missing_links(self) -> str:
        params = self._params
        links = [(0, rank) for rank in sorted(self._owing[Tag.ACCEPTED])]
        if not links:
            ends = sorted(self._owing[Tag.LINKED]) + ([] if self.hop.upstream else [0])
            links = [((rank - 1) % params.ranks, rank) for rank in ends]
        return ", ".join(f"{rank_name(params, to)} on link {at} -> {to}" for at, to in links)
