"""The head's port, and the thread that tends it: the roster, the services and the current epoch."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TypeVar

from ..comm.links import Caller, Event
from ..comm.wire import Message
from ..errors import RingError
from ..params import ContextParams
from .epoch import Epoch
from .port import Port
from .preload import Preload
from .protocol import Tag
from .roster import Lineup as Lineup
from .roster import Member, Roster
from .setback import Fault, Setback
from .watch import ping_interval

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_HURRIED_TICK_S = 0.05  # while an epoch begins or ends


class Head:
    """`tick` and `fail` run on the port's thread: now and then, and if that thread itself fails.

    `exits` gives the status of each --local worker whose process has ended since the last call.
    """

    def __init__(
        self,
        params: ContextParams,
        exits: Callable[[], Mapping[str, int]],
        tick: Callable[[], None],
        fail: Callable[[Exception], None],
        lineup: Lineup,
    ) -> None:
        self.lineup = lineup
        self._exits, self._tick_hook, self._fail = exits, tick, fail
        self.run = secrets.randbits(62)  # names this head to its workers; epochs count on from it
        self.epoch: Epoch | None = None
        self.preload: Preload | None = None
        with ExitStack() as stack:
            self.port = port = Port(params)
            stack.callback(port.board.close)
            port.route(Tag.PIPELINE_ATTACH, self._refuse_a_rival)
            port.busy = lambda run: "it is a head"
            self.roster = Roster(port, self.run, params.named_workers, self._lost, lineup)
            self._finder = None
            if params.discover:
                from .discovery import Finder

                self._finder = Finder(params)
                stack.callback(self._finder.close)
            self.parts = stack.pop_all()
        self._looking = False
        self._goodbye: str | None = None
        self._thread = threading.Thread(target=self._run, name="control", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Run it on the port's thread, unless the port closes first."""

        def run() -> None:
            try:
                result.set_result(function())
            except RingError as error:
                result.set_exception(error)

        result: Future[Result] = Future()
        self.port.board.call_soon(run)
        return result

    def look(self) -> None:
        """Enrol the workers that have been discovered, now and from now on. For `call`."""
        self._looking = True
        self._tick()

    def end_preload(self) -> None:
        """For `call`."""
        preload, self.preload = self.preload, None
        if preload:
            preload.end()

    def close(self, error: str = "") -> None:
        """Let the workers go, telling them why if the run failed."""
        self.call(lambda: setattr(self, "_goodbye", self._goodbye or error))
        if self._thread is not threading.current_thread():  # a finaliser may run on any thread
            self._thread.join()

    def _run(self) -> None:
        interval, next_tick = ping_interval(self.port.params.peer_timeout), 0.0
        try:
            while self._goodbye is None or self.epoch:
                wait = next_tick - time.monotonic()
                if self.epoch and not self.epoch.is_settled:
                    wait = min(wait, _HURRIED_TICK_S)
                for event in self.port.board.poll(wait):
                    self._handle(event)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + interval
                    self._tick()
                if epoch := self.epoch:
                    if self._goodbye is not None:
                        epoch.end()
                    epoch.advance()
                    if epoch.over.done():
                        self.epoch = None
        except Exception as error:
            self._goodbye = str(error)
            self._fail(error)
        finally:
            self.roster.dismiss(self._goodbye or "")
            self.parts.close()

    def _tick(self) -> None:
        for address, status in self._exits().items():
            member = self.roster.members[address]
            how = f"signal {-status}" if status < 0 else f"status {status}"
            self.roster.lose(member, f"{member.name} is lost: its process ended with {how}")
        if self._finder and self._looking:
            self.roster.hear_of(self._finder.addresses())
        self.roster.tick()
        if self.epoch:
            self.epoch.tick()
        self._tick_hook()

    def _handle(self, event: Event) -> None:
        if member := self.roster.owner(event):
            self.roster.notice(member, event)
            if self.epoch:
                self.epoch.hear(member, event)
            if self.preload:
                self.preload.hear(member, event)
        elif not (self.epoch and self.epoch.handle(event)):
            self.port.answer(event)

    def _lost(self, member: Member) -> None:
        epoch = self.epoch
        said = epoch and member in epoch.ranks and not epoch.failure
        if epoch and member in epoch.ranks:
            epoch.fail(Setback(member.problem, Fault.RANK, member.address))
        if not said and self._goodbye is None and self.port.params.on_failure != "fail":
            log.warning("%s", member.problem)

    def _refuse_a_rival(self, caller: Caller, message: Message) -> None:
        raise RingError(f"rank 0 is taken twice: {self.port.process} is a head too")
