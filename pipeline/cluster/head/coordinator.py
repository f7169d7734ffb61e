"""The head's port, and the thread that tends it: the roster, the services and the current epoch."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TypeVar

from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.protocol import Tag
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.transport.heartbeat import ping_interval
from pipeline.comm.reactor import Event, PeerId
from pipeline.comm.wire import Message
from pipeline.errors import RingError
from pipeline.params import ContextParams

from .epoch import HeadEpoch
from .membership import Member, Membership
from .membership import PresetInfo as PresetInfo
from .preload import Preload

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_HURRIED_TICK_S = 0.05  # while an epoch begins or ends


class Coordinator:
    """`tick` and `fail` run on the port's thread: now and then, and if that thread itself fails.

    `exits` gives the status of each --local worker whose process has ended since the last call.
    """

    def __init__(
        self,
        params: ContextParams,
        exits: Callable[[], Mapping[str, int]],
        tick: Callable[[], None],
        fail: Callable[[Exception], None],
        preset_info: PresetInfo,
    ) -> None:
        self.preset_info = preset_info
        self._exits, self._tick_hook, self._fail = exits, tick, fail
        self.run = secrets.randbits(62)  # names this head to its workers; epochs count on from it
        self.epoch: HeadEpoch | None = None
        self.preload: Preload | None = None
        with ExitStack() as stack:
            self.endpoint = endpoint = Endpoint(params)
            stack.callback(endpoint.reactor.close)
            endpoint.route(Tag.PIPELINE_ATTACH, self._refuse_a_rival)
            endpoint.busy = lambda run: "it is a head"
            self.membership = Membership(
                endpoint, self.run, params.named_workers, self._lost, preset_info
            )
            self._finder = None
            if params.discover:
                from pipeline.cluster.discovery import Finder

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
        self.endpoint.reactor.call_soon(run)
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
        interval, next_tick = ping_interval(self.endpoint.params.peer_timeout), 0.0
        try:
            while self._goodbye is None or self.epoch:
                wait = next_tick - time.monotonic()
                if self.epoch and not self.epoch.is_settled:
                    wait = min(wait, _HURRIED_TICK_S)
                for event in self.endpoint.reactor.poll(wait):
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
            self.membership.dismiss(self._goodbye or "")
            self.parts.close()

    def _tick(self) -> None:
        for address, status in self._exits().items():
            member = self.membership.members[address]
            how = f"signal {-status}" if status < 0 else f"status {status}"
            self.membership.lose(member, f"{member.name} is lost: its process ended with {how}")
        if self._finder and self._looking:
            self.membership.hear_of(self._finder.addresses())
        self.membership.tick()
        if self.epoch:
            self.epoch.tick()
        self._tick_hook()

    def _handle(self, event: Event) -> None:
        if member := self.membership.owner(event):
            self.membership.notice(member, event)
            if self.epoch:
                self.epoch.hear(member, event)
            if self.preload:
                self.preload.hear(member, event)
        elif not (self.epoch and self.epoch.handle(event)):
            self.endpoint.answer(event)

    def _lost(self, member: Member) -> None:
        epoch = self.epoch
        said = epoch and member in epoch.ranks and not epoch.failure
        if epoch and member in epoch.ranks:
            epoch.fail(RingFailure(member.problem, Fault.RANK, member.address))
        if not said and self._goodbye is None and self.endpoint.params.on_failure != "fail":
            log.warning("%s", member.problem)

    def _refuse_a_rival(self, caller: PeerId, message: Message) -> None:
        raise RingError(f"rank 0 is taken twice: {self.endpoint.process} is a head too")
