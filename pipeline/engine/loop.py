"""The head's computing thread. A step is: choose a batch, run our layers, pass it on.

Other threads reach it only through its inbox, so the scheduler and the model need no locks.
"""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ..batch import Batch
from ..cluster.head import Head
from ..cluster.protocol import MAX_BYTES_IN_FLIGHT, rank_name
from ..cluster.report import RankReport, make_report, rss
from ..errors import InputError, PipelineError, RingError
from ..kernels.interface import Floats
from ..model.checkpoint import Checkpoint
from ..model.manifest import verify_download
from ..model.share import Backends, Share, require_finite
from ..params import ContextParams
from .scheduler import History, Request, Scheduler
from .tasks import AnyTask

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_LOGIT_ROWS = 32  # at a time, since a row is as long as the vocabulary


class Engine:
    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        backends: Backends,
        placement: list[range],
        check: Callable[[], None],
    ) -> None:
        self._params, self._checkpoint = params, checkpoint
        max_tokens = MAX_BYTES_IN_FLIGHT // (4 * checkpoint.config.hidden)
        self._scheduler = Scheduler(params.ranks, params.parallel, max_tokens, params.chunk_size)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._tasks: dict[Request, AnyTask] = {}
        self._lock = threading.RLock()  # a task ends once: by its logits, or by the engine's end
        self._idle_rss = rss()
        self._loaded: Future[None] = Future()
        self.ended: Future[PipelineError | None] = Future()  # the failure, if there was one
        self._head = None
        if params.ranks > 1:
            self._head = Head(params, checkpoint, placement, self._returned, self._end, check)
        self._thread = threading.Thread(
            target=self._run, args=(backends, placement[0]), name="compute", daemon=True
        )
        self._thread.start()

    def wait_until_ready(self) -> None:
        self._await(self._loaded)
        if self._head:
            self._await(self._head.ready)

    def submit(self, task: AnyTask) -> None:
        with self._lock:
            self._raise_if_ended()
            if not task.outcome.done():
                self._tasks[task.request] = task
                self._inbox.put(partial(self._scheduler.add, task.request))

    def cancel(self, task: AnyTask) -> None:
        self._inbox.put(partial(self._advance, task.request, lambda task: task.cancel()))

    def forget(self, history: History) -> None:
        self._inbox.put(partial(self._scheduler.forget, history))

    def reports(self) -> list[RankReport]:
        def report() -> None:
            sent = self._head.hop.bytes_sent if self._head else 0
            own.set_result(make_report(0, self._share, sent, self._idle_rss))

        own: Future[RankReport] = Future()
        self._inbox.put(report)
        others = self._head.ask_for_reports() if self._head else []
        return [self._await(future) for future in (own, *others)]

    def close(self) -> None:
        self._end(None)
        if self._head:
            self._head.close(str(self.ended.result() or ""))
        if self._thread is not threading.current_thread():
            self._thread.join(0.5)  # a long batch or load ends by itself, and is not waited for

    def _run(self, backends: Backends, layers: range) -> None:
        try:
            self._load(backends, layers)
            busy = False
            while not self.ended.done():
                if not busy:
                    self._inbox.get()()
                while not self._inbox.empty():
                    self._inbox.get()()
                busy = self._step()
            del self._share, self._ends  # the weights go now, whoever still holds the ring
        except InputError as error:
            self._end(error)
        except Exception as error:
            self._end(self._as_failure(error))
        if self._head:
            self._head.close(str(self.ended.result() or ""))

    def _as_failure(self, error: Exception) -> RingError:
        reason = error if isinstance(error, PipelineError) else repr(error)
        failure = RingError(f"{rank_name(self._params, 0)}: {reason}")
        failure.__cause__ = error
        return failure

    def _load(self, backends: Backends, layers: range) -> None:
        params, checkpoint = self._params, self._checkpoint
        if self._head:
            self._head.send_manifests()
        names = checkpoint.end_tensors() + checkpoint.layer_tensors(layers)
        checkpoint.fetch(names)
        verify_download(checkpoint, names)
        self._share = Share(
            checkpoint, backends, layers, params.quant, params.cache_type, self._raise_if_ended
        )
        self._ends = self._share.load_ends()
        self._loaded.set_result(None)

    def _step(self) -> bool:
        work = self._scheduler.next_work()
        if work is None:
            return False
        x = self._share.forward(work.batch, self._ends.embed(work.tokens))
        if self._head:
            self._head.hop.send(work.batch, x)
        else:
            self._complete(work.batch, x)
        return True

    def _returned(self, batch: Batch, x: Floats) -> None:
        self._inbox.put(partial(self._complete, batch, x))

    def _complete(self, batch: Batch, x: Floats) -> None:
        owners = self._scheduler.complete(batch)
        for first in range(0, len(owners), _LOGIT_ROWS):
            logits = self._ends.logits(x[first : first + _LOGIT_ROWS])
            require_finite(logits, "the output matrix")
            for request, row in zip(owners[first:], logits, strict=False):
                if request:
                    self._advance(request, lambda task: task.take(row))  # noqa: B023

    def _advance(self, request: Request, action: Callable[[AnyTask], None]) -> None:
        with self._lock:
            if task := self._tasks.get(request):
                action(task)
                if task.outcome.done():
                    del self._tasks[request]
                    self._scheduler.remove(request)

    def _end(self, error: Exception | None) -> None:
        """Fail every open request. Any thread may call this, and the first call counts."""
        if error is not None and not isinstance(error, PipelineError):
            error = self._as_failure(error)
        with self._lock, suppress(InvalidStateError):
            self.ended.set_result(error)
            tasks, self._tasks = self._tasks, {}
            for task in tasks.values():
                task.outcome.set_exception(error or RingError("the ring was closed"))
        self._inbox.put(lambda: None)

    def _raise_if_ended(self) -> None:
        if self.ended.done():
            raise self.ended.result() or RingError("the ring is closed")

    def _await(self, future: Future[Result]) -> Result:
        either: list[Future[Any]] = [future, self.ended]
        wait(either, return_when=FIRST_COMPLETED)
        self._raise_if_ended()
        return future.result()
