"""The control messages: what a rank is, what it has cached, and how requests use expert peers."""

import logging
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import PurePath
from typing import Any, NamedTuple

from msgspec import to_builtins

from pipeline.cluster.failures import reason_of
from pipeline.cluster.protocol import (
    CachedModels,
    CacheRequest,
    ControlTag,
    EngineInfo,
    InfoRequest,
    ModeRequest,
    ModeSet,
    PeerState,
    Refused,
    Tag,
)
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.cluster.weights.cache import list_cache, prune_cache
from pipeline.comm import schema
from pipeline.comm.calls import Call
from pipeline.comm.keys import ClusterKey
from pipeline.comm.reactor import PeerId
from pipeline.comm.wire import AnyMeta, Message
from pipeline.errors import InputError, PipelineError, RingError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import model_hash
from pipeline.params import ContextParams
from pipeline.params.ring import COMBINED, COMBINED_STATIC, SOLO

log = logging.getLogger(__name__)

_MAX_ASKERS = 32  # whose answers are being worked out
_HASH_WAIT_S = 4
_WORKER_WAIT_S = 2


class Status(NamedTuple):
    """What a rank knows of itself at one moment."""

    checkpoint: Checkpoint | None = None
    workers: tuple[str, ...] = ()  # on the head, the addresses of the ring's other ranks
    layer_split: tuple[int, ...] = ()  # each rank's count of layers; on a worker, its own
    linked: bool = False  # the head's ring is loaded and whole; a worker has a head
    peers: Sequence[PeerState] = ()  # a report on each of its expert peers
    mode: str = COMBINED  # what requests ask for unless they say otherwise
    holds_experts: bool = False  # for other ranks
    alias: str = ""  # of the model, if a server has named it
    aliases: tuple[str, ...] = ()  # of the presets


class _Service:
    """Works out its answers on threads of its own."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._reactor, self._params = endpoint.reactor, endpoint.params
        self._places = threading.Semaphore(_MAX_ASKERS)

    def _answer(self, caller: PeerId, tag: str, make: Callable[[], AnyMeta]) -> None:
        reactor = self._reactor

        def work() -> None:
            try:
                reactor.call_soon(partial(reactor.reply, caller, tag, make()))
            except Exception as error:
                log.debug("a control message failed", exc_info=True)
                refusal = Refused(reason_of(error))
                reactor.call_soon(partial(reactor.reply, caller, Tag.REFUSED, refusal))
            finally:
                self._places.release()

        if not self._places.acquire(blocking=False):
            raise RingError(f"it is answering {_MAX_ASKERS} control messages already")
        threading.Thread(target=work, name="control", daemon=True).start()


class CacheService(_Service):
    """Lists and removes a worker's cached weights. `free` unloads those that no head is using."""

    def __init__(self, endpoint: Endpoint, free: Callable[[Collection[str]], None]) -> None:
        super().__init__(endpoint)
        self._free = free
        endpoint.route(ControlTag.CACHE, self._take)

    def _take(self, caller: PeerId, message: Message) -> None:
        self._answer(caller, message.tag, partial(self._models, message.read(CacheRequest).remove))

    def _models(self, remove: Collection[str]) -> CachedModels:
        contents = list_cache(self._params.cache_dir)
        if held := {one.name for one in contents.models} & {*remove}:
            self._free(held)
            contents = prune_cache(self._params.cache_dir, None, held)
        models = [(one.name, one.bytes, one.last_used) for one in contents.models]
        return CachedModels(models, contents.freed_bytes, contents.spared_bytes)


