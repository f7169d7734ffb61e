"""A worker's side of combined mode: it holds experts for the ranks that call, and runs them."""

import itertools
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable
from functools import partial

from ...comm.links import Caller
from ...comm.wire import Message, field, pack
from ...errors import PipelineError, RingError, WireError
from ...model.workload import product_operations, weights_used
from ...options import pick
from ...params import CommParams, ContextParams
from ...system import watchdog
from ..port import Port
from ..protocol import Tag
from ..weights import Depot
from .lodger import Lodger, Order
from .messages import ExpertTag, Job, coding
from .room import Room

log = logging.getLogger(__name__)

_MAX_TENANTS = 256
_MAX_WAITING = 4  # jobs of one rank, which has no reason to send a second before its answer
_QUICK_S = 0.002  # such a job runs on the port's thread, since a change of thread costs 0.1 ms
_RETURN_S = 1.0  # a rank whose layers change leaves, and attaches again at once
_LINGER_S = 60  # experts stay loaded for this long after their rank, in case it comes back


class _Tenant:
    """One rank's lease. It has a thread that loads its experts and then runs its jobs."""

    def __init__(self, order: Order, comm: CommParams, timeout: float) -> None:
        self.order, self.comm, self.timeout = order, coding(comm), timeout
        self.quick_rows = 0  # a job of no more rows is expected to take under _QUICK_S
        self.heard = time.monotonic()
        self.jobs: queue.SimpleQueue[tuple[Caller, Job] | None] = queue.SimpleQueue()
        self.lodger: Lodger | None = None
        self.failure = ""
        self.gone = False

    def check(self) -> None:
        if self.gone:
            raise RingError("the head has left")


