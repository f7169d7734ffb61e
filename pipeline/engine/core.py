"""The head's computing thread, which takes jobs from its inbox and steps in circuit.py.

It serves one ring until that fails or a better one is ready. Then recovery.py forms the next.
"""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.head.coordinator import Coordinator, PresetInfo
from pipeline.cluster.plan import Planner
from pipeline.cluster.protocol import MAX_BYTES_IN_FLIGHT
from pipeline.cluster.rank.report import RankReport, parse_report
from pipeline.cluster.rank.runner_cache import RunnerCache
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.comm.codecs.datatypes import per_link, resolve
from pipeline.errors import PipelineError, RingError
from pipeline.model.blocks import forgets_after
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.params import CommParams, ContextParams
from pipeline.params.draft import DraftOptions
from pipeline.placement import Plan
from pipeline.system.watchdog import Watchdog

from .kv_cache.sequences import History
from .lifecycle.builder import RingBuilder
from .lifecycle.cache_setup import CacheSetup
from .lifecycle.monitor import Monitor
from .lifecycle.recovery import Recovery
from .lifecycle.status import RingStatus
from .output.tasks import AnyTask
from .request_queue import RequestQueue
from .scheduling.scheduler import Scheduler
from .sessions.manager import SessionManager
from .speculative.drafter import Drafter
from .speculative.memory import draft_memory
from .speculative.speculator import Setting, Speculator
from .step import Stepper

Result = TypeVar("Result")

_LULL_S = 0.5  # before an idle ring takes a worker in, since its caller may be about to close it


def _sparsity(config: ModelConfig) -> float:
    parts = [block.feed_forward for block in config.blocks]
    return max(part.count / part.used if isinstance(part, ExpertsConfig) else 1 for part in parts)


def _scheduler_for(params: ContextParams, config: ModelConfig, is_server: bool) -> Scheduler:
    return Scheduler(
        params.ranks,
        params.parallel,
        MAX_BYTES_IN_FLIGHT // (4 * config.hidden),
        params.chunk_size,
        min(forgets_after(block.mixer) for block in config.blocks),
        _sparsity(config),
        is_server=is_server,
    )