class AdminService(_Service):
    """Answers control messages, on threads of its own: it may hash the model or ask workers."""

    def __init__(
        self,
        endpoint: Endpoint,
        params: ContextParams,
        status: Callable[[], Status],
        set_mode: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(endpoint)
        self._key, self._params = endpoint.key, params
        self._status, self._set_mode = status, set_mode
        self._hashing: threading.Thread | None = None
        self._starting = threading.Lock()
        endpoint.route(ControlTag.ENGINE_INFO, self._engine_info)
        endpoint.route(ControlTag.SET_EXPERT_MODE, self._set_expert_mode)

    def _engine_info(self, caller: PeerId, message: Message) -> None:
        self._answer(caller, message.tag, partial(self._info, message.read(InfoRequest).quick))

    def _set_expert_mode(self, caller: PeerId, message: Message) -> None:
        error = reason = ""
        if self._set_mode is None:
            error, reason = "not_head", "this is a worker; the head sets the mode of its ring"
        else:
            try:
                self._set_mode(mode := self._params.checked_mode(message.read(ModeRequest).mode))
                log.info("requests now run %s, unless they say otherwise", mode)
            except InputError as refusal:
                reason = str(refusal)[:300]
                error = COMBINED_STATIC if reason.startswith(COMBINED_STATIC) else "bad_mode"

        def outcome() -> ModeSet:
            return ModeSet(not error, self._info(quick=True)["mode"], error, reason)

        self._answer(caller, message.tag, outcome)

    def _info(self, quick: bool) -> dict[str, Any]:
        """A quick answer does not wait for the model's hash."""
        status = self._status()
        with ThreadPoolExecutor(16) as pool:
            theirs = list(pool.map(self._peers_of, workers_of(self._params, status)))
        if not quick and status.checkpoint:
            self._hash(status.checkpoint)
        return engine_info(self._params, status, theirs)

    def _peers_of(self, worker: str) -> Sequence[PeerState] | None:
        """A worker's expert peers, or None if it does not answer."""
        try:
            info = ask(worker, self._key, _WORKER_WAIT_S, ControlTag.ENGINE_INFO, InfoRequest(True))
            return schema.read(info, EngineInfo).expert_peers
        except PipelineError:
            return None

    def _hash(self, checkpoint: Checkpoint) -> None:
        """Hash the model, but wait only so long: a large one is slow the first time."""

        def work() -> None:
            with suppress(PipelineError, OSError):
                model_hash(checkpoint)

        if not checkpoint.known_hash:
            with self._starting:
                if not (self._hashing and self._hashing.is_alive()):
                    self._hashing = threading.Thread(target=work, name="hash", daemon=True)
                    self._hashing.start()
            self._hashing.join(_HASH_WAIT_S)


def workers_of(params: ContextParams, status: Status) -> tuple[str, ...]:
    return status.workers or (() if params.is_worker else params.named_workers)


def engine_info(
    params: ContextParams, status: Status, theirs: Sequence[Sequence[PeerState] | None]
) -> dict[str, Any]:
    """An EngineInfo, as plain values.

    `theirs` has the expert peers of each of `workers_of`, or None for one that is silent.
    """
    checkpoint, workers = status.checkpoint, workers_of(params, status)
    own = list(status.peers)
    groups = [group for group in (own, *theirs) if group]  # of each rank that has peers
    peers = [peer for group in groups for peer in group]
    attached = bool(groups) and all(any(p["connected"] for p in group) for group in groups)
    split_mode = "expert" if peers or status.holds_experts or params.expert_peers else "none"
    if split_mode == "none" and (workers or (params.is_worker and status.linked)):
        split_mode = "layer"
    # Without expert peers, a head's peers are the other ranks of its ring.
    shown = (
        peers
        or [_peer_state(peer, False, False) for peer in params.expert_peers]
        or [
            _peer_state(worker, group is not None, group is not None and status.linked)
            for worker, group in zip(workers, theirs, strict=True)
        ]
    )
    if params.is_worker:
        role, combined = "worker", attached or status.holds_experts
        attached = status.holds_experts or status.linked
    else:
        role = params.role or ("head" if shown or params.discover else "standalone")
        combined = params.is_layer_mode or (attached and status.mode == COMBINED)
        attached = status.linked if params.is_layer_mode else attached
    served = ["layers", "experts"] if params.is_worker else ["set_expert_mode"]
    info = EngineInfo(
        engine="pipeline-run",
        version=release(),
        preset_aliases=list(status.aliases),
        role=role,
        mode=COMBINED if combined else SOLO,
        split_mode=split_mode,
        capabilities=["engine_info", *served],
        peer_addr=",".join(dict.fromkeys(peer["address"] for peer in shown)),
        peer_reachable=bool(shown) and all(peer["reachable"] for peer in shown),
        peer_connected=bool(shown) and all(peer["connected"] for peer in shown),
        layer_split="/".join(map(str, status.layer_split)),
        combined_capable=params.is_worker or params.is_layer_mode or bool(peers),
        combined_head_attached=attached,
        pipeline_capable=params.is_worker or bool(workers) or params.discover,
        model_alias=status.alias or (alias_of(checkpoint.name) if checkpoint else ""),
        model_hash=(checkpoint and checkpoint.known_hash) or "",
        model_path=params.model,
        expert_peers=[_peer_state(p["address"], p["reachable"], p["connected"]) for p in peers],
    )
    return dict(to_builtins(info))


def ask(
    address: str, key: ClusterKey | None, timeout: float, tag: ControlTag, meta: AnyMeta
) -> dict[str, Any]:
    """A rank's answer to a control message, as plain values."""
    with Call(address, key, timeout) as call:
        answer = call.ask(tag, meta)
    if answer.tag == Tag.REFUSED:
        raise RingError(f"{address} refuses: {answer.read(Refused).reason}")
    if answer.tag != tag:
        raise RingError(f"{address} answers {tag.name} with {answer.tag!r}")
    return answer.meta


def _peer_state(address: str, reachable: bool, connected: bool) -> PeerState:
    return PeerState(address=address, reachable=reachable, connected=connected)


def alias_of(name: str) -> str:
    return PurePath(name).name.removesuffix(".gguf")


@cache
def release() -> str:
    try:
        return metadata.version("pipeline-run")
    except metadata.PackageNotFoundError:  # run from a checkout
        return "unknown"
