"""Where other threads hand their work to the head's compute thread, and learn of its end."""

import queue
import threading
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from pipeline.cluster.rank.compute_thread import JobQueue
from pipeline.errors import PipelineError, RingError

from .output.tasks import AnyTask
from .request import Request
from .scheduler import Scheduler

Result = TypeVar("Result")

_HUNG_S = 2.0  # the compute thread may hang while it samples, with the lock held


class RequestQueue:
    """The open requests, and an inbox of jobs, so that the scheduler and the model need no locks.

    `advance`, `requeue`, `progress`, `fail`, `fail_requests` and `idle` are the compute thread's.
    """

    def __init__(self, scheduler: Scheduler, expert_mode: str) -> None:
        self.expert_mode = expert_mode  # of a request that names none
        self.inbox = JobQueue()
        self.ended: Future[PipelineError | None] = Future()  # the failure, if there was one
        self.scheduled: dict[Request, None] = {}  # those that the scheduler has, the oldest first
        self.postponed: list[tuple[Callable[[], Any], Future[Any]]] = []  # until there is a ring
        self._scheduler = scheduler
        self._tasks: dict[Request, AnyTask] = {}
        self._lock = threading.RLock()  # a task ends once: by its logits, or by the engine's end

    @property
    def open(self) -> int:
        """How many requests have been submitted and have not ended. For any thread."""
        return len(self._tasks)

    @property
    def running(self) -> Collection[Request]:
        """The requests that have state on the ranks. Other threads may only count them."""
        return self._scheduler.running

    def set_expert_mode(self, mode: str) -> None:
        self.expert_mode = mode

    def submit(self, task: AnyTask, then: Callable[[], None]) -> None:
        """Open a request. `then` runs on the compute thread, once the scheduler has the request."""

        def add() -> None:
            self.scheduled[task.request] = None
            self._scheduler.add(task.request)
            then()

        while not self._lock.acquire(timeout=_HUNG_S):
            self.raise_if_ended()
        try:
            self.raise_if_ended()
            if not task.outcome.done():
                self._tasks[task.request] = task
                self.inbox.put(add)
        finally:
            self._lock.release()

    def cancel(self, task: AnyTask) -> None:
        self.inbox.put(partial(self.advance, task.request, lambda task: task.cancel()))

    def advance(self, request: Request, action: Callable[[AnyTask], None]) -> None:
        """Act on a request's task, if it is still open, and remove the request if that ends it."""
        with self._lock:
            if task := self._tasks.get(request):
                action(task)
                if task.outcome.done():
                    del self._tasks[request]
                    self.scheduled.pop(request, None)
                    self._scheduler.remove(request)

    def requeue(self) -> None:
        """The ranks have lost their state, so every running request waits to be replayed."""
        self._scheduler.reset()

    def progress(self) -> object:
        """A value that changes whenever the oldest request gets further. None with no request."""
        oldest = next(iter(self.scheduled), None)
        return oldest and (oldest, oldest.first_wanted)

    def fail(self, request: Request, error: PipelineError) -> None:
        self.advance(request, lambda task: task.outcome.set_exception(error))

    def fail_requests(self, error: PipelineError, begun_only: bool = False) -> None:
        for request in list(self.scheduled):
            if request.sequence >= 0 or not begun_only:
                self.fail(request, error)
        while self.postponed and not begun_only:
            self.postponed.pop()[1].set_exception(error)

    def idle(self, seconds: float) -> None:
        """Do the next job, if one comes within this time."""
        self.raise_if_ended()
        with suppress(queue.Empty):
            self.inbox.get(timeout=seconds)()

    def end(self, error: PipelineError | None) -> None:
        """Fail every open request. The first call counts."""
        is_locked = not self.ended.done() and self._lock.acquire(timeout=_HUNG_S)
        try:
            with suppress(InvalidStateError):
                self.ended.set_result(error)
                tasks, self._tasks = self._tasks, {}
                for task in tasks.values():
                    task.outcome.set_exception(error or RingError("the ring was closed"))
        finally:
            if is_locked:
                self._lock.release()
        self.inbox.put(lambda: None)

    def raise_if_ended(self) -> None:
        if self.ended.done():
            raise self.ended.result() or RingError("the ring is closed")

    def result(self, future: Future[Result]) -> Result:
        """Wait for something that the engine's end would leave undone."""
        either: list[Future[Any]] = [future, self.ended]
        wait(either, return_when=FIRST_COMPLETED)
        self.raise_if_ended()
        return future.result()
