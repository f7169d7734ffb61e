"""The blocking steps of a swap: what can be checked beforehand, and making the next ring."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ..engine.ring import Ring
from ..params import ContextParams

Result = TypeVar("Result")


def in_thread(job: Callable[[], Result]) -> asyncio.Future[Result]:
    """On a thread of its own, so that a download holds up neither other jobs nor the exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="swap", daemon=True).start()
    return asyncio.wrap_future(future)


def check_ring(params: ContextParams, present: Ring) -> None:
    Ring(params).close()


def successor(params: ContextParams, present: Ring) -> Ring:
    return Ring(params)
