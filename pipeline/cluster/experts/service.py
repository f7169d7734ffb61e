"""A worker's side of combined mode: it holds experts for the ranks that call, and runs them."""

import itertools
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable
from functools import partial

from pipeline.cluster.protocol import (
    ExpertsAttach,
    ExpertsDone,
    ExpertsJob,
    ExpertsLease,
    ExpertsState,
    ExpertTag,
    Refused,
    Tag,
)
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.weights import WeightReceiver
from pipeline.comm.reactor import PeerId
from pipeline.comm.wire import Message, pack
from pipeline.errors import PipelineError, RingError
from pipeline.model.workload import product_operations, weights_used
from pipeline.params import CommParams, ContextParams
from pipeline.system import watchdog

from .job import Job
from .memory import ShardMemory
from .shard import ExpertShard, Order

log = logging.getLogger(__name__)

_MAX_CLIENTS = 256
_MAX_WAITING = 4  # jobs of one rank, which has no reason to send a second before its answer
_QUICK_S = 0.002  # such a job runs on the reactor thread, since a change of thread costs 0.1 ms
_RETURN_S = 1.0  # a rank whose layers change leaves, and attaches again at once
_LINGER_S = 60  # experts stay loaded for this long after their rank, in case it comes back


class _Client:
    """One rank's lease. It has a thread that loads its experts and then runs its jobs."""

    def __init__(self, order: Order, comm: CommParams, timeout: float) -> None:
        self.order, self.comm, self.timeout = order, comm, timeout
        self.quick_rows = 0  # a job of no more rows is expected to take under _QUICK_S
        self.heard = time.monotonic()
        self.jobs: queue.SimpleQueue[tuple[PeerId, Job] | None] = queue.SimpleQueue()
        self.shard: ExpertShard | None = None
        self.failure = ""
        self.gone = False

    def check(self) -> None:
        if self.gone:
            raise RingError("the head has left")


class ExpertService:
    """Holds experts for the ranks that attach, and runs their jobs.

    `on_leave` runs on the reactor thread when the last rank goes, with the error if any.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        params: ContextParams,
        receiver: WeightReceiver,
        on_leave: Callable[[str | None], None] = lambda error: None,
    ) -> None:
        self._endpoint, self._params = endpoint, params
        self._receiver, self._on_leave = receiver, on_leave
        self._clients: dict[int, _Client] = {}  # the reactor thread alone changes it
        self._numbers = itertools.count(secrets.randbits(62))  # none recurs after a restart
        self._computing = threading.Lock()  # each job may use every thread
        self._wanted = threading.Condition()  # a new order has come; guards `_lingering`
        self._watchdog = watchdog.Watchdog()
        self._memory = ShardMemory(params)
        self._lingering: list[ExpertShard] = []
        self._last_left: _Client | None = None  # for as long as it may yet return
        self._closed = False
        endpoint.route(ExpertTag.ATTACH, self._attach)
        endpoint.route(ExpertTag.HOLD, self._hold)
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
        threading.Thread(
            target=self._serve, args=(number, client), name="experts", daemon=True
        ).start()
        self._endpoint.reactor.reply(caller, ExpertTag.ATTACH, ExpertsLease(number))

    def _hold(self, caller: PeerId, message: Message) -> None:
        client = self._client(message.read(ExpertsLease))
        shard = client.shard
        if problem := self._watchdog.problem:  # every client's jobs wait for that one
            client.failure = problem
            raise RingError(problem)
        state = ExpertsState(True, shard.backend, shard.isa) if shard else ExpertsState(False)
        self._endpoint.reactor.reply(caller, ExpertTag.HOLD, state)

    def _run(self, caller: PeerId, message: Message) -> None:
        sent = message.read(ExpertsJob)
        client = self._client(sent)
        if not (shard := client.shard) or client.jobs.qsize() >= _MAX_WAITING:
            raise RingError("a job came before it was ready for one")
        job = Job.checked(
            sent, message.tensors.get("h"), shard.checkpoint.config, client.order.held
        )
        if len(job.h) <= client.quick_rows and self._computing.acquire(blocking=False):
            try:
                self._reply(caller, _answer(client, shard, job))
            finally:
                self._computing.release()
        else:
            client.jobs.put((caller, job))

    def _detach(self, caller: PeerId, message: Message) -> None:
        self._leave(message.read(ExpertsLease).lease, None)
        self._endpoint.reactor.reply(caller, ExpertTag.DETACH)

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
            timer = threading.Timer(_RETURN_S, self._endpoint.reactor.call_soon, [news])
            timer.daemon = True
            timer.start()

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
        reactor = self._endpoint.reactor
        try:
            client.shard = self._reclaim(client.order) or ExpertShard(
                self._params,
                self._receiver.checkpoint(client.order.model_hash),
                client.order,
                self._memory,
                client.check,
            )
        except Exception as error:
            client.failure = _reason(error)
        while not client.gone:
            try:
                work = client.jobs.get(timeout=min(client.timeout / 4, 1))
            except queue.Empty:
                reactor.call_soon(partial(self._expire, number))
            else:
                if work and client.shard:
                    with self._computing, self._watchdog.step(client.timeout):
                        frames = _answer(client, client.shard, work[1])
                    reactor.call_soon(partial(self._reply, work[0], frames))
        shard, client.shard = client.shard, None
        if shard:
            self._linger(shard, 0 if client.failure or self._closed else _LINGER_S)

    def _reply(self, caller: PeerId, frames: list[bytes]) -> None:
        self._endpoint.reactor.reply_frames(caller, frames)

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