class ExpertService:
    """`on_leave` runs on the port's thread when the last rank goes, with the error if any."""

    def __init__(
        self,
        port: Port,
        params: ContextParams,
        depot: Depot,
        on_leave: Callable[[str | None], None] = lambda error: None,
    ) -> None:
        self._port, self._params, self._depot, self._on_leave = port, params, depot, on_leave
        self._tenants: dict[int, _Tenant] = {}  # the port's thread alone changes it
        self._numbers = itertools.count(secrets.randbits(62))  # none recurs after a restart
        self._computing = threading.Lock()  # each job may use every thread
        self._wanted = threading.Condition()  # a new order has come; guards `_lingering`
        self._watchdog = watchdog.Watchdog()
        self._room = Room(params)
        self._lingering: list[Lodger] = []
        self._last_left: _Tenant | None = None  # for as long as it may yet return
        self._closed = False
        port.route(ExpertTag.ATTACH, self._attach)
        port.route(ExpertTag.HOLD, self._hold)
        port.route(ExpertTag.RUN, self._run)
        port.route(ExpertTag.DETACH, self._detach)

    @property
    def heads(self) -> int:
        return len(self._tenants) + (self._last_left is not None)

    def lodgers(self) -> list[Lodger]:
        """Those in use. For any thread."""
        return [lodger for tenant in list(self._tenants.values()) if (lodger := tenant.lodger)]

    def vacate(self) -> None:
        """Free the experts of ranks that have left, since the memory is wanted."""
        self._reclaim(None)

    def close(self) -> None:
        self._closed = True
        self._watchdog.close()
        for number in list(self._tenants):
            self._evict(number)
        self.vacate()

    def _attach(self, caller: Caller, message: Message) -> None:
        meta = message.meta
        order, timeout = Order.parse(meta), field(meta, "timeout", float)
        comm = CommParams.of(**pick(field(meta, "comm", dict), CommParams.options()))
        if not 0 < timeout <= 1e6:
            raise WireError("the timeout is out of range")
        if len(self._tenants) >= _MAX_TENANTS:
            raise RingError(f"it already holds experts for {_MAX_TENANTS} ranks")
        number, tenant = next(self._numbers), _Tenant(order, comm, timeout)
        self._tenants[number] = tenant
        threading.Thread(
            target=self._serve, args=(number, tenant), name="experts", daemon=True
        ).start()
        self._port.board.reply(caller, ExpertTag.ATTACH, {"lease": number})

    def _hold(self, caller: Caller, message: Message) -> None:
        tenant = self._tenant(message)
        lodger = tenant.lodger
        if problem := self._watchdog.problem:  # every tenant's jobs wait for that one
            tenant.failure = problem
            raise RingError(problem)
        kernels = {"backend": lodger.backend, "isa": lodger.isa} if lodger else {}
        self._port.board.reply(caller, ExpertTag.HOLD, {"ready": bool(lodger), **kernels})

    def _run(self, caller: Caller, message: Message) -> None:
        tenant = self._tenant(message)
        if not (lodger := tenant.lodger) or tenant.jobs.qsize() >= _MAX_WAITING:
            raise RingError("a job came before it was ready for one")
        job = Job.parse(message, lodger.checkpoint.config, tenant.order.held)
        if len(job.h) <= tenant.quick_rows and self._computing.acquire(blocking=False):
            try:
                self._reply(caller, _answer(tenant, lodger, job))
            finally:
                self._computing.release()
        else:
            tenant.jobs.put((caller, job))

    def _detach(self, caller: Caller, message: Message) -> None:
        self._leave(field(message.meta, "lease", int), None)
        self._port.board.reply(caller, ExpertTag.DETACH)

    def _tenant(self, message: Message) -> _Tenant:
        if (tenant := self._tenants.get(field(message.meta, "lease", int))) is None:
            raise RingError("it holds no experts for this rank any more")
        if tenant.failure:
            raise RingError(tenant.failure)
        tenant.heard = time.monotonic()
        return tenant

    def _expire(self, number: int) -> None:
        tenant = self._tenants.get(number)
        if tenant and time.monotonic() - tenant.heard > tenant.timeout:
            error = f"the head whose experts it ran is lost: silent for {tenant.timeout:g} s"
            log.warning("%s", error)
            self._leave(number, error)

    def _leave(self, number: int, error: str | None) -> None:
        if tenant := self._evict(number):
            self._last_left = tenant
            news = partial(self._announce, tenant, error or tenant.failure or None)
            timer = threading.Timer(_RETURN_S, self._port.board.call_soon, [news])
            timer.daemon = True
            timer.start()

    def _announce(self, tenant: _Tenant, error: str | None) -> None:
        if self._last_left is tenant:
            self._last_left = None
            if not self._tenants:
                self._on_leave(error)

    def _evict(self, number: int) -> _Tenant | None:
        if tenant := self._tenants.pop(number, None):
            tenant.gone = True
            tenant.jobs.put(None)
        return tenant

    def _serve(self, number: int, tenant: _Tenant) -> None:
        """A tenant's thread."""
        board = self._port.board
        try:
            tenant.lodger = self._reclaim(tenant.order) or Lodger(
                self._params,
                self._depot.checkpoint(tenant.order.model_hash),
                tenant.order,
                self._room,
                tenant.check,
            )
        except Exception as error:
            tenant.failure = _reason(error)
        while not tenant.gone:
            try:
                work = tenant.jobs.get(timeout=min(tenant.timeout / 4, 1))
            except queue.Empty:
                board.call_soon(partial(self._expire, number))
            else:
                if work and tenant.lodger:
                    with self._computing, self._watchdog.step(tenant.timeout):
                        frames = _answer(tenant, tenant.lodger, work[1])
                    board.call_soon(partial(self._reply, work[0], frames))
        lodger, tenant.lodger = tenant.lodger, None
        if lodger:
            self._linger(lodger, 0 if tenant.failure or self._closed else _LINGER_S)

    def _reply(self, caller: Caller, frames: list[bytes]) -> None:
        self._port.board.reply_frames(caller, frames)

    def _linger(self, lodger: Lodger, seconds: float) -> None:
        with self._wanted:
            self._lingering.append(lodger)
            if not self._wanted.wait_for(lambda: lodger not in self._lingering, seconds):
                self._lingering.remove(lodger)
                lodger.close()

    def _reclaim(self, order: Order | None) -> Lodger | None:
        """The experts of this order if they linger. Any others are freed."""
        with self._wanted:
            found = next((one for one in self._lingering if one.order == order), None)
            if found:
                self._lingering.remove(found)
            while self._lingering and not found:
                self._lingering.pop().close()
            self._wanted.notify_all()
        return found


def _answer(tenant: _Tenant, lodger: Lodger, job: Job) -> list[bytes]:
    try:
        config, began = lodger.checkpoint.config, time.perf_counter()
        weights = weights_used(config.blocks[job.layer], config.hidden)
        watchdog.begin(product_operations(weights, len(job.h)))
        sums = lodger.run(job)
        seconds = time.perf_counter() - began
        tenant.quick_rows = len(job.h) if seconds < _QUICK_S and lodger.is_prompt else 0
        return pack(ExpertTag.RUN, {"sums": sums}, tenant.comm, {"compute_s": seconds})
    except Exception as error:
        tenant.failure = _reason(error)
        return pack(Tag.REFUSED, {}, None, {"reason": tenant.failure})


def _reason(error: Exception) -> str:
    log.debug("running experts failed", exc_info=True)
    if isinstance(error, MemoryError):
        return "it is out of memory; give it --expert-cache, or the pattern fewer layers"
    return str(error) if isinstance(error, PipelineError | OSError) else repr(error)
