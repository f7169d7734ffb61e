"""A worker's life: wait for a head, check that both mean the same ring, serve it, and repeat."""

import logging
import threading
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial

from msgspec import structs

from pipeline.address import Address
from pipeline.cluster.experts.pattern import place_experts
from pipeline.cluster.experts.service import ExpertService
from pipeline.cluster.plan import Profiler
from pipeline.cluster.protocol import (
    INHERITED_OPTIONS,
    SHARED_OPTIONS,
    Accepted,
    Attach,
    ControlTag,
    Detach,
    Hello,
    LinkCodec,
    MachineStatus,
    MetricsRequest,
    ProcessStatus,
    Succession,
    Tag,
)
from pipeline.cluster.rank.admin import AdminService, CacheService, Status
from pipeline.cluster.rank.compute_thread import start_compute_thread
from pipeline.cluster.rank.metrics import MetricsReader
from pipeline.cluster.rank.model_runner import ModelRunner
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.transport.heartbeat import ping_interval
from pipeline.cluster.transport.link_codecs import lacks, link_codec, link_entries
from pipeline.cluster.weights.receiver import WeightReceiver
from pipeline.comm.codecs.datatypes import for_links
from pipeline.comm.dump import check_folder
from pipeline.comm.reactor import Event, PeerId, Received
from pipeline.comm.wire import Message
from pipeline.errors import PipelineError, RingError, WireError
from pipeline.model.lora.fit import open_model
from pipeline.model.manifest import check_config
from pipeline.options import flag, pick
from pipeline.params import CommParams, ContextParams
from pipeline.placement import parse_split
from pipeline.system.watchdog import Watchdog

from .epoch import WorkerEpoch
from .head_watch import HeadWatch
from .standby import Standby, Takeover, prepare_model

log = logging.getLogger(__name__)

_RETURN_S = 3.0  # for which a --once worker awaits a word from a head that had dropped it
_WATCH_S = 0.1  # between a standby's looks at its head


