"""The head's compute thread: it schedules batches, runs its layers, and samples what comes back.

It serves one ring until that fails or a better one is ready, and then has Recovery form the next.
"""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from functools import partial
from time import perf_counter
from typing import TypeVar

from pipeline.batch import LOGIT_ROWS, Batch
from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.head.coordinator import Coordinator, PresetInfo
from pipeline.cluster.head.epoch import RingListener
from pipeline.cluster.plan import Planner
from pipeline.cluster.protocol import MAX_BYTES_IN_FLIGHT, RankReport
from pipeline.cluster.rank.model_runner import ModelRunner
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.comm.codecs.datatypes import per_link
from pipeline.errors import DeviceError, GroupError, PipelineError, RingError
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.encoder.bert_files import encoders_memory
from pipeline.model.shard import Work, require_finite
from pipeline.params import CommParams, ContextParams, DraftOptions
from pipeline.placement import Plan
from pipeline.system.watchdog import Watchdog
from pipeline.trace.recorder import Kind

from .image_feed import ImageEncoder, ImageFeed, room_on_head
from .lifecycle.builder import ActiveRing, RingBuilder
from .lifecycle.cache_setup import CacheSetup, cache_config
from .lifecycle.monitor import Monitor
from .lifecycle.recovery import Recovery, RingStatus
from .output.tasks import AnyTask
from .request import Pin, Request
from .request_queue import RequestQueue
from .scheduler import Scheduler
from .sessions import SessionManager
from .speculative.drafters import Drafter, LayerLoader, draft_memory
from .speculative.layer_drafter import Ends
from .speculative.speculator import Setting, Speculator

Result = TypeVar("Result")

_LULL_S = 0.5  # before an idle ring takes a worker in, since its caller may be about to close it
_REPORT_ATTEMPTS = 3


def _sparsity(config: ModelConfig) -> float:
    """How many experts the model has for each one that a token uses."""
    parts = [block.feed_forward for block in config.blocks]
    return max(part.count / part.used if isinstance(part, ExpertsConfig) else 1 for part in parts)


