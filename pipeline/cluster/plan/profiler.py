"""The service that measures a rank for a planner elsewhere."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from pipeline.address import parse_address
from pipeline.cluster.protocol import Tag
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.comm.reactor import PeerId
from pipeline.comm.wire import Message, field
from pipeline.errors import PipelineError, RingError
from pipeline.params import ContextParams

from .local_profile import LocalProfiler
from .profile import PlanTag, as_meta, parse_sample

_MAX_WAITING = 16


def _address(meta: dict[str, Any]) -> str:
    return str(parse_address(field(meta, "address", str)[:300]))


class Profiler:
    """Each question has a thread, and timings take turns, so that none disturbs another."""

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
        job = self._job(message.tag, message.meta)
        if not self._places.acquire(blocking=False):
            raise RingError(f"{_MAX_WAITING} measurements are waiting here already")
        arguments = caller, message.tag, job
        threading.Thread(target=self._answer, args=arguments, name="profile", daemon=True).start()

    def _job(self, tag: str, meta: dict[str, Any]) -> Callable[[], dict[str, Any]]:
        local_profiler = self._local_profiler
        if tag == PlanTag.DESCRIBE:
            return lambda: as_meta(local_profiler.describe())
        if tag == PlanTag.EXPECT:
            return partial(self._expect, _address(meta))
        fresh = field(meta, "fresh", bool)
        if tag == PlanTag.TIME_LINK:
            address = _address(meta)
            return lambda: local_profiler.time_link(address, fresh, self._check)._asdict()
        sample, has_experts = parse_sample(meta.get("sample")), field(meta, "has_experts", bool)

        def time_machine() -> dict[str, Any]:
            with self._turn:
                return as_meta(local_profiler.time_machine(sample, has_experts, fresh, self._check))

        return time_machine

    def _expect(self, address: str) -> dict[str, Any]:
        self._endpoint.address_book.admit("profile", [address])
        return {}

    def _answer(self, caller: PeerId, tag: str, job: Callable[[], dict[str, Any]]) -> None:
        try:
            meta = job()
        except Exception as error:  # the caller would otherwise wait for nothing
            reason = str(error) if isinstance(error, PipelineError) else repr(error)
            tag, meta = Tag.REFUSED, {"reason": reason}
        finally:
            self._places.release()

        def reply() -> None:
            self._endpoint.reactor.reply(caller, tag, meta)

        self._endpoint.reactor.call_soon(reply)