class Worker:
    """A worker process: its endpoint, the services on it, its layers, and the current epoch.

    The thread that calls `run` is the reactor thread. `given` names the options that the user set
    for this rank; the rest are left to the head. `is_restarted` says that something starts the
    process again when it ends, so it exits if its compute thread hangs.
    `server` has the address and the pass of a standby's HTTP server.
    """

    def __init__(
        self,
        params: ContextParams,
        given: Collection[str],
        is_restarted: bool = False,
        server: tuple[Address, str] | None = None,
    ) -> None:
        self._params, self._given, self._is_restarted = params, given, is_restarted
        if params.dump_folder:
            check_folder(params.dump_folder)
        self._own = open_model(params) if params.model else None
        if self._own:
            place_experts(params, self._own.config)  # only to refuse a bad pattern now
        if self._own and server:
            prepare_model(self._own, params)
        self._runner = ModelRunner(params)
        self._jobs, self._watchdog = start_compute_thread(self._runner), Watchdog()
        self._epoch: WorkerEpoch | None = None
        self._last: WorkerEpoch | None = None  # the latest, even if it has ended
        self._next_tick = self._next_watch = 0.0
        # With --once: the head that was last heard from, and what to say if it stays away.
        self._pending_head: int | None = None
        self._deadline = time.monotonic() + params.connect_timeout
        head = f"the head, at {params.peers[0]}," if params.peers else "a head"
        timeout = f"--connect-timeout of {params.connect_timeout:g} s"
        self._overdue = f"{head} did not call within {timeout}"
        self._outcome: list[str | None] = []  # the error, if any, once it is time to exit
        with ExitStack() as stack:
            self._endpoint = endpoint = Endpoint(params, self._busy)
            stack.callback(endpoint.reactor.close)
            self._watch = HeadWatch(endpoint, self._serves, self._release, self._unload_idle)
            self._standby = None
            if self._own and server:
                self._standby = Standby(endpoint, self._watch, self._own, *server)
            self._open_services(endpoint, stack)
            self._parts = stack.pop_all()

    def _open_services(self, endpoint: Endpoint, stack: ExitStack) -> None:
        params = self._params
        stack.callback(self._watchdog.close)
        endpoint.route(Tag.PIPELINE_ATTACH, self._attach)
        self._receiver = WeightReceiver(endpoint, self._own, self._unload_idle)
        stack.callback(self._receiver.close)
        self._experts = ExpertService(endpoint, self._receiver, self._expert_client_left)
        stack.callback(self._experts.close)
        stack.callback(Profiler(endpoint, params).close)
        AdminService(endpoint, params, self._status)
        self._metrics = MetricsReader(self._jobs, self._runner, params.once)
        endpoint.route(ControlTag.METRICS, self._send_metrics)
        endpoint.route(ControlTag.STATUS, self._send_status)
        CacheService(endpoint, self._free_for_removal)
        if params.join:
            from pipeline.cluster.discovery import Announcer  # zeroconf takes a while to import

            announcer = Announcer(params, endpoint.address_book.listen)
            stack.callback(lambda: announcer.close(wait=not (self._standby and self._standby.won)))

    def _send_metrics(self, caller: PeerId, message: Message) -> None:
        link, round_trip_s = self._epoch.outlet() if self._epoch else (None, 0.0)
        if link and message.read(MetricsRequest).time_link:
            self._metrics.time_link(link)
        self._endpoint.reactor.reply(caller, message.tag, self._metrics.read(link, round_trip_s))

    def _send_status(self, caller: PeerId, message: Message) -> None:
        self._endpoint.reactor.reply(caller, message.tag, self.summary())

    def summary(self) -> ProcessStatus:
        """For any thread."""
        epoch, roster, runner, endpoint = (
            self._epoch,
            self._watch.roster,
            self._runner,
            self._endpoint,
        )
        state, reason, head = "waiting", "", ""
        if epoch and not epoch.idle:
            state, reason, head = "in_ring", f"its head is {epoch.info.name(0)}", epoch.info.ring[0]
        elif roster:
            state, reason = "spare", f"left out by {roster.head}: {roster.left_out}"
        own = MachineStatus(endpoint.name, str(endpoint.address_book.listen), state)
        checkpoint, assignment = runner.checkpoint, runner.assignment
        with suppress(RuntimeError):  # nothing is loaded
            ready, windows = runner.ready(), assignment.windows if assignment else ()
            own.layers = [(window.start, window.stop) for window in windows]
            own.device, own.weight_bytes = ready.device, ready.weight_bytes
        role, model = (
            "standby" if self._standby else "worker",
            checkpoint.name if checkpoint else "",
        )
        return ProcessStatus(role, state, reason, model, [own], head)

    def _status(self) -> Status:
        """For any thread."""
        epoch, shards = self._epoch, self._experts.shards()
        checkpoint = self._runner.checkpoint or self._own
        return Status(
            checkpoint=checkpoint or (shards[0].checkpoint if shards else None),
            layer_split=(len(epoch.info.assignment.layers),) if epoch else (),
            linked=epoch is not None,
            peers=self._runner.peer_reports(),
            holds_experts=bool(shards),
        )

    def _unload_idle(self) -> None:
        self._jobs.put(self._experts.unload_idle)
        if not self._epoch:
            self._jobs.put(self._runner.unload)

    def _free_for_removal(self, names: Collection[str]) -> None:
        """Unload such a model unless a head uses it. This waits, so not on the reactor thread."""
        if (checkpoint := self._runner.checkpoint) and checkpoint.name in names and not self._epoch:
            del checkpoint  # whose lease keeps its weights in the cache
            done = threading.Event()
            self._endpoint.reactor.call_soon(self._unload_idle)
            self._endpoint.reactor.call_soon(partial(self._jobs.put, done.set))
            done.wait(_RETURN_S)
        self._receiver.release_unused()

    def _serves(self) -> int | None:
        return self._epoch.attach.run if self._epoch else None

    def _release(self) -> None:
        """The head has been replaced. With --once, its successor has the usual time to call."""
        if self._epoch:
            self._epoch.leave("its head has been replaced")
        self._epoch = self._pending_head = None
        self._deadline = time.monotonic() + self._params.connect_timeout

    def _expert_client_left(self, error: str | None) -> None:
        if self._params.once and not self._epoch:
            self._outcome.append(error)

    def run(self) -> Takeover | None:
        """Serve heads for ever. With --once, serve one, and raise RingError if its run failed.

        A standby returns when it is to be the head, with its port free.
        """
        with self._parts:
            log.info("waiting for the head, on %s", self._endpoint.address_book.listen)
            while not self._outcome:
                for event in self._endpoint.reactor.poll(self._poll_timeout()):
                    self._handle(event)
                self._tick()
        if self._standby and self._standby.won:
            return self._hand_over(self._standby.won)
        if error := self._outcome[0]:
            raise RingError(error)
        return None

    def stop(self) -> None:
        """Have `run` return. For any thread."""
        self._endpoint.reactor.call_soon(partial(self._outcome.append, None))

    def _hand_over(self, succession: Succession) -> Takeover:
        assert self._own
        done = threading.Event()
        if self._runner.model_hash != self._own.known_hash:
            self._jobs.put(self._runner.unload)
        self._jobs.put(done.set)
        listen = str(self._endpoint.address_book.listen)
        is_free = done.wait(self._params.peer_timeout)  # unless the compute thread hangs
        return Takeover(succession, listen, self._own, self._runner if is_free else None)

    def _poll_timeout(self) -> float | None:
        if self._epoch:
            return min(self._next_tick - time.monotonic(), _WATCH_S if self._standby else 1e6)
        if self._standby and self._watch.roster:
            return _WATCH_S
        return min(self._deadline - time.monotonic(), 1e6) if self._params.once else None

    def _handle(self, event: Event) -> None:
        if isinstance(event, Received) and isinstance(event.source, PeerId):
            self._watch.hear(event.source, event.message)
        if self._epoch and self._epoch.handle(event):
            self._drop_epoch_if_ended()
            return
        if self._params.once and not self._epoch and isinstance(event, Received):
            with suppress(WireError):
                self._track_pending_head(event.message)
        self._endpoint.answer(event)

    def _tick(self) -> None:
        now, problem = time.monotonic(), self._watchdog.problem
        if self._standby and now >= self._next_watch:
            self._next_watch = now + _WATCH_S / 2  # it pings the head, and batches call this too
            self._standby.tick()
        if self._standby and self._standby.won:
            self._outcome.append(None)
        elif problem and self._is_restarted and (not self._epoch or self._epoch.idle):
            self._outcome.append(f"ending, since {problem}")  # which the head has heard
        elif self._epoch and now >= self._next_tick:
            self._next_tick = now + ping_interval(self._epoch.params.peer_timeout)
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
        if run is None or run in self._endpoint.replaced or self._other_head(run):
            return
        if message.tag in (Tag.PING, Tag.HELLO):
            patience = max(self._params.peer_timeout, _RETURN_S)
            self._pending_head = run
            self._deadline = max(self._deadline, time.monotonic() + patience)
        elif message.tag == Tag.DETACH and run == self._pending_head:
            self._outcome.append(message.read(Detach).error or None)

    def _busy(self, run: int | None) -> str:
        """Why the head of this run should not plan with this worker now."""
        if run is not None and (successor := self._endpoint.replaced.get(run)):
            return f"{successor} has replaced this head"
        if self._epoch and self._epoch.attach.run != run:
            self._epoch.tick(is_wanted=run is not None)  # the head may have just restarted
            self._drop_epoch_if_ended()
        if (other := self._other_head(run)) and (self._epoch or self._params.once):
            return f"this rank serves {other.process}"
        return self._watchdog.problem

    def _other_head(self, run: int | None) -> Attach | None:
        """The last head, if it is not that of this run, and has not been replaced."""
        last = self._last.attach if self._last else None
        return (
            last if last and last.run != run and last.run not in self._endpoint.replaced else None
        )

    def _attach(self, caller: PeerId, message: Message) -> None:
        attach = message.read(Attach)
        if busy := self._busy(attach.run):
            rival = self._other_head(attach.run)
            raise RingError(
                f"rank 0 is taken twice: {busy}, and now {attach.process} asks" if rival else busy
            )
        try:
            self._begin(caller, attach)
        except PipelineError as error:
            if self._params.once and not self._last and not isinstance(error, WireError):
                self._outcome.append(f"refused the head: {error}")
            raise

    def _begin(self, caller: PeerId, attach: Attach) -> None:
        info = attach.info
        earlier = self._last if self._last and self._last.attach.run == attach.run else None
        if earlier and info.epoch <= earlier.info.epoch:
            raise RingError(f"{self._endpoint.process} is listed twice, or was called too late")
        check_place(self._params, self._endpoint.process, attach)
        # Elsewhere a copy that differs is passed over, and the head sends the layers.
        strict = bool(self._own and self._params.peers and not attach.any_model)
        if self._own and strict:
            check_config(self._own, attach.manifest)
        codec = negotiate_codec(self._params, self._given, attach)
        succeeds = self._last and self._last.attach.run == attach.replaces
        given = set(self._given) - ({"layer_split"} if attach.replaces is not None else set())
        params = negotiate_params(self._params, given, attach)
        if self._epoch:
            self._epoch.end(None)
            self._epoch = None
        last = self._last.info if self._last else info
        changes = (info.model, info.assignment) != (last.model, last.assignment)
        if changes and (params.cache_limit or not (earlier or strict or succeeds)):
            self._jobs.put(self._runner.unload)  # the old layers pin space in the weight cache
        parts = self._endpoint, self._runner, self._jobs, self._watchdog, self._receiver
        self._epoch = self._last = WorkerEpoch(*parts, params, caller, attach, codec, earlier)
        self._next_tick = 0
        self._jobs.put(self._experts.unload_idle)
        port = self._epoch.listener.port if self._epoch.listener else 0
        self._endpoint.reactor.reply(caller, Tag.ACCEPTED, Accepted(codec, strict, port))


