"""A worker's side of combined mode: it holds experts for the ranks that call, and runs them."""

import itertools
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.address import Address
from pipeline.cluster.protocol import (
    ExchangePort,
    ExpertsAttach,
    ExpertsDone,
    ExpertsExchange,
    ExpertsJob,
    ExpertsLease,
    ExpertsState,
    ExpertTag,
    Refused,
    Tag,
)
from pipeline.cluster.transport import group_link
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.weights.receiver import WeightReceiver
from pipeline.comm.reactor import PeerId
from pipeline.comm.wire import Message, pack
from pipeline.errors import DeviceError, GroupError, InputError, PipelineError, RingError, WireError
from pipeline.kernels.expert_exchange import Answerer, Held
from pipeline.kernels.gpus import working_gpu
from pipeline.kernels.interface import Floats, Ops
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.expert_cache import LocalStores
from pipeline.model.experts import ExpertStore, ResidentExperts, StoredExperts, partial_sum
from pipeline.model.loader import Loader
from pipeline.model.shard import Backends
from pipeline.model.stage import product_operations, weights_used
from pipeline.options import shown_size
from pipeline.params import CommParams, ContextParams
from pipeline.placement import Assignment
from pipeline.system import watchdog
from pipeline.system.memory import free_memory, rss

from .link import Job, experts_of

log = logging.getLogger(__name__)

_SCRATCH_BYTES = 64 << 20  # for jobs and their sums
_GPU_SCRATCH_BYTES = 256 << 20  # likewise, and for its kernels
_GPU_SHARE = 0.9  # of its free memory, since some types are wider there than as stored
_STREAMED_SHARE = 7 / 8  # of the free memory; the rest is for any rank that comes later
_MAX_CLIENTS = 256
_MAX_WAITING = 4  # jobs of one rank, which has no reason to send a second before its answer
_QUICK_S = 0.002  # such a job runs on the reactor thread, since a change of thread costs 0.1 ms
_CALL_S = 3.0  # for a rank to dial the exchange port
_RETURN_S = 1.0  # a rank whose layers change leaves, and attaches again at once
_LINGER_S = 60  # experts stay loaded for this long after their rank, in case it comes back


class ShardMemory:
    """Decides where each rank's experts go on this peer: on the GPU, in memory, or on disk.

    It counts the bytes that it has promised, since loads overlap and streamed experts come late.
    """

    def __init__(self, params: ContextParams) -> None:
        self.params, self._idle = params, rss()
        self._promised: dict[object, int] = {}
        self._lock = threading.Lock()

    def take(self, owner: object, sizes: Sequence[tuple[int, int]]) -> tuple[int, int | None]:
        """Reserve memory. `sizes` has each layer's count of experts, and the bytes of one.

        Returns how many of the first layers go on the GPU, and the bytes within which to stream
        the experts of the others, or None if those fit in memory.
        """
        params, gpu = self.params, working_gpu(self.params)
        if not gpu or params.keeps_experts_on_cpu:
            return 0, self._take_on_host(owner, sizes)
        room = _GPU_SHARE * gpu.memory(with_held=False) - _GPU_SCRATCH_BYTES
        room = min(room, params.max_memory or room)
        totals = itertools.accumulate(count * each for count, each in sizes)
        on_gpu = sum(self._bounded(total, sizes) <= room for total in totals)
        if params.gpu_layers is not None:
            on_gpu = min(params.gpu_layers, len(sizes))
        if gpu.info.shares_memory:
            budget = self._take_on_host(owner, sizes)
            return 0 if budget else on_gpu, budget
        return on_gpu, self._take_on_host(owner, sizes[on_gpu:]) if sizes[on_gpu:] else None

    def _bounded(self, need: int, sizes: Sequence[tuple[int, int]]) -> int:
        """`need`, or less if --expert-cache or --expert-slots bounds it."""
        params, largest = self.params, max(each for _, each in sizes)
        bound = params.expert_cache or (params.expert_slots or 0) * largest
        return min(need, bound) if bound else need

    def _take_on_host(self, owner: object, sizes: Sequence[tuple[int, int]]) -> int | None:
        params, largest = self.params, max(each for _, each in sizes)
        need = self._bounded(sum(count * each for count, each in sizes), sizes)
        with self._lock:
            used, room = rss(), min(free_memory().values())
            if params.max_memory:
                room = min(room, params.max_memory - used)
            room -= _SCRATCH_BYTES + max(sum(self._promised.values()) - (used - self._idle), 0)
            if room < largest:
                lacking = shown_size(largest - room)
                raise InputError(f"it lacks {lacking} of memory even to read experts from disk")
            budget = None if need <= room else int(room * _STREAMED_SHARE)
            self._promised[owner] = budget or need
        if budget:
            shown = shown_size(need), shown_size(room)
            log.warning("the experts need %s and %s is free, so they are read from disk", *shown)
        return budget

    def give_back(self, owner: object) -> None:
        with self._lock:
            self._promised.pop(owner, None)


