"""A rank's link to one expert peer, and the jobs that it carries.

A thread of its own brings the peer its experts, watches it, and does so again when it returns.
The compute thread sends jobs on a second connection, and so never waits for any of that. Jobs
of a few tokens go on a third, the exchange, which is a tensor-parallel group's kind of connection.
"""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.address import parse_address
from pipeline.cluster.protocol import (
    MAX_SUBTREES,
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
    piece_bytes,
)
from pipeline.cluster.transport import group_link
from pipeline.cluster.transport.heartbeat import ping_interval
from pipeline.cluster.weights.listing import Cut
from pipeline.cluster.weights.sender import supply
from pipeline.comm.calls import Call, CallRefused
from pipeline.comm.codecs.payloads import MAX_VALUES
from pipeline.comm.keys import key_of
from pipeline.comm.schema import Body
from pipeline.comm.wire import Message, send_tensors, unpack
from pipeline.errors import GroupError, PipelineError, RingError, WireError
from pipeline.kernels.expert_exchange import Exchange
from pipeline.kernels.group import Group
from pipeline.kernels.interface import Floats
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.config import ModelConfig
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.experts import subtrees
from pipeline.params import CommParams, ContextParams
from pipeline.system import watchdog

from .pattern import expert_tensors

log = logging.getLogger(__name__)

_MAX_ROWS = 4096
_START_WAIT_S = 5  # for a peer that is started at the same moment as this rank
_RETRY_S = 0.25
_DIAL_S = 1.0  # the exchange port is open before it is dialled
_LONGEST_RETRY_S = 30  # after refusals, each of which may have cost the peer a load