def check_place(params: ContextParams, process: str, attach: Attach) -> None:
    """Where both sides were given --peers, raise any difference with both sides' values."""
    if not params.peers or not attach.peers:
        return
    if attach.peers != params.peers:
        ours, theirs = ",".join(params.peers), ",".join(attach.peers)
        raise RingError(f"--peers differs: {ours} here, {theirs} on the head")
    if attach.place != params.rank:
        raise RingError(
            f"rank {params.rank} is taken twice: it belongs at {params.peers[params.rank]}, "
            f"but {process} was also given --rank {params.rank}, and answers where the "
            f"head expects rank {attach.place}"
        )


def negotiate_codec(params: ContextParams, given: Collection[str], attach: Attach) -> LinkCodec:
    """What a worker will send: the head's codec, but for the worker's own options, in `given`.

    Raises RingError if the worker lacks a codec that it would need.
    """
    info, codec = attach.info, attach.codec
    own = pick(params.comm.as_options(), given)
    if own and attach.switched:
        log.warning("the head has overridden this rank's %s", ", ".join(map(flag, own)))
        own = {}
    entry = own.pop("comm_datatype", None)  # if it is one type, it is meant even for the last rank
    entry = entry and for_links(entry)  # the head names the datatype of an exchange
    if entry and "/" in entry:
        ring = [*info.ring]
        ring[info.rank] = params.peers[params.rank]
        stages, named = [ring[rank] for rank in info.leaders], params.peers[:: params.group_size]
        entry = link_entries(entry, named, stages)[info.stage]
    problem = lacks(entry or codec.datatype, info.rank, f"{info.rank} -> {info.next_rank}")
    if attach.receives is not None:  # otherwise the head says so once every rank has accepted
        link = f"{info.previous_rank} -> {info.rank}"
        problem = problem or lacks(attach.receives, info.rank, link)
    if problem:
        raise RingError(problem)
    inherited = {"comm_sparse_percentage": codec.sparse_percentage, "comm_compress": codec.compress}
    ours = link_codec(entry or codec.datatype, CommParams.of(**inherited | own), own=bool(entry))
    return structs.replace(ours, exchange=codec.exchange)


def negotiate_params(
    params: ContextParams, given: Collection[str], attach: Attach
) -> ContextParams:
    """A worker's params for this epoch. Raises the reason if its own options do not allow any."""
    ours = params.as_options()
    offered = pick(attach.options, SHARED_OPTIONS + INHERITED_OPTIONS)
    split = offered.pop("layer_split", None)  # for the head's ring, which this rank may not know
    theirs = ContextParams.of(**(ours | offered)).as_options()
    compared = theirs | {"layer_split": split and parse_split(split)}
    for name in SHARED_OPTIONS:
        if name in given and ours[name] != compared[name]:
            here, there = _shown(ours[name]), _shown(compared[name])
            raise RingError(f"{flag(name)} differs: {here} here, {there} on the head")
    return ContextParams.of(**(theirs | pick(ours, given)))


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return "/".join(f"{share:g}" for share in value)
    return str(value or "none")