class Order(NamedTuple):
    """What a rank asks a peer to hold."""

    model_hash: str
    quant: str | None
    held: dict[int, range]  # by layer


class ExpertShard:
    """The loaded experts of one Order, on this process's own --device, threads and limits."""

    def __init__(
        self, memory: ShardMemory, checkpoint: Checkpoint, order: Order, check: Callable[[], None]
    ) -> None:
        began, config, params = time.monotonic(), checkpoint.config, memory.params
        if params.quant and params.quant != order.quant:
            raise InputError(
                f"--quant differs: {params.quant} here, {order.quant or 'none'} on the head"
            )
        for layer, ids in order.held.items():
            if not 0 <= ids.start < ids.stop <= experts_of(config, layer).count:
                raise WireError(f"layer {layer} has no experts [{ids.start}, {ids.stop})")
        self.order, self.checkpoint = order, checkpoint
        self._backends, self._memory = Backends(params), memory
        self._local, self._stores = LocalStores(params), dict[int, tuple[Ops, ExpertStore]]()
        while True:
            try:
                self._load(check)
                break
            except BaseException as error:
                self.close()
                if not (isinstance(error, DeviceError) and self._backends.retreat(error)):
                    raise
        # Neither a disk nor a GPU can make a job wait.
        self.is_prompt = not self._local.stats() and self.backend == "native"
        experts, seconds = sum(map(len, order.held.values())), time.monotonic() - began
        log.info("loaded %d experts of %d layers in %.1f s", experts, len(order.held), seconds)

    def _load(self, check: Callable[[], None]) -> None:
        backends, config, held = self._backends, self.checkpoint.config, self.order.held
        checkpoint, quant = self.checkpoint, self.order.quant
        load = Loader(checkpoint, backends.cpu, quant, check)
        sizes = [
            (len(ids), StoredExperts(load, at, experts_of(config, at)).bytes_each)
            for at, ids in held.items()
        ]
        count, budget = self._memory.take(self, sizes)
        layers = tuple(range(layer, layer + 1) for layer in held)
        homes = backends.assign(Assignment(layers, gpu_layers=count)).experts
        loads = {ops: Loader(checkpoint, ops, quant, check) for ops in homes.values()}
        self.backend = "+".join(ops.backend for ops in loads)
        self.isa = "+".join(ops.isa for ops in loads)
        self._local = LocalStores(backends.params, budget, list(held)[:count])
        for layer, ops in homes.items():
            store = self._local(loads[ops], layer, experts_of(config, layer), held[layer])
            self._stores[layer] = ops, store

    def in_c(self) -> dict[int, Held]:
        """By layer, if all the experts are in the memory of the native ops. Otherwise empty."""
        stores = {layer: store for layer, (_, store) in self._stores.items()}
        held = {at: s.in_c for at, s in stores.items() if isinstance(s, ResidentExperts) and s.in_c}
        return held if len(held) == len(stores) else {}

    def run(self, job: Job) -> Floats:
        ops, store = self._stores[job.layer]
        try:
            h, routes = ops.upload(job.h), ops.upload_routes(job.ids, job.weights)
            return np.array([partial_sum(ops, store, h, routes, tree) for tree in job.subtrees])
        except DeviceError as error:
            self._backends.retreat(error)  # for the rank's next order
            raise

    def close(self) -> None:
        self._stores.clear()
        self._local.close()
        self._memory.give_back(self)


class _Client:
    """One rank's lease. It has a thread that loads its experts and then runs its jobs."""

    def __init__(self, order: Order, comm: CommParams, timeout: float) -> None:
        self.order, self.comm, self.timeout = order, comm, timeout
        self.quick_rows = 0  # a job of no more rows is expected to take under _QUICK_S
        self.heard = time.monotonic()
        self.jobs: queue.SimpleQueue[tuple[PeerId, Job] | None] = queue.SimpleQueue()
        self.shard: ExpertShard | None = None
        self.failure = ""
        self.gone = self.has_exchange = False

    def check(self) -> None:
        if self.gone:
            raise RingError("the head has left")