class Engine:
    """Any thread may call the public methods. `exits` is as for a Coordinator."""

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        planner: Planner,
        runner_cache: RunnerCache,
        exits: Callable[[], Mapping[str, int]],
        preset_info: PresetInfo,
        drafter: Callable[[], Drafter] | None = None,
        is_server: bool = False,
    ) -> None:
        self._params = params
        # With no cap, a server's requests live in the memory that a plan leaves free anyway.
        for_requests = params.request_memory if is_server and params.max_memory else 0
        planner.reserve(draft_memory(params), for_requests)
        self.expert_mode = params.expert_mode  # of a request that names none
        self._scheduler = _scheduler_for(params, checkpoint.config, is_server)
        self._request_queue = request_queue = RequestQueue(self._scheduler)
        self.ended, self.cancel = request_queue.ended, request_queue.cancel
        self._ready: Future[None] = Future()
        self._serving = False
        self._last_busy = 0.0
        head = (
            Coordinator(params, exits, self._tick, self._end, preset_info)
            if params.has_port
            else None
        )
        self._head = head
        self._watchdog = Watchdog(self._hang)
        hooks = request_queue, self._watchdog, self._returned, self._alarm
        self._builder = RingBuilder(params, checkpoint, planner, runner_cache, head, *hooks)
        self.speculator = Speculator(self._scheduler, _sparsity(checkpoint.config))
        self.drafts = self.speculator.totals
        self._stepper = Stepper(request_queue, self._builder, self.speculator)
        self._load_drafter = drafter
        self._recovery = Recovery(params, checkpoint, head, planner, self._builder, request_queue)
        self.sessions = SessionManager(
            params, checkpoint, self._builder, request_queue, self._with_a_ring
        )
        self.cache_setup = CacheSetup(
            params, checkpoint.config, self._builder, request_queue, self.sessions
        )
        self.monitor = Monitor(
            self, params, checkpoint, runner_cache, head, request_queue, preset_info
        )
        if head:
            head.start()
        self._thread = threading.Thread(target=self._run, name="compute", daemon=True)
        self._thread.start()

    def wait_until_ready(self) -> None:
        self._request_queue.result(self._ready)

    def submit(self, task: AnyTask) -> None:
        self._request_queue.submit(
            task, lambda: self._take_in_newcomers(bool(self._scheduler.running))
        )

    def forget(self, history: History) -> None:
        self._request_queue.inbox.put(partial(self._scheduler.cache_manager.forget, history))

    def set_comm(self, comm: CommParams) -> None:
        """Have every rank send this way from now on, even one that was given its own options.

        Meant for between requests: kept state is dropped when the codecs change. If a rank lacks
        a codec, this raises RingError and the ring goes on unchanged.
        """
        per_link(comm.datatype, self._params.ranks)

        def switch() -> None:
            self._builder.set_comm(comm)
            self._adopt()

        self._with_a_ring(switch)

    def set_drafting(self, options: DraftOptions, load: Callable[[], Drafter] | None) -> None:
        """Draft this way from now on, with what `open_drafter` gave. For between requests."""
        self._with_a_ring(lambda: self.speculator.use(options, load))

    def reports(self) -> list[RankReport]:
        while True:
            answers = self._with_a_ring(self._builder.reports)
            with suppress(RingFailure):  # then the next ring is asked
                return [parse_report(self._request_queue.result(answer)) for answer in answers]

    @property
    def plan(self) -> Plan:
        """The latest. There is one once the engine is ready."""
        assert self._builder.plan
        return self._builder.plan

    def status(self) -> RingStatus:
        """It never waits."""
        status = self._recovery.status()
        if not self.ended.done():
            return status
        error = self.ended.result()
        return replace(status, state="broken" if error else "closed", reason=str(error or ""))

    def close(self) -> None:
        self._end(None)
        self._let_go()
        if self._thread is not threading.current_thread():
            self._thread.join(0.5)  # a long batch or load ends by itself, and is not waited for

    def _returned(self, stage_link: StageLink, frames: list[bytes]) -> None:
        receive = partial(self._stepper.receive, stage_link, frames, time.perf_counter())
        self._request_queue.inbox.put(partial(self._watched, receive))

    def _watched(self, step: Callable[[], Result]) -> Result:
        with self._watchdog.step(self._params.peer_timeout):
            return step()

    def _hang(self, problem: str) -> None:
        """On the watchdog's thread. No other rank can take the head's place, so the run ends."""
        self._end(self._builder.own_failure(RingError(problem)))
        self._let_go()

    def _run(self) -> None:
        try:
            while not self.ended.done():
                self._recovery.form()
                if failure := self._serve():
                    self._recovery.handle_failure(failure)
        except PipelineError as error:
            self._end(error)
        except Exception as error:
            self._end(self._builder.own_failure(error))
        self.speculator.use(self._params, None)
        self._builder.drop_weights()  # now, whoever still holds the ring
        self._let_go()

    def _serve(self) -> RingFailure | None:
        """Until the ring fails, the engine ends, or it is time for the next ring."""
        ring, inbox, ended = self._builder.active_ring, self._request_queue.inbox, self.ended
        assert ring
        self._scheduler.adopt(ring.plan)
        self._adopt()
        if not self._ready.done():
            self.speculator.use(self._params, self._load_drafter)
            self._ready.set_result(None)
        self._serving = busy = True
        try:
            while self._request_queue.postponed:
                self._do(*self._request_queue.postponed.pop(0))
            while self._serving and not ended.done():
                if not busy:
                    inbox.get()()
                while self._serving and not inbox.empty():
                    inbox.get()()
                busy = self._serving and self._watched(partial(self._stepper.step, ring))
                if busy and self._recovery.outgrows_gpus():
                    break
        except RingFailure as failure:
            return failure
        except PipelineError as error:
            self._builder.drop_weights()  # it may have stopped half way through anything
            return self._builder.own_failure(error)
        finally:
            self._serving = False
        return None

    def _adopt(self) -> None:
        """A ring begins to serve, or its codecs have been switched."""
        ring, links = self._builder.active_ring, self._builder.link_codecs.links
        assert ring
        shows = any(resolve(link.entry).plugin for link in links) or bool(self._params.dump_folder)
        self.speculator.fit(Setting(len(ring.plan.members), ring.laps, shows, ring.recorder))
        self.cache_setup.adopt()

    def _take_in_newcomers(self, busy: bool) -> None:
        if self._serving and self._recovery.tend_newcomers(busy):
            self._serving = False

    def _tick(self) -> None:
        """On the port's thread."""

        def look() -> None:
            self._take_in_newcomers(lately or bool(self._request_queue.prompt_lengths))

        if self._request_queue.prompt_lengths:
            self._last_busy = time.monotonic()
        lately = time.monotonic() <= self._last_busy + _LULL_S
        if self._serving:
            self._request_queue.inbox.put(look)

    def _alarm(self, failure: RingFailure) -> None:
        """On the port's thread."""
        if self._params.on_failure == "fail" and failure.fault not in (Fault.WORK, Fault.DEVICE):
            self._end(failure)
        elif not self.ended.done():
            self._recovery.alarm(failure)
            self._request_queue.inbox.put(self._builder.check)

    def _with_a_ring(self, job: Callable[[], Result]) -> Result:
        """Do it on the computing thread, as soon as a ring serves."""
        future: Future[Result] = Future()
        self._request_queue.inbox.put(partial(self._do, job, future))
        return self._request_queue.result(future)

    def _do(self, job: Callable[[], Result], future: Future[Result]) -> None:
        if not self._serving:
            self._request_queue.postponed.append((job, future))
            return
        try:
            future.set_result(job())
        except PipelineError as error:
            future.set_exception(error.as_error() if isinstance(error, RingFailure) else error)

    def _end(self, error: Exception | None) -> None:
        if error is not None and not isinstance(error, PipelineError):
            error = self._builder.own_failure(error)
        self._request_queue.end(error.as_error() if isinstance(error, RingFailure) else error)

    def _let_go(self) -> None:
        error = str(self.ended.result() or "")
        self._watchdog.close()
        if self._head:
            self._head.close(error)
        self._builder.end_trace(error)