def most_rows(hidden: int) -> int:
    """In one job, so that its answer fits a message."""
    return min(_MAX_ROWS, MAX_VALUES // (MAX_SUBTREES * hidden))


def experts_of(config: ModelConfig, layer: int) -> ExpertsConfig:
    part = config.blocks[layer].feed_forward if 0 <= layer < config.layers else None
    if not isinstance(part, ExpertsConfig):
        raise WireError(f"the model has no experts in a layer {layer}")
    return part


class Job(NamedTuple):
    """Some tokens in one layer. The answer is their partial sums, `[subtrees, rows, hidden]`."""

    layer: int
    subtrees: tuple[range, ...]
    h: Floats  # [rows, hidden]
    ids: NDArray[np.int32]  # [rows, used], with the experts that others run
    weights: Floats  # [rows, used]

    def as_message(self, lease: int) -> ExpertsJob:
        """All but `h`, which travels as a tensor."""
        ids, weights = self.ids.astype("<i4", copy=False), self.weights.astype("<f4", copy=False)
        return ExpertsJob(lease, self.layer, self.subtrees, ids.tobytes(), weights.tobytes())

    @classmethod
    def checked(
        cls, sent: ExpertsJob, h: Floats | None, config: ModelConfig, held: dict[int, range]
    ) -> Self:
        """Raises WireError unless a peer that holds these experts can run the job."""
        if (layer := sent.layer) not in held:
            raise WireError(f"this peer holds no experts of layer {layer}")
        experts, own = experts_of(config, layer), held[layer]
        width = experts.latent or config.hidden
        if h is None or h.shape[1:] != (width,) or not 0 < len(h) <= most_rows(width):
            raise WireError(f"a job has 1 to {most_rows(width)} rows of {width}")
        shape = len(h), experts.used
        if not len(sent.ids) == len(sent.weights) == 4 * shape[0] * shape[1]:
            raise WireError(f"a job needs {experts.used} ids and weights for each row")
        ids = np.frombuffer(sent.ids, "<i4").astype(np.int32).reshape(shape)
        weights = np.frombuffer(sent.weights, "<f4").astype(np.float32).reshape(shape)
        if ids.min() < 0 or ids.max() >= experts.count or (ids[:, 1:] <= ids[:, :-1]).any():
            raise WireError(f"a row's experts must ascend, from 0 to {experts.count - 1}")
        for subtree in sent.subtrees:
            if not own.start <= subtree.start < subtree.stop <= own.stop:
                raise WireError(f"this peer holds only experts {own.start} to {own.stop - 1}")
            if subtrees(subtree, experts.count) != [subtree]:
                raise WireError(f"experts {subtree.start} to {subtree.stop - 1} are no subtree")
        if any(left.stop > right.start for left, right in pairwise(sent.subtrees)):
            raise WireError("a job's subtrees must ascend")
        return cls(layer, sent.subtrees, h, ids, weights)


class Lease(NamedTuple):
    """A peer's promise to hold this rank's experts, with the kernels that it runs them on."""

    number: int
    backend: str
    isa: str
    group: Group | None = None  # the exchange


class Sums(NamedTuple):
    """A peer's answer to a job."""

    values: Floats  # [subtrees, rows, hidden]
    compute_s: float  # on the peer
    waited_s: float  # here


class _Refusal(RingError):
    """The peer answers, but will not hold the experts or run the job."""


class Link:
    """A rank's link to one expert peer.

    `held` is the peer's experts by layer, and `fallback` says what the rank does without it.
    """

    def __init__(
        self,
        address: str,
        params: ContextParams,
        checkpoint: Checkpoint,
        held: dict[int, range],
        comm: CommParams,
        fallback: Callable[[], str],
        exchanges: bool,
    ) -> None:
        self.address, self.held, self.name = address, held, f"the expert peer {address}"
        self.lease: Lease | None = None  # while the peer is ready for jobs
        self.reachable = False
        self.settled = threading.Event()  # the first attempt has succeeded or failed
        self.exchange = Exchange() if exchanges else None
        self._exchanging: Lease | None = None  # in the batch at hand
        self._lacks_exchange = False
        self._round_trips = self._bytes_sent = 0
        self._params, self._checkpoint, self._comm = params, checkpoint, comm
        self._fallback = fallback
        self._call = partial(Call, address, key_of(params), name=self.name)
        self._interval = ping_interval(params.peer_timeout)
        self._closing = threading.Event()
        self._changing = threading.Lock()
        self._said = ""  # the last warning, which is not repeated
        self._refused = False
        self._jobs: tuple[Lease, Call] | None = None
        self._pending: Job | None = None
        self._thread = threading.Thread(target=self._run, name=f"peer {address}", daemon=True)

    def start(self, earlier: "Link | None") -> None:
        """A peer that an earlier link had given up is not waited for, or warned of, again."""
        if earlier and earlier._said:
            self._said = earlier._said
            self.settled.set()
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._hang_up()
        if self._thread.is_alive():
            self._thread.join(1)  # for its goodbye. It may be hashing, and then ends by itself

    @property
    def traffic(self) -> tuple[int, int]:
        """The jobs answered, and the bytes of rows sent."""
        jobs, size, _ = self.exchange.traffic if self.exchange else (0, 0, False)
        return self._round_trips + jobs, self._bytes_sent + size

    def ready_exchange(self, is_wanted: bool) -> bool:
        """Before a batch that the C may run. False if the peer is there but would be left out."""
        assert self.exchange
        lease = self.lease
        self._exchanging = lease if is_wanted and lease and lease.group else None
        self.exchange.use(self._exchanging and self._exchanging.group)
        return lease is self._exchanging

    def check_exchange(self) -> None:
        """After such a batch, in which the rank has run a failed peer's experts itself."""
        if self._exchanging and self.exchange and self.exchange.traffic.has_failed:
            self._lose(self._exchanging, RingError(f"{self.name} is lost: its connection closed"))

    def send(self, job: Job) -> bool:
        """False if the peer is lost. Otherwise `receive` comes next."""
        if (lease := self.lease) is None:
            return False
        if self._pending or (self._jobs and self._jobs[0] is not lease):
            self._hang_up()  # what comes on that connection answers another job
        try:
            if self._jobs is None:
                check = partial(self._require, lease)
                self._jobs = lease, self._call(self._params.peer_timeout, check, keep_alive=True)
            call, meta, h = self._jobs[1], job.as_message(lease.number), {"h": job.h}
            self._bytes_sent += send_tensors(call, ExpertTag.RUN, h, self._comm, meta=meta)
        except PipelineError as error:
            self._lose(lease, error)
            return False
        self._pending = job
        return True

    def receive(self) -> Sums | None:
        """None if the peer is lost."""
        assert self._jobs
        assert self._pending
        (lease, call), job, began = self._jobs, self._pending, time.perf_counter()
        try:
            frames = call.receive_frames()  # a job may outlast the timeout, if pings are answered
            waited = time.perf_counter() - began
            answer = unpack(frames)
            seconds = self._expect(answer, ExpertTag.RUN).read(ExpertsDone).compute_s
            sums = answer.tensors.get("sums")
            if sums is None or sums.shape != (len(job.subtrees), *job.h.shape):
                raise WireError("its sums are not those of the job")
        except PipelineError as error:
            self._lose(lease, error)
            return None
        self._pending = None
        self._round_trips += 1
        return Sums(sums, seconds, waited)

    def _hang_up(self) -> None:
        if self._jobs:
            self._jobs[1].close()
        self._jobs = self._pending = None

    def _run(self) -> None:
        """The link's thread: attach to the peer, and try again whenever it is lost."""
        pause = _RETRY_S
        patience = min(_START_WAIT_S, self._params.connect_timeout, self._params.peer_timeout)
        while not self._closing.is_set():
            began, self._refused = time.monotonic(), False
            try:
                with self._call(patience, self._check, patient=True) as call:
                    self._attach(call)
            except (PipelineError, OSError) as error:
                self._lose(self.lease, error)
            except Exception as error:
                log.debug("the link to %s failed", self.address, exc_info=True)
                self._lose(self.lease, _Refusal(repr(error)))
            self.settled.set()
            again = self._refused and time.monotonic() - began < _LONGEST_RETRY_S
            pause = min(2 * pause, _LONGEST_RETRY_S) if again else _RETRY_S
            self._closing.wait(pause)

    def _attach(self, call: Call) -> None:
        """Bring the peer its experts, and then tell it at intervals that they are still wanted."""
        try:
            call.ask(Tag.PING)
        except RingError as error:
            self.reachable = isinstance(error, CallRefused)
            raise
        self.reachable, call.timeout = True, self._params.peer_timeout
        config = self._checkpoint.config
        names = [name for layer in self.held for name in expert_tensors(config, layer)]
        params, experts = self._params, list(self.held.items())
        cut = Cut(quant=params.quant)
        model_hash = supply(call, self._checkpoint, names, piece_bytes(params), cut=cut)
        attach = ExpertsAttach(model_hash, params.quant, experts, self._comm, params.peer_timeout)
        mine = self._ask(call, ExpertTag.ATTACH, attach).read(ExpertsLease)
        group = None
        try:
            while not (state := self._ask(call, ExpertTag.HOLD, mine).read(ExpertsState)).ready:
                self._closing.wait(0.02)
                self._check()
            if self.exchange and state.exchanges:
                group = self._open_exchange(call, mine)
            lease = Lease(mine.lease, state.backend, state.isa, group)
            self._gain(lease)
            while not self._closing.wait(self._interval) and self.lease is lease:
                self._ask(call, ExpertTag.HOLD, mine)
        finally:
            if group:
                group.close()
            with contextlib.suppress(RingError):
                call.send(ExpertTag.DETACH, mine)

    def _open_exchange(self, call: Call, mine: ExpertsLease) -> Group | None:
        secret = secrets.token_bytes(group_link.SECRET_BYTES)
        try:
            answer = self._ask(call, ExpertTag.EXCHANGE, ExpertsExchange(mine.lease, secret))
            port = answer.read(ExchangePort).port
            peer = group_link.member_at(self.name, parse_address(self.address), port)
            return group_link.connect(0, [peer, peer], secret, None, False, _DIAL_S, self._check)
        except (GroupError, _Refusal) as error:
            if not self._lacks_exchange:
                self._lacks_exchange, cause = True, str(error).partition(". ")[0]
                log.warning("%s. Decoding with it is slower until that port is open.", cause)
            return None

    def _ask(self, call: Call, tag: ExpertTag, meta: Body) -> Message:
        return self._expect(call.ask(tag, meta), tag)

    def _expect(self, answer: Message, tag: ExpertTag) -> Message:
        if answer.tag == tag:
            return answer
        if answer.tag == Tag.REFUSED:
            raise _Refusal(f"{self.name} refuses: {answer.read(Refused).reason}")
        raise _Refusal(f"{self.name} runs no experts for others: start it with --role worker")

    def _check(self) -> None:
        if self._closing.is_set():
            raise RingError("the link is closed")

    def _require(self, lease: Lease) -> None:
        """Runs while a job is awaited. The peer's own watchdog bounds that wait."""
        watchdog.advance()
        if self.lease is not lease:
            raise RingError("the peer is lost")

    def _gain(self, lease: Lease) -> None:
        with self._changing:
            self.lease, back, self._said = lease, bool(self._said), ""
        verb = "is back, with" if back else "holds"
        layers = "1 layer" if len(self.held) == 1 else f"{len(self.held)} layers"
        kernels = f"{lease.backend} {lease.isa}"
        log.info("%s %s experts of %s, on %s", self.name, verb, layers, kernels)
        self.settled.set()

    def _lose(self, lease: Lease | None, error: Exception) -> None:
        """From either thread. One warning says why, and another only for a new refusal."""
        with self._changing:
            if lease is not self.lease or self._closing.is_set():
                return
            reason = str(error).rstrip(".")
            if self.address not in reason:
                reason = f"{self.name} cannot be used: {reason}"
            silent = type(error) is RingError
            self.lease, self._refused = None, not silent
            self.reachable &= not silent
            if not self._said or (self._refused and reason != self._said):
                self._said = reason
                log.warning("%s. %s", reason, self._fallback())
