"""The service that measures a rank for a planner elsewhere."""

import threading
from collections.abc import Callable
from functools import partial

from pipeline.address import parse_address
from pipeline.cluster.failures import reason_of
from pipeline.cluster.protocol import LinkRequest, LinkTimes, PlanTag, Refused, Tag, TimingRequest
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.comm.reactor import PeerId
from pipeline.comm.schema import Body
from pipeline.comm.wire import Message
from pipeline.errors import RingError
from pipeline.params import ContextParams

from .local_profile import LocalProfiler

_MAX_WAITING = 16


class Profiler:
    """Answers a planner's questions, each on a thread. Timings take turns, so none is disturbed."""

    def __init__(self, endpoint: Endpoint, params: ContextParams) -> None:
        self._endpoint, self._local_profiler = endpoint, LocalProfiler(params)
        self._places = threading.BoundedSemaphore(_MAX_WAITING)
        self._turn = threading.Lock()
        self._closed = False
        for tag in PlanTag:
            endpoint.route(tag, self._take)

    def close(self) -> None:
        self._closed = True

    def _check(self) -> None:
        if self._closed:
            raise RingError("the rank is closing")

    def _take(self, caller: PeerId, message: Message) -> None:
        job = self._job(message)
        if not self._places.acquire(blocking=False):
            raise RingError(f"{_MAX_WAITING} measurements are waiting here already")
        arguments = caller, message.tag, job
        threading.Thread(target=self._answer, args=arguments, name="profile", daemon=True).start()

    def _job(self, message: Message) -> Callable[[], Body]:
        """Checks the question now, and gives the work that answers it."""
        if message.tag == PlanTag.DESCRIBE:
            return self._local_profiler.describe
        if message.tag == PlanTag.TIME_MACHINE:
            return partial(self._time_machine, message.read(TimingRequest))
        asked = message.read(LinkRequest)
        address = str(parse_address(asked.address[:300]))
        if message.tag == PlanTag.EXPECT:
            return partial(self._expect, address)
        return lambda: LinkTimes(*self._local_profiler.time_link(address, asked.fresh, self._check))

    def _time_machine(self, asked: TimingRequest) -> Body:
        with self._turn:
            return self._local_profiler.time_machine(
                asked.sample, asked.has_experts, asked.fresh, self._check
            )

    def _expect(self, address: str) -> Body:
        self._endpoint.address_book.admit("profile", [address])
        return Body()

    def _answer(self, caller: PeerId, tag: str, job: Callable[[], Body]) -> None:
        try:
            answer = job()
        except Exception as error:  # the caller would otherwise wait for nothing
            tag, answer = Tag.REFUSED, Refused(reason_of(error))
        finally:
            self._places.release()
        reactor = self._endpoint.reactor
        reactor.call_soon(partial(reactor.reply, caller, tag, answer))