class EngineCore(RingListener):
    """Runs requests on a ring, on a compute thread that starts when this is made.

    Any thread may call the public methods, and the reactor thread calls those that begin with
    `on_`. `exits` gives the status of each --local worker that has ended since the last call.
    """

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        planner: Planner,
        runner: ModelRunner,
        exits: Callable[[], Mapping[str, int]],
        preset_info: PresetInfo,
        turn_ends: Collection[int],
        drafter: Callable[[], Drafter] | None = None,
        is_server: bool = False,
        shows_start: bool = False,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        self._params = params
        # With no cap, a server's requests live in the memory that a plan leaves free anyway.
        for_requests = params.request_memory if is_server and params.max_memory else 0
        for_encoders = encoders_memory(params.encoder, params.quant)
        self._scheduler = scheduler = Scheduler(
            params.stages,
            params.parallel,
            MAX_BYTES_IN_FLIGHT // (4 * checkpoint.config.width),
            params.chunk_size,
            cache_config(params, checkpoint.config, turn_ends),
            _sparsity(checkpoint.config),
            is_server=is_server,
        )
        self._cache_manager = cache_manager = scheduler.cache_manager
        self._request_queue = requests = RequestQueue(scheduler, params.expert_mode)
        self.ended = requests.ended
        self._images = ImageFeed(image_encoder, requests) if image_encoder else None
        self._ready: Future[None] = Future()
        self._serving = False
        self._marks_decoding = False  # a link codes decode rows in another way than a prompt's
        self._vocabulary, self._shared_logits = checkpoint.config.vocabulary, 0
        self._needs_ids = checkpoint.config.needs_ids or params.dump_tokens
        self._last_busy = 0.0
        self._load_drafter = drafter
        head = Coordinator(params, exits, preset_info, listener=self) if params.has_port else None
        self._coordinator = head
        self._watchdog = watchdog = Watchdog(self._on_hang)
        builder = RingBuilder(params, checkpoint, planner, runner, head, requests, watchdog)
        self._builder, builder.predicts = builder, shows_start
        builder.has_served = preset_info.succession is not None
        draft, other = room_on_head(draft_memory(params, checkpoint), image_encoder)
        builder.reserve(draft, other + for_requests + for_encoders)
        self.unloads = False  # whether the workers are to free their layers when this closes
        self._recovery = Recovery(builder)
        if isinstance(drafter, LayerLoader) and drafter.is_optional:
            builder.spare_drafter = drafter
        if image_encoder and image_encoder.is_optional:
            builder.spare_tower = image_encoder
        ends = Ends(builder.embed, builder.logits)
        self.speculator = Speculator(scheduler, _sparsity(checkpoint.config), ends)
        self.sessions = SessionManager(builder, cache_manager, self._with_a_ring)
        vision = image_encoder.vision if image_encoder else None
        whole_rows = vision.most_rows if vision and vision.both_ways else 0
        self.cache_setup = CacheSetup(builder, cache_manager, whole_rows)
        self.monitor = Monitor(builder, self._recovery, preset_info)
        if head:
            head.start()
        self._thread = threading.Thread(target=self._run, name="compute", daemon=True)
        self._thread.start()

    # For any thread.

    @property
    def expert_mode(self) -> str:
        """The mode of a request that names none."""
        return self._request_queue.expert_mode

    def wait_until_ready(self) -> None:
        self._request_queue.result(self._ready)

    def submit(self, task: AnyTask) -> None:
        def when_scheduled() -> None:
            if self._images and task.request.images:
                self._images.open[task.request] = None
            self._take_in_newcomers(bool(self._scheduler.running))

        self._request_queue.submit(task, when_scheduled)

    def cancel(self, task: AnyTask) -> None:
        self._request_queue.cancel(task)

    def unpin(self, pin: Pin) -> None:
        """Let go of a conversation's state, once its last turn has ended."""
        self._request_queue.inbox.put(lambda: self._cache_manager.cache.unpin(pin))

    def set_comm(self, comm: CommParams) -> None:
        """Have every rank send this way from now on, even one that was given its own options.

        Meant for between requests: kept state is dropped when the codecs change. If a rank lacks
        a codec, this raises RingError and the ring goes on unchanged.
        """
        per_link(comm.datatype, self._params.stages)

        def switch() -> None:
            self._builder.set_comm(comm)
            self._adopt()

        self._with_a_ring(switch)

    def set_drafting(self, options: DraftOptions, load: Callable[[], Drafter] | None) -> None:
        """Draft this way from now on, with what `open_drafter` gave. For between requests."""
        self._with_a_ring(lambda: self.speculator.use(options, load))

    def reports(self) -> list[RankReport]:
        """Each rank's report. If the ring fails meanwhile, the next one is asked."""
        errors = 0  # in the ranks' own work, which may be the report itself and so recur for ever
        while True:
            answers = self._with_a_ring(self._builder.reports)
            try:
                return [self._request_queue.result(answer) for answer in answers]
            except RingFailure as failure:
                cause = failure.__cause__
                if isinstance(cause, RingFailure) and cause.fault == Fault.WORK:
                    errors += 1
                    if errors == _REPORT_ATTEMPTS:
                        raise cause.as_error() from None

    @property
    def plan(self) -> Plan:
        """The latest plan. There is one once the engine is ready."""
        assert self._builder.plan
        return self._builder.plan

    def status(self) -> RingStatus:
        """What the ring is doing. This never waits."""
        return self._recovery.status()

    def close(self) -> None:
        self._end(None)
        self._release()
        if self._thread is not threading.current_thread():
            self._thread.join(0.5)  # a long batch or load ends by itself, and is not waited for

    # For the reactor thread, which hands all work to the compute thread.

    def on_batch(self, link: StageLink) -> None:
        self._request_queue.inbox.put(partial(self._receive, link, perf_counter()))

    def on_failure(self, failure: RingFailure) -> None:
        if self._params.on_failure == "fail" and failure.fault not in (Fault.WORK, Fault.DEVICE):
            self._end(failure)
        elif not self.ended.done():
            self._recovery.note_failure(failure)
            self._request_queue.inbox.put(self._builder.check)

    def on_tick(self) -> None:
        def look_around() -> None:
            busy = was_busy_lately or bool(self._request_queue.scheduled)
            self._take_in_newcomers(busy)
            is_idle = self._serving and not (busy or self._request_queue.open)
            if is_idle and not self._builder.codecs.is_fitting:
                self._follow_links()

        if self._request_queue.scheduled:
            self._last_busy = time.monotonic()
        was_busy_lately = time.monotonic() <= self._last_busy + _LULL_S
        if self._serving:
            self._request_queue.inbox.put(look_around)

    def on_crash(self, error: Exception) -> None:
        self._end(error)

    # The compute thread.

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
        if self._images:
            self._images.close()
        self._builder.drop_weights()  # now, whoever still holds the ring
        self._release()

    def _serve(self) -> RingFailure | None:
        """Do jobs and steps until the ring fails, the engine ends, or the next ring is due."""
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
                with self._watchdog.step(self._params.peer_timeout):
                    busy = self._serving and self._step(ring)
                if busy and self._recovery.outgrows_gpus():
                    break
        except RingFailure as failure:
            return failure
        except GroupError as error:
            return self._builder.own_failure(error)
        except PipelineError as error:
            self._builder.drop_weights()  # it may have stopped half way through anything
            return self._builder.own_failure(error)
        finally:
            self._serving = False
        return None

    def _step(self, ring: ActiveRing) -> bool:
        """Schedule a batch and start it round the ring. Returns whether there was work to do."""
        self._cancel_useless_batches()
        if ring.lapping:
            waiting = ring.lapping.copy()
            ring.lapping.clear()
            self._run_layers(ring, waiting, perf_counter())
            return True
        images = self._images if self._images and self._images.open else None
        if images:
            images.supply()
        work = leading = self._scheduler.next_work(self.speculator.lead)
        while self._cache_manager.refused:
            self._request_queue.fail(*self._cache_manager.refused.pop())
        if not work:
            is_busy, work = self.speculator.follow()
            if not work:
                return bool(images and images.supply()) or is_busy  # for those just admitted
        ring.stage.recorder.lap(Kind.WAIT, work.batch)
        self.speculator.sending(work.batch, is_leading=work is leading)
        began = perf_counter()
        batch = self.speculator.ask_for_rows(work.batch)
        batch = self._with_decoding_marked(batch) if self._marks_decoding else batch
        if self._shared_logits and len(self._scheduler.running) > 1:  # or no rank would be spared
            batch = batch._replace(logits=self._shared_logits)
        if self._needs_ids:
            batch = batch._replace(ids=tuple(work.tokens))
        x = ring.ends.embed(work.tokens)
        self._run_layers(ring, [(images.fill(batch, x) if images else batch, x)], began)
        return True

    def _run_layers(self, ring: ActiveRing, waiting: list[Work], began: float) -> None:
        for batch, x, took_s in ring.stage.run(waiting, began):
            self._scheduler.computed(batch, took_s)
            self.speculator.computed(batch, took_s)
            if not ring.stage.link:  # in a ring of one, the batch is back already
                self._end_lap(ring, batch, x, perf_counter())

    def _receive(self, link: StageLink, arrived: float) -> None:
        ring = self._builder.active_ring
        if ring and ring.stage.link is link:  # otherwise the batch is of an earlier epoch
            with self._watchdog.step(self._params.peer_timeout):
                batch, x = link.receive()
                if batch.logits not in (0, self._shared_logits):
                    raise RingError("the last rank sent logits that were not asked of it")
                self._end_lap(ring, batch, x, arrived)

    def _end_lap(self, ring: ActiveRing, batch: Batch, x: Floats, arrived: float) -> None:
        """A batch is back at the head. It goes round again, or its rows become tokens."""
        if batch.lap + 1 < ring.laps:
            ring.lapping.append((batch._replace(lap=batch.lap + 1), x))
            return
        began, output_s = perf_counter(), None
        batch, x = self.speculator.take_rows(batch, x)
        owners = self._scheduler.complete(batch)
        if any(owners):
            self._sample(ring, batch, x, owners)
            output_s = perf_counter() - began
        self.speculator.returned(batch, arrived, output_s)

    def _sample(
        self, ring: ActiveRing, batch: Batch, x: Floats, owners: list[Request | None]
    ) -> None:
        """Turn each row of `x` into logits, and give them to the request that owns the row."""
        ends = [(span.start + span.tokens, span.wanted) for span in batch.spans]
        positions = [position for end, wanted in ends for position in range(end - wanted, end)]
        for first in range(0, len(owners), LOGIT_ROWS):
            rows = states = x[first : first + LOGIT_ROWS]
            kinds = {one.wants_states for one in owners[first : first + LOGIT_ROWS] if one}
            try:
                if True in kinds:
                    states = ring.ends.states(rows)
                logits = states if kinds == {True} else ring.logits(rows)
            except (DeviceError, GroupError):  # the rows have left, but the replay must want them
                for request, at in zip(owners[first:], positions[first:], strict=True):
                    if request:
                        request.sent = min(request.sent, at)
                raise
            require_finite(logits, "the output matrix")
            ring.stage.recorder.lap(Kind.OUTPUT, batch)
            outputs = zip(owners[first:], positions[first:], logits, states, strict=False)
            for request, at, row, state in outputs:
                if request and at < request.sent:  # otherwise it lies behind a rejected draft
                    self._take_logits(request, state if request.wants_states else row)
            self._cancel_useless_batches()
            ring.stage.recorder.lap(Kind.SAMPLE, batch)

    def _take_logits(self, request: Request, logits: Floats) -> None:
        draft = request.draft_tokens[0] if request.draft_tokens else None
        length = len(request.tokens)
        self._request_queue.advance(request, lambda task: task.take(logits))
        if draft and len(request.tokens) > length:
            self.speculator.judge(draft, request.tokens[length])
            self._scheduler.rewind(request)

    def _with_decoding_marked(self, batch: Batch) -> Batch:
        # By position: a prompt's last chunk is one token too if its neighbours left no more room,
        # and they must not change how it is coded.
        ends = {request.sequence: request.prompt_length for request in self._scheduler.running}
        spans = [span for span in batch.spans if span.start >= ends[span.sequence]]
        return batch._replace(decoding=tuple(span.sequence for span in spans))

    def _cancel_useless_batches(self) -> None:
        for batch_ids in self._scheduler.take_useless():
            self._builder.skip(batch_ids)
            self.speculator.tally()

    def _adopt(self) -> None:
        """A ring begins to serve, or its codecs have been switched."""
        ring, links = self._builder.active_ring, self._builder.links
        assert ring
        self._marks_decoding = any(link.is_auto for link in links)
        cut = ring.plan.assignments[0].output_cut
        self._shared_logits = self._vocabulary - cut if cut else 0
        has_plugin = any(link.is_plugin for link in links)
        shows_drafts = has_plugin or bool(self._params.dump_folder)
        ranks = len(ring.plan.leaders)
        self.speculator.fit(Setting(ranks, ring.laps, shows_drafts, ring.stage.recorder))
        self.cache_setup.on_ring_ready()

    def _follow_links(self) -> None:
        """A fit goes on as a chain of jobs, so other jobs get their turn, and no batch does."""

        def go_on() -> None:
            if self._serving and self._builder.codecs.is_fitting:
                self._follow_links()

        if self._builder.follow_links():
            self._adopt()
        if self._builder.codecs.is_fitting:
            self._request_queue.inbox.put(go_on)

    def _take_in_newcomers(self, busy: bool) -> None:
        if self._serving and self._recovery.tend_newcomers(busy):
            self._serving = False

    def _with_a_ring(self, job: Callable[[], Result]) -> Result:
        """Have the compute thread do a job as soon as a ring serves, and wait for the result."""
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

    # The end, which any thread may bring about.

    def _on_hang(self, problem: str) -> None:
        """No other rank can take the head's place, so the run ends. On the watchdog's thread."""
        self._end(self._builder.own_failure(RingError(problem)))
        self._release()

    def _end(self, error: Exception | None) -> None:
        if error is not None and not isinstance(error, PipelineError):
            error = self._builder.own_failure(error)
        self._request_queue.end(error.as_error() if isinstance(error, RingFailure) else error)

    def _release(self) -> None:
        error = str(self.ended.result() or "")
        self._watchdog.close()
        if self._coordinator:
            self._coordinator.close(error, self.unloads)
        self._builder.end_trace(error)
