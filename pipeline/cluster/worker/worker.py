"""A worker's life: wait for a head, check that both mean the same ring, serve it, and repeat."""

import logging
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress

from pipeline.cluster.experts.pattern import place_experts
from pipeline.cluster.experts.service import ExpertService
from pipeline.cluster.plan import Profiler
from pipeline.cluster.protocol import Accepted, Attach, Detach, Hello, RankInfo, Tag, rank_name
from pipeline.cluster.rank.admin import AdminService, Status
from pipeline.cluster.rank.compute_thread import start_compute_thread
from pipeline.cluster.rank.metrics import MetricsReader, serve_metrics
from pipeline.cluster.rank.model_runner import ModelRunner
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.weights import WeightReceiver
from pipeline.comm.dump import check_folder
from pipeline.comm.reactor import Event, PeerId, Received
from pipeline.comm.wire import Message
from pipeline.errors import PipelineError, RingError, WireError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.manifest import check_config
from pipeline.params import ContextParams
from pipeline.system.watchdog import Watchdog

from .epoch import HeadInfo, WorkerEpoch
from .handshake import check_place, negotiate_codec, negotiate_params

log = logging.getLogger(__name__)

_RETURN_S = 3.0  # for which a --once worker awaits a word from a head that had dropped it


class Worker:
    """A worker process: its endpoint, the services on it, its layers, and the current epoch.

    The thread that calls `run` is the reactor thread. `given` names the options that the user set
    for this rank; the rest are left to the head. `is_restarted` says that something starts the
    process again when it ends, so it exits if its compute thread hangs.
    """

    def __init__(
        self, params: ContextParams, given: Collection[str], is_restarted: bool = False
    ) -> None:
        self._params, self._given, self._is_restarted = params, given, is_restarted
        if params.dump_folder:
            check_folder(params.dump_folder)
        self._own = open_checkpoint(params.model) if params.model else None
        if self._own:
            place_experts(params, self._own.config)  # only to refuse a bad pattern now
        self._runner = ModelRunner(params)
        self._jobs, self._watchdog = start_compute_thread(self._runner), Watchdog()
        self._epoch: WorkerEpoch | None = None
        self._last: WorkerEpoch | None = None  # the latest, even if it has ended
        self._next_tick = 0.0
        # With --once: the head that was last heard from, and what to say if it stays away.
        self._pending_head: int | None = None
        self._deadline = time.monotonic() + params.connect_timeout
        head = f"the head, {rank_name(0, params.peers[0])}," if params.peers else "a head"
        link = f" (link 0 -> {params.rank})" if params.peers else ""
        timeout = f"--connect-timeout of {params.connect_timeout:g} s"
        self._overdue = f"{head} did not call within {timeout}{link}"
        self._outcome: list[str | None] = []  # the error, if any, once it is time to exit
        with ExitStack() as stack:
            self._endpoint = endpoint = Endpoint(params, self._busy)
            stack.callback(endpoint.reactor.close)
            self._open_services(endpoint, stack)
            self._parts = stack.pop_all()

    def _open_services(self, endpoint: Endpoint, stack: ExitStack) -> None:
        params = self._params
        stack.callback(self._watchdog.close)
        endpoint.route(Tag.PIPELINE_ATTACH, self._attach)
        self._receiver = WeightReceiver(endpoint, params, self._own, self._unload_idle)
        stack.callback(self._receiver.close)
        self._experts = ExpertService(endpoint, params, self._receiver, self._expert_client_left)
        stack.callback(self._experts.close)
        stack.callback(Profiler(endpoint, params).close)
        AdminService(endpoint, params, self._status)
        metrics_reader = MetricsReader(self._jobs, self._runner, params.once)
        serve_metrics(
            endpoint, metrics_reader, lambda: self._epoch.outlet() if self._epoch else None
        )
        if params.join:
            from pipeline.cluster.discovery import Announcer  # zeroconf takes a while to import

            stack.callback(Announcer(params, endpoint.address_book.listen).close)

    def _status(self) -> Status:
        """For any thread."""
        epoch = self._epoch
        return Status(
            checkpoint=self._runner.checkpoint or self._own,
            layer_split=(len(epoch.info.assignment.layers),) if epoch else (),
            linked=epoch is not None,
            peers=self._runner.peer_reports(),
            experts=self._experts,
        )

    def _unload_idle(self) -> None:
        self._jobs.put(self._experts.unload_idle)
        if not self._epoch:
            self._jobs.put(self._runner.unload)

    def _expert_client_left(self, error: str | None) -> None:
        if self._params.once and not self._epoch:
            self._outcome.append(error)

    def run(self) -> None:
        """Serve heads for ever. With --once, serve one, and raise RingError if its run failed."""
        with self._parts:
            log.info("waiting for the head, on %s", self._endpoint.address_book.listen)
            while not self._outcome:
                for event in self._endpoint.reactor.poll(self._poll_timeout()):
                    self._handle(event)
                self._tick()
        if error := self._outcome[0]:
            raise RingError(error)

    def _poll_timeout(self) -> float | None:
        if self._epoch:
            return self._next_tick - time.monotonic()
        return min(self._deadline - time.monotonic(), 1e6) if self._params.once else None

    def _handle(self, event: Event) -> None:
        if self._epoch and self._epoch.handle(event):
            self._drop_epoch_if_ended()
            return
        if self._params.once and not self._epoch and isinstance(event, Received):
            with suppress(WireError):
                self._track_pending_head(event.message)
        self._endpoint.answer(event)

    def _tick(self) -> None:
        now, problem = time.monotonic(), self._watchdog.problem
        if problem and self._is_restarted and (not self._epoch or self._epoch.idle):
            self._outcome.append(f"ending, since {problem}")  # which the head has heard
        elif self._epoch and now >= self._next_tick:
            self._next_tick = now + self._epoch.interval
            self._epoch.tick()
            self._drop_epoch_if_ended()
        elif not self._epoch and self._params.once and now >= self._deadline:
            if self._experts.heads or now < self._receiver.active_at + self._params.peer_timeout:
                self._deadline = now + self._params.peer_timeout
            else:
                self._outcome.append(self._overdue)

    def _drop_epoch_if_ended(self) -> None:
        epoch = self._epoch
        if not epoch or not epoch.ended:
            return
        self._epoch = None
        if not self._params.once:
            if epoch.error:
                log.warning("the run ended: %s", epoch.error)
            log.info("waiting for the head, on %s", self._endpoint.address_book.listen)
        elif epoch.dropped and epoch.params.on_failure != "fail":
            self._deadline, self._overdue = time.monotonic() + _RETURN_S, epoch.error or ""
        else:
            self._outcome.append(epoch.error)

    def _track_pending_head(self, message: Message) -> None:
        """A --once worker lives as long as its head does, even while it is not in the ring."""
        run = message.read(Hello).run
        if run is None or (self._last and run != self._last.head.run):
            return
        if message.tag in (Tag.PING, Tag.HELLO):
            patience = max(self._params.peer_timeout, _RETURN_S)
            self._pending_head = run
            self._deadline = max(self._deadline, time.monotonic() + patience)
        elif message.tag == Tag.DETACH and run == self._pending_head:
            self._outcome.append(message.read(Detach).error or None)

    def _busy(self, run: int | None) -> str:
        """Why the head of this run should not plan with this worker now."""
        if self._epoch and self._epoch.head.run != run:
            self._epoch.tick()  # a head that has just restarted need not wait for the timeout
            self._drop_epoch_if_ended()
        last = self._last
        if last and last.head.run != run and (self._epoch or self._params.once):
            return f"this rank serves {last.head.process}"
        return self._watchdog.problem

    def _attach(self, caller: PeerId, message: Message) -> None:
        attach = message.read(Attach)
        head = HeadInfo(caller, attach.run, attach.process)
        if busy := self._busy(head.run):
            rival = self._last and self._last.head.run != head.run
            raise RingError(
                f"rank 0 is taken twice: {busy}, and now {head.process} asks" if rival else busy
            )
        try:
            self._begin(head, attach)
        except PipelineError as error:
            if self._params.once and not self._last and not isinstance(error, WireError):
                self._outcome.append(f"refused the head: {error}")
            raise

    def _begin(self, head: HeadInfo, attach: Attach) -> None:
        info = attach.info
        earlier = self._last if self._last and self._last.head.run == head.run else None
        if earlier and info.epoch <= earlier.info.epoch:
            raise RingError(f"{self._endpoint.process} is listed twice, or was called too late")
        check_place(self._params, self._endpoint.process, attach)
        # Elsewhere a copy that differs is passed over, and the head sends the layers.
        strict = bool(self._own and self._params.peers and not attach.any_model)
        if self._own and strict:
            check_config(self._own, attach.manifest)
        codec = negotiate_codec(self._params, self._given, attach)
        params = negotiate_params(self._params, self._given, attach)
        if self._epoch:
            self._epoch.end(None)
            self._epoch = None
        if self._last and (params.cache_limit or not (earlier or strict)):
            self._make_room(self._last, info)
        self._epoch = self._last = WorkerEpoch(
            self._endpoint,
            self._runner,
            self._jobs,
            self._watchdog,
            self._receiver,
            params,
            head,
            info,
            codec,
            earlier,
        )
        self._next_tick = 0
        self._jobs.put(self._experts.unload_idle)
        self._endpoint.reactor.reply(head.caller, Tag.ACCEPTED, Accepted(codec, strict))

    def _make_room(self, last: WorkerEpoch, info: RankInfo) -> None:
        """Unload layers that are to change, since they pin space in the weight cache."""
        if (info.model, info.assignment) != (last.info.model, last.info.assignment):
            self._jobs.put(self._runner.unload)
