"""The head's reactor thread, which tends the members and the epoch, and what it sends them."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from pipeline.cluster.failures import Fault, RingFailure, own_failure
from pipeline.cluster.protocol import (
    INHERITED_OPTIONS,
    SHARED_OPTIONS,
    Attach,
    RankInfo,
    Tag,
    piece_bytes,
    rank_name,
)
from pipeline.cluster.rank.rpc import RpcHandlers
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.transport.heartbeat import ping_interval
from pipeline.cluster.transport.link_codecs import CodecChooser
from pipeline.cluster.weights.listing import Cut
from pipeline.cluster.weights.sender import WeightsRefused, supply
from pipeline.comm.calls import Call
from pipeline.comm.reactor import Event, PeerId
from pipeline.comm.wire import Message
from pipeline.errors import RingError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import describe
from pipeline.model.slices import tensors_for
from pipeline.options import pick
from pipeline.params import ContextParams
from pipeline.placement import Assignment, Plan
from pipeline.trace.tracer import Tracer

from .epoch import EpochSpec, HeadEpoch, Preload, RingListener
from .membership import Member, Membership
from .membership import PresetInfo as PresetInfo
from .roster import Published, Rosters

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_HURRIED_TICK_S = 0.05  # while an epoch begins or ends


class Coordinator:
    """Owns the head's endpoint, its membership and its current epoch, on a thread of its own.

    Other threads act through `call`, and hear back through `listener`.
    `exits` gives the status of each --local worker whose process has ended since the last call.
    """

    def __init__(
        self,
        params: ContextParams,
        exits: Callable[[], Mapping[str, int]],
        preset_info: PresetInfo,
        listener: RingListener,
    ) -> None:
        self.preset_info = preset_info
        self._exits, self._listener = exits, listener
        self.run = secrets.randbits(62)  # names this head to its workers; epochs count on from it
        self.epoch: HeadEpoch | None = None
        self.preload: Preload | None = None
        with ExitStack() as stack:
            self.endpoint = endpoint = Endpoint(params, busy=lambda run: "it is a head")
            stack.callback(endpoint.reactor.close)
            endpoint.route(Tag.PIPELINE_ATTACH, self._refuse_a_rival)
            self.membership = Membership(
                endpoint, self.run, params.named_workers, self._lost, self._replaced, preset_info
            )
            self.rosters = Rosters(endpoint, self.run, self.membership, preset_info)
            if succession := preset_info.succession:
                endpoint.replaced[succession.run] = rank_name(endpoint.name, succession.own)
            self._finder = None
            if params.discover:
                from pipeline.cluster.discovery import Finder

                self._finder = Finder(params)
                stack.callback(self._finder.close)
            self._parts = stack.pop_all()
        self._discovering = self._unloads = False
        self._goodbye: str | None = None  # once closing: the error for the workers, or ""
        self._thread = threading.Thread(target=self._run, name="control", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, function: Callable[[], Result]) -> Future[Result]:
        """Run `function` on the reactor thread, unless the endpoint closes first."""

        def run() -> None:
            try:
                result.set_result(function())
            except RingError as error:
                result.set_exception(error)

        result: Future[Result] = Future()
        self.endpoint.reactor.call_soon(run)
        return result

    def start_discovery(self) -> None:
        """Enrol the workers that have been discovered, now and from now on. For `call`."""
        self._discovering = True
        self._tick()

    def publish(self, published: Published) -> None:
        """Have the workers told where they stand. For `call`."""
        self.rosters.published = published
        self.rosters.tick()

    def names(self) -> dict[str, str]:
        """Each worker's, by its address. For any thread."""
        return {address: member.name for address, member in self.membership.members.items()}

    def begin_epoch(
        self,
        spec: EpochSpec,
        addresses: Sequence[str],
        tracer: Tracer | None,
        earlier: RpcHandlers | None,
    ) -> HeadEpoch:
        """Attach the workers at these addresses, in ring order. For `call`."""
        members = [self.membership.members[address] for address in addresses]
        self.epoch = HeadEpoch(self.endpoint, spec, members, self._listener, tracer, earlier)
        return self.epoch

    def begin_preload(self, attaches: Mapping[Member, Attach]) -> Preload:
        """For `call`."""
        self.preload = Preload(attaches)
        return self.preload

    def end_preload(self) -> None:
        """For `call`."""
        preload, self.preload = self.preload, None
        if preload:
            preload.end()

    def address_for(self, worker: str) -> str:
        """The head's own address, as this worker is to dial it."""
        address_book = self.endpoint.address_book
        try:
            return address_book.own_address(address_book.dial(worker))
        except RingError as error:
            raise RingFailure(str(error), Fault.RANK, worker) from None

    def make_epoch_spec(
        self, checkpoint: Checkpoint, codecs: CodecChooser, plan: Plan, number: int
    ) -> EpochSpec:
        """Describe the ring of `plan`. `number` counts this head's epochs from 1."""
        params, config, workers = self.endpoint.params, checkpoint.config, plan.members[1:]
        about = params.model, config.layers, config.width
        info = RankInfo(self.run + number, 0, plan.members, plan.assignments[0], *about)
        info.followers = tuple(rank for rank, one in enumerate(plan.assignments) if one.follows)
        names, succession = self.names(), self.preset_info.succession
        info.names = (self.endpoint.name, *(names.get(one, "worker") for one in workers))
        links, manifest = codecs.resolve(plan), describe(checkpoint, [])
        options = params.as_options() | {"layer_split": params.split}
        attaches = []
        for rank, address in enumerate(workers, start=1):
            ring = (self.address_for(address), *workers)
            attach = Attach(
                run=self.run,
                process=self.endpoint.process,
                info=replace(info, rank=rank, ring=ring, assignment=plan.assignments[rank]),
                peers=() if succession else params.peers,
                place=params.peers.index(address) if address in params.peers else 0,
                options=pick(options, SHARED_OPTIONS + INHERITED_OPTIONS),
                codec=links[rank],
                switched=codecs.switched,
                manifest=manifest,
                any_model=bool(self.preset_info.aliases),
                replaces=succession.run if succession else None,
            )
            attaches.append(attach)
        all_named = set(workers) <= set(params.named_workers)
        is_first = number == 1 and not self.preset_info.follows and all_named
        return EpochSpec(info, attaches, links, is_first)

    def send_weights(
        self, checkpoint: Checkpoint, epoch: HeadEpoch, rank: int, assignment: Assignment
    ) -> None:
        """See that a worker has its layers, and have it load them. It needs its own thread."""

        def check() -> None:
            if epoch.failure or epoch.over.done():
                raise RingError("the epoch is over")

        info, strict = epoch.info, rank in epoch.strict
        try:
            address, name = info.ring[rank], info.name(rank)
            model_hash = self.send_layers(checkpoint, address, name, assignment, strict, check)
            self.call(partial(epoch.load, rank, model_hash))
        except RingFailure as failure:
            self.call(partial(epoch.fail, failure))

    def send_layers(
        self,
        checkpoint: Checkpoint,
        address: str,
        name: str,
        assignment: Assignment,
        strict: bool,
        check: Callable[[], None],
    ) -> str:
        """Send a worker the layers it lacks. Returns the model's hash, or raises RingFailure."""
        endpoint = self.endpoint
        try:
            names, rows = tensors_for(checkpoint, assignment)
            dial, timeout = endpoint.address_book.dial(address), endpoint.params.peer_timeout
            with Call(dial, endpoint.key, timeout, check, name=name) as call:
                piece, cut = piece_bytes(endpoint.params), Cut(rows, endpoint.params.quant)
                return supply(call, checkpoint, names, piece, strict, cut)
        except RingFailure:
            raise
        except WeightsRefused as error:
            raise RingFailure(
                str(error), Fault.WORK, address, bad_input=error.bad_input, refusal=True
            ) from error
        except RingError as error:
            raise RingFailure(str(error), Fault.RANK, address) from None
        except Exception as error:
            head = rank_name(endpoint.name, endpoint.address_book.own_address())
            raise own_failure(head, error) from error

    def close(self, error: str = "", unload: bool = False) -> None:
        """Let the workers go, saying why if the run failed. `unload` frees their layers too."""

        def begin_closing() -> None:
            self._goodbye, self._unloads = self._goodbye or error, self._unloads or unload

        self.call(begin_closing)
        if self._thread is not threading.current_thread():  # a finaliser may run on any thread
            self._thread.join()

    def _run(self) -> None:
        interval, next_tick = ping_interval(self.endpoint.params.peer_timeout), 0.0
        try:
            while self._goodbye is None or self.epoch:
                wait = next_tick - time.monotonic()
                if self.epoch and not self.epoch.is_settled:
                    wait = min(wait, _HURRIED_TICK_S)
                for event in self.endpoint.reactor.poll(wait):
                    self._handle(event)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + interval
                    self._tick()
                if epoch := self.epoch:
                    if self._goodbye is not None:
                        epoch.end()
                    epoch.advance()
                    if epoch.over.done():
                        self.epoch = None
        except Exception as error:
            self._goodbye = str(error)
            self._listener.on_crash(error)
        finally:
            self.membership.dismiss(self._goodbye or "", self._unloads)
            self._parts.close()

    def _tick(self) -> None:
        for address, status in self._exits().items():
            member = self.membership.members[address]
            how = f"signal {-status}" if status < 0 else f"status {status}"
            self.membership.lose(member, f"{member.label} is lost: its process ended with {how}")
        if self._finder and self._discovering:
            self.membership.hear_of(self._finder.addresses())
        self.membership.tick()
        self.rosters.tick()
        if self.epoch:
            self.epoch.tick()
        self._listener.on_tick()

    def _handle(self, event: Event) -> None:
        if member := self.membership.owner(event):
            self.membership.notice(member, event)
            if self.epoch:
                self.epoch.hear(member, event)
            if self.preload:
                self.preload.hear(member, event)
        elif not (self.epoch and self.epoch.handle(event)):
            self.endpoint.answer(event)

    def _lost(self, member: Member) -> None:
        epoch = self.epoch
        is_reported = False  # by the listener, as the failure that ends the epoch
        if epoch and member in epoch.ranks:
            is_reported = not epoch.failure
            epoch.fail(RingFailure(member.problem, Fault.RANK, member.address))
        if not is_reported and self._goodbye is None and self.endpoint.params.on_failure != "fail":
            log.warning("%s", member.problem)

    def _replaced(self, successor: str) -> None:
        self._listener.on_crash(
            RingError(
                f"this head was taken for lost, and {successor} has replaced it. To rejoin that "
                "ring, start this machine as a worker."
            )
        )

    def _refuse_a_rival(self, caller: PeerId, message: Message) -> None:
        raise RingError(f"rank 0 is taken twice: {self.endpoint.process} is a head too")
