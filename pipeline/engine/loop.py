"""The head's computing thread. A step is: choose a batch, run our layers, pass it on.

Other threads reach it only through its inbox, so the scheduler and the model need no locks.
"""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from ..batch import Batch
from ..cluster.head import Head
from ..cluster.protocol import MAX_BYTES_IN_FLIGHT, Tag, rank_name
from ..cluster.report import RankReport, make_report, parse_report, rss
from ..cluster.steering import Steering
from ..datatypes import per_link
from ..errors import InputError, PipelineError, RingError
from ..kernels.interface import Floats
from ..model.blocks import forgets_after
from ..model.checkpoint import Checkpoint
from ..model.config import ModelConfig
from ..model.config.feed_forward import ExpertsConfig
from ..model.manifest import verify_download
from ..model.share import Backends, Share, require_finite
from ..params import CommParams, ContextParams
from ..trace.recorder import Kind, Recorder
from ..trace.tracer import Tracer
from .history import History
from .scheduler import Request, Scheduler
from .tasks import AnyTask

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_LOGIT_ROWS = 32  # at a time, since a row is as long as the vocabulary


def _scheduler_for(params: ContextParams, config: ModelConfig) -> Scheduler:
    parts = [block.feed_forward for block in config.blocks]
    return Scheduler(
        params.ranks,
        params.parallel,
        MAX_BYTES_IN_FLIGHT // (4 * config.hidden),
        params.chunk_size,
        min(forgets_after(block.mixer) for block in config.blocks),
        max(part.count / part.used if isinstance(part, ExpertsConfig) else 1 for part in parts),
    )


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
        self._scheduler = _scheduler_for(params, checkpoint.config)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._tasks: dict[Request, AnyTask] = {}
        self._prompt_lengths: dict[Request, int] = {}
        self._lock = threading.RLock()  # a task ends once: by its logits, or by the engine's end
        self._idle_rss = rss()
        self._loaded: Future[None] = Future()
        self.ended: Future[PipelineError | None] = Future()  # the failure, if there was one
        self._steering = Steering(self._ask, params.ranks, checkpoint.config.hidden)
        self._tracer = tracer = None
        if params.trace:
            self._tracer = tracer = Tracer(params.trace, params.model, placement, params.peers)
        self._recorder = tracer.recorder if tracer else Recorder()
        self._head = None
        if params.ranks > 1:
            self._head = Head(
                params, checkpoint, placement, self._returned, self._end, check, tracer
            )
        if tracer:
            tracer.start()
        self._thread = threading.Thread(
            target=self._run, args=(backends, placement[0]), name="compute", daemon=True
        )
        self._thread.start()

    def wait_until_ready(self) -> None:
        self._await(self._loaded)
        if self._head:
            self._await(self._head.ready)
            self._steering.start(self._head.links)

    def set_comm(self, comm: CommParams) -> None:
        """Have every rank send this way from now on, even one that was given its own options.

        Meant for between requests: what is cached stays as the old codec left it. If a rank lacks
        a codec, this raises RingError and the ring goes on unchanged.
        """
        self._raise_if_ended()
        per_link(comm.datatype, self._params.ranks)
        if self._head:
            self._steering.switch(comm)

    def submit(self, task: AnyTask) -> None:
        with self._lock:
            self._raise_if_ended()
            if not task.outcome.done():
                self._tasks[task.request] = task
                self._inbox.put(partial(self._add, task.request))

    def cancel(self, task: AnyTask) -> None:
        self._inbox.put(partial(self._advance, task.request, lambda task: task.cancel()))

    def forget(self, history: History) -> None:
        self._inbox.put(partial(self._scheduler.forget, history))

    def reports(self) -> list[RankReport]:
        answers = [self._put(rank, Tag.REPORT, {}) for rank in range(self._params.ranks)]
        return [parse_report(self._await(answer)) for answer in answers]

    def close(self) -> None:
        self._end(None)
        self._let_go()
        if self._thread is not threading.current_thread():
            self._thread.join(0.5)  # a long batch or load ends by itself, and is not waited for

    def _let_go(self) -> None:
        error = str(self.ended.result() or "")
        if self._head:
            self._head.close(error)
        if self._tracer:
            self._tracer.close(error)

    def _ask(self, rank: int, tag: Tag, meta: dict[str, Any]) -> dict[str, Any]:
        return self._await(self._put(rank, tag, meta))

    def _put(self, rank: int, tag: Tag, meta: dict[str, Any]) -> Future[dict[str, Any]]:
        if self._head and rank:
            return self._head.ask(rank, tag, meta)
        answer: Future[dict[str, Any]] = Future()
        self._inbox.put(lambda: answer.set_result(self._answer(tag, meta)))
        return answer

    def _answer(self, tag: Tag, meta: dict[str, Any]) -> dict[str, Any]:
        if not self._head:  # which has no link, and so is asked for nothing else
            return asdict(make_report(0, self._share, self._idle_rss))
        return self._head.duties.answer(
            tag, meta, self._share, self._idle_rss, self._raise_if_ended, self._ends.logits
        )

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
        self._let_go()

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
            checkpoint,
            backends,
            layers,
            params.quant,
            params.cache_type,
            self._raise_if_ended,
            params.context,
        )
        self._ends = self._share.load_ends()
        self._loaded.set_result(None)

    def _add(self, request: Request) -> None:
        self._prompt_lengths[request] = len(request.tokens)
        self._scheduler.add(request)

    def _step(self) -> bool:
        work = self._scheduler.next_work()
        if work is None:
            return False
        self._recorder.lap(Kind.WAIT, work.batch)
        x = self._share.forward(work.batch, self._ends.embed(work.tokens))
        self._recorder.lap(Kind.COMPUTE, work.batch)
        if self._head:
            self._head.hop.send(self._marked(work.batch), x)
        else:
            self._complete(work.batch, x)
        return True

    def _marked(self, batch: Batch) -> Batch:
        """With its decoding sequences named, if any link codes those apart."""
        if not self._steering.has_auto:
            return batch
        # By position: a prompt's last chunk is one token too if its neighbours left no more room,
        # and they must not change how it is coded.
        ends = {request.sequence: length for request, length in self._prompt_lengths.items()}
        spans = [span for span in batch.spans if span.start >= ends[span.sequence]]
        return batch._replace(decoding=tuple(span.sequence for span in spans))

    def _returned(self, frames: list[bytes]) -> None:
        self._inbox.put(partial(self._receive, frames))

    def _receive(self, frames: list[bytes]) -> None:
        if self._head:
            batch, x = self._head.hop.receive(frames)
            self._complete(batch._replace(decoding=()) if batch.decoding else batch, x)

    def _complete(self, batch: Batch, x: Floats) -> None:
        owners = self._scheduler.complete(batch)
        for first in range(0, len(owners), _LOGIT_ROWS):
            logits = self._ends.logits(x[first : first + _LOGIT_ROWS])
            require_finite(logits, "the output matrix")
            self._recorder.lap(Kind.OUTPUT, batch)
            for request, row in zip(owners[first:], logits, strict=False):
                if request:
                    self._advance(request, lambda task: task.take(row))  # noqa: B023
            self._recorder.lap(Kind.SAMPLE, batch)

    def _advance(self, request: Request, action: Callable[[AnyTask], None]) -> None:
        with self._lock:
            if task := self._tasks.get(request):
                action(task)
                if task.outcome.done():
                    del self._tasks[request]
                    self._prompt_lengths.pop(request, None)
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