class ExpertService:
    """Holds experts for the ranks that attach, and runs their jobs.

    `on_leave` runs on the reactor thread when the last rank goes, with the error if any.
    """

    def __init__(
        self, endpoint: Endpoint, receiver: WeightReceiver, on_leave: Callable[[str | None], None]
    ) -> None:
        self._reactor, self._receiver, self._on_leave = endpoint.reactor, receiver, on_leave
        self._endpoint = endpoint
        self._clients: dict[int, _Client] = {}  # the reactor thread alone changes it
        self._numbers = itertools.count(secrets.randbits(62))  # none recurs after a restart
        self._computing = threading.Lock()  # each job may use every thread
        self._wanted = threading.Condition()  # a new order has come; guards `_lingering`
        self._watchdog = watchdog.Watchdog()
        self._memory = ShardMemory(endpoint.params)
        self._lingering: list[ExpertShard] = []
        self._last_left: _Client | None = None  # for as long as it may yet return
        self._closed = False
        endpoint.route(ExpertTag.ATTACH, self._attach)
        endpoint.route(ExpertTag.HOLD, self._hold)
        endpoint.route(ExpertTag.EXCHANGE, self._open_exchange)
        endpoint.route(ExpertTag.RUN, self._run)
        endpoint.route(ExpertTag.DETACH, self._detach)

    @property
    def heads(self) -> int:
        return len(self._clients) + (self._last_left is not None)

    def shards(self) -> list[ExpertShard]:
        """Those in use. For any thread."""
        return [shard for client in list(self._clients.values()) if (shard := client.shard)]

    def unload_idle(self) -> None:
        """Free the experts of ranks that have left, since the memory is wanted."""
        self._reclaim(None)

    def close(self) -> None:
        self._closed = True
        self._watchdog.close()
        for number in list(self._clients):
            self._evict(number)
        self.unload_idle()

    def _attach(self, caller: PeerId, message: Message) -> None:
        attach = message.read(ExpertsAttach)
        order = Order(attach.model_hash, attach.quant, dict(sorted(dict(attach.experts).items())))
        if len(self._clients) >= _MAX_CLIENTS:
            raise RingError(f"it already holds experts for {_MAX_CLIENTS} ranks")
        number, client = next(self._numbers), _Client(order, attach.comm, attach.timeout)
        self._clients[number] = client
        serve = partial(self._serve, number, client)
        threading.Thread(target=serve, name="experts", daemon=True).start()
        self._reactor.reply(caller, ExpertTag.ATTACH, ExpertsLease(number))

    def _hold(self, caller: PeerId, message: Message) -> None:
        client = self._client(message.read(ExpertsLease))
        shard = client.shard
        if problem := self._watchdog.problem:  # every client's jobs wait for that one
            client.failure = problem
            raise RingError(problem)
        state = ExpertsState(False)
        if shard:
            state = ExpertsState(True, shard.backend, shard.isa, bool(shard.in_c()))
        self._reactor.reply(caller, ExpertTag.HOLD, state)

    def _open_exchange(self, caller: PeerId, message: Message) -> None:
        asked, endpoint = message.read(ExpertsExchange), self._endpoint
        client = self._client(asked)
        if len(asked.secret) != group_link.SECRET_BYTES:
            raise WireError("the secret has the wrong size")
        if client.has_exchange or not (layers := client.shard and client.shard.in_c()):
            raise RingError("it has no exchange to offer")
        listener = group_link.Listener(endpoint.address_book, endpoint.params.exchange_ports)
        client.has_exchange = True
        serve = partial(self._serve_exchange, client, Answerer(layers), listener, asked.secret)
        threading.Thread(target=serve, name="expert exchange", daemon=True).start()
        self._reactor.reply(caller, ExpertTag.EXCHANGE, ExchangePort(listener.port))

    def _serve_exchange(
        self, client: _Client, experts: Answerer, listener: group_link.Listener, secret: bytes
    ) -> None:
        """A thread that answers a rank's small jobs, until the rank leaves or hangs up."""
        deadline, rank = time.monotonic() + _CALL_S, group_link.Member("its rank", Address("", 0))

        def check() -> None:
            if client.gone or time.monotonic() > deadline:
                raise GroupError("the rank has not called", 0)

        try:
            with closing(listener):
                group = group_link.connect(1, [rank, rank], secret, listener, False, 0, check)
            with closing(group):
                while not client.gone:
                    if group.has_message(0, 0.25):
                        job = group.receive(0, experts.largest_job)
                        with self._computing, self._watchdog.step(client.timeout):
                            answer = experts.answer(job)
                        group.send([0], answer)
        except GroupError as error:
            log.debug("%s", error)
        except Exception as error:
            client.failure = _reason(error)

    def _run(self, caller: PeerId, message: Message) -> None:
        sent = message.read(ExpertsJob)
        client = self._client(sent)
        if not (shard := client.shard) or client.jobs.qsize() >= _MAX_WAITING:
            raise RingError("a job came before it was ready for one")
        config, h = shard.checkpoint.config, message.tensors.get("h")
        job = Job.checked(sent, h, config, client.order.held)
        if len(job.h) <= client.quick_rows and self._computing.acquire(blocking=False):
            try:
                self._reactor.reply_frames(caller, _answer(client, shard, job))
            finally:
                self._computing.release()
        else:
            client.jobs.put((caller, job))

    def _detach(self, caller: PeerId, message: Message) -> None:
        self._leave(message.read(ExpertsLease).lease, None)
        self._reactor.reply(caller, ExpertTag.DETACH)

    def _client(self, message: ExpertsLease) -> _Client:
        if (client := self._clients.get(message.lease)) is None:
            raise RingError("it holds no experts for this rank any more")
        if client.failure:
            raise RingError(client.failure)
        client.heard = time.monotonic()
        return client

    def _expire(self, number: int) -> None:
        client = self._clients.get(number)
        if client and time.monotonic() - client.heard > client.timeout:
            error = f"the head whose experts it ran is lost: silent for {client.timeout:g} s"
            log.warning("%s", error)
            self._leave(number, error)

    def _leave(self, number: int, error: str | None) -> None:
        if client := self._evict(number):
            self._last_left = client
            news = partial(self._announce, client, error or client.failure or None)
            self._reactor.call_later(_RETURN_S, news)

    def _announce(self, client: _Client, error: str | None) -> None:
        if self._last_left is client:
            self._last_left = None
            if not self._clients:
                self._on_leave(error)

    def _evict(self, number: int) -> _Client | None:
        if client := self._clients.pop(number, None):
            client.gone = True
            client.jobs.put(None)
        return client

    def _serve(self, number: int, client: _Client) -> None:
        """A client's thread: it loads the experts, and then runs the jobs that are not quick."""
        try:
            if not (shard := self._reclaim(client.order)):
                checkpoint = self._receiver.checkpoint(client.order.model_hash)
                shard = ExpertShard(self._memory, checkpoint, client.order, client.check)
            client.shard = shard
        except Exception as error:
            client.failure = _reason(error)
        while not client.gone:
            try:
                work = client.jobs.get(timeout=min(client.timeout / 4, 1))
            except queue.Empty:
                self._reactor.call_soon(partial(self._expire, number))
            else:
                if work and client.shard:
                    with self._computing, self._watchdog.step(client.timeout):
                        frames = _answer(client, client.shard, work[1])
                    self._reactor.call_soon(partial(self._reactor.reply_frames, work[0], frames))
        shard, client.shard = client.shard, None
        if shard:
            self._linger(shard, 0 if client.failure or self._closed else _LINGER_S)

    def _linger(self, shard: ExpertShard, seconds: float) -> None:
        with self._wanted:
            self._lingering.append(shard)
            if not self._wanted.wait_for(lambda: shard not in self._lingering, seconds):
                self._lingering.remove(shard)
                shard.close()

    def _reclaim(self, order: Order | None) -> ExpertShard | None:
        """The experts of this order if they linger. Any others are freed."""
        with self._wanted:
            found = next((one for one in self._lingering if one.order == order), None)
            if found:
                self._lingering.remove(found)
            while self._lingering and not found:
                self._lingering.pop().close()
            self._wanted.notify_all()
        return found


def _answer(client: _Client, shard: ExpertShard, job: Job) -> list[bytes]:
    try:
        config, began = shard.checkpoint.config, time.perf_counter()
        weights = weights_used(config.blocks[job.layer], config.hidden)
        watchdog.begin(product_operations(weights, len(job.h)))
        sums = shard.run(job)
        seconds = time.perf_counter() - began
        client.quick_rows = len(job.h) if seconds < _QUICK_S and shard.is_prompt else 0
        return pack(ExpertTag.RUN, {"sums": sums}, client.comm, ExpertsDone(seconds))
    except Exception as error:
        client.failure = _reason(error)
        return pack(Tag.REFUSED, {}, None, Refused(client.failure))


def _reason(error: Exception) -> str:
    log.debug("running experts failed", exc_info=True)
    if isinstance(error, MemoryError):
        return "it is out of memory; give it --expert-cache, or the pattern fewer layers"
    return str(error) if isinstance(error, PipelineError | OSError) else repr(error)
