"""A worker's life: wait for a head, check that both mean the same ring, serve it, and repeat."""

import logging
import time
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from ..comm.dump import check_folder
from ..comm.links import Caller, Event, Received
from ..comm.wire import Message, field
from ..errors import PipelineError, RingError, WireError
from ..model.checkpoint import open_checkpoint
from ..model.manifest import check_config
from ..params import ContextParams
from .computer import Computer
from .control import Control, Status
from .experts.pattern import place_experts
from .experts.service import ExpertService
from .plan import Profiler
from .port import Port
from .protocol import Tag, rank_name, text_field
from .seat import Seat, parse_seat
from .session import Session, Tenant
from .steering import Sending
from .terms import agree, check_place
from .vitals import Meter, answer_vitals
from .weights import Depot

log = logging.getLogger(__name__)

_RETURN_S = 3.0  # for which a --once worker awaits a word from a head that had dropped it


class Worker:
    """`given` names the options that the user set for this rank, rather than left to the head.

    One that `is_restarted` when it ends does so if its computing thread hangs.
    """

    def __init__(
        self, params: ContextParams, given: Collection[str], is_restarted: bool = False
    ) -> None:
        self._params, self._given, self._is_restarted = params, given, is_restarted
        if params.dump_folder:
            check_folder(params.dump_folder)
        self._own = open_checkpoint(params.model) if params.model else None
        if self._own:
            place_experts(params, self._own.config)  # only to refuse a bad pattern now
        self._computer = Computer(params)
        self._session: Session | None = None
        self._last: Session | None = None  # the latest, even if it has ended
        self._next_tick = 0.0
        # With --once: the head that was last heard from, and what to say if it stays away.
        self._suitor: int | None = None
        self._deadline = time.monotonic() + params.connect_timeout
        head = f"the head, {rank_name(0, params.peers[0])}," if params.peers else "a head"
        self._overdue = (
            f"{head} did not call within --connect-timeout of {params.connect_timeout:g} s"
            + f" (link 0 -> {params.rank})" * bool(params.peers)
        )
        self._outcome: list[str | None] = []  # the error, if any, once it is time to exit
        with ExitStack() as stack:
            self._port = port = Port(params)
            stack.callback(port.board.close)
            self._open_services(port, stack)
            self._parts = stack.pop_all()

    def _open_services(self, port: Port, stack: ExitStack) -> None:
        params = self._params
        stack.callback(self._computer.watchdog.close)
        port.busy = self._busy
        port.route(Tag.PIPELINE_ATTACH, self._attach)
        self._depot = Depot(port, params, self._own)
        self._depot.make_room = self._unload_idle
        stack.callback(self._depot.close)
        self._experts = ExpertService(port, params, self._depot, self._lodger_left)
        stack.callback(self._experts.close)
        stack.callback(Profiler(port, params).close)
        stack.callback(Control(port, params, self._status).close)
        meter = Meter(self._computer.jobs, self._computer.keeper, params.once)
        answer_vitals(port, meter, lambda: self._session.outlet() if self._session else None)
        if params.join:
            from .discovery import Announcer  # zeroconf takes a while to import

            stack.callback(Announcer(params, port.neighbourhood.listen).close)

    def _status(self) -> Status:
        """For any thread."""
        session, holding = self._session, self._computer.keeper.holding
        return Status(
            checkpoint=self._computer.keeper.checkpoint or self._own,
            layer_split=(len(session.seat.assignment.layers),) if session else (),
            linked=session is not None,
            peers=holding.peers if holding else None,
            experts=self._experts,
        )

    def _unload_idle(self) -> None:
        self._computer.submit(self._experts.vacate)
        if not self._session:
            self._computer.submit(self._computer.keeper.drop)

    def _lodger_left(self, error: str | None) -> None:
        if self._params.once and not self._session:
            self._outcome.append(error)

    def run(self) -> None:
        """Serve heads for ever. With --once, serve one, and raise RingError if its run failed."""
        with self._parts:
            log.info("waiting for the head, on %s", self._port.neighbourhood.listen)
            while not self._outcome:
                for event in self._port.board.poll(self._patience()):
                    self._handle(event)
                self._tick()
        if error := self._outcome[0]:
            raise RingError(error)

    def _patience(self) -> float | None:
        if self._session:
            return self._next_tick - time.monotonic()
        return min(self._deadline - time.monotonic(), 1e6) if self._params.once else None

    def _handle(self, event: Event) -> None:
        if self._session and self._session.handle(event):
            return self._part_if_ended()
        if self._params.once and not self._session and isinstance(event, Received):
            self._mind_the_suitor(event.message)
        return self._port.answer(event)

    def _tick(self) -> None:
        now, problem = time.monotonic(), self._computer.watchdog.problem
        if problem and self._is_restarted and (not self._session or self._session.resting):
            self._outcome.append(f"ending, since {problem}")  # which the head has heard
        elif self._session and now >= self._next_tick:
            self._next_tick = now + self._session.interval
            self._session.tick()
            self._part_if_ended()
        elif not self._session and self._params.once and now >= self._deadline:
            if self._experts.heads or now < self._depot.active_at + self._params.peer_timeout:
                self._deadline = now + self._params.peer_timeout
            else:
                self._outcome.append(self._overdue)

    def _part_if_ended(self) -> None:
        session = self._session
        if not session or not session.ended:
            return
        self._session = None
        if not self._params.once:
            if session.error:
                log.warning("the run ended: %s", session.error)
            log.info("waiting for the head, on %s", self._port.neighbourhood.listen)
        elif session.dropped and session.params.on_failure != "fail":
            self._deadline, self._overdue = time.monotonic() + _RETURN_S, session.error or ""
        else:
            self._outcome.append(session.error)

    def _mind_the_suitor(self, message: Message) -> None:
        """A --once worker lives as long as its head does, even while it is not in the ring."""
        run = message.meta.get("run")
        if type(run) is not int or (self._last and run != self._last.head.run):
            return
        if message.tag in (Tag.PING, Tag.HELLO):
            patience = max(self._params.peer_timeout, _RETURN_S)
            self._suitor, self._deadline = run, max(self._deadline, time.monotonic() + patience)
        elif message.tag == Tag.DETACH and run == self._suitor and "error" in message.meta:
            said = isinstance(message.meta["error"], str) and text_field(message.meta, "error")
            self._outcome.append(said or None)

    def _busy(self, run: object) -> str:
        """Why the head of this run should not plan with this worker now."""
        if self._session and self._session.head.run != run:
            self._session.tick()  # a head that has just restarted need not wait for the timeout
            self._part_if_ended()
        last = self._last
        if last and last.head.run != run and (self._session or self._params.once):
            return f"this rank serves {last.head.process}"
        return self._computer.watchdog.problem

    def _attach(self, caller: Caller, message: Message) -> None:
        attach = message.meta
        head = Tenant(caller, field(attach, "run", int), text_field(attach, "process"))
        if busy := self._busy(head.run):
            rival = self._last and self._last.head.run != head.run
            raise RingError(
                f"rank 0 is taken twice: {busy}, and now {head.process} asks" if rival else busy
            )
        try:
            self._begin(head, attach)
        except PipelineError as error:
            if self._params.once and not self._last and not isinstance(error, WireError):
                self._outcome.append(f"refused the head: {error}")
            raise

    def _begin(self, head: Tenant, attach: dict[str, Any]) -> None:
        seat = parse_seat(attach)
        earlier = self._last if self._last and self._last.head.run == head.run else None
        if earlier and seat.epoch <= earlier.seat.epoch:
            raise RingError(f"{self._port.process} is listed twice, or was called too late")
        check_place(self._params, self._port.process, attach)
        # Elsewhere a copy that differs is passed over, and the head sends the layers.
        strict = bool(self._own and self._params.peers and attach.get("any_model") is not True)
        if self._own and strict:
            check_config(self._own, attach.get("manifest"))
        params = agree(self._params, self._given, seat, attach)
        if self._session:
            self._session.end(None)
            self._session = None
        if self._last and (params.cache_limit or not (earlier or strict)):
            self._make_room(self._last, seat)
        self._session = self._last = Session(
            self._port, self._computer, self._depot, params, head, seat, earlier
        )
        self._next_tick = 0
        self._computer.submit(self._experts.vacate)
        sending = Sending.of(params.comm.datatype, "comm_datatype" in self._given)
        self._port.board.reply(head.caller, Tag.ACCEPTED, sending._asdict() | {"strict": strict})

    def _make_room(self, last: Session, seat: Seat) -> None:
        """Layers that are held keep their place in the cache, which the new ones may need."""
        if (seat.model, seat.assignment) != (last.seat.model, last.seat.assignment):
            self._computer.submit(self._computer.keeper.drop)
