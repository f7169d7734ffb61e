"""The side of a transfer that needs the weights: a service on a worker's port."""

import gc
import logging
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import field as default
from functools import partial
from typing import Any

from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.comm.reactor import PeerId
from pipeline.comm.wire import PROTOCOL_VERSION, Message, VersionError, field, read_header
from pipeline.errors import InputError, PipelineError, RingError, WireError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import ModelMismatch
from pipeline.params import ContextParams

from .listing import Entry, Listing, Received
from .own_copy import verify_own
from .progress import Bar
from .protocol import DIGEST, MAX_LISTING_BYTES, PIECES_IN_FLIGHT, WeightsTag, piece_bytes
from .store import Lease, NoRoom, Store

log = logging.getLogger(__name__)

_BEAT_S = 0.1
_MAX_CALLERS = 64
_MAX_QUEUED_BYTES = 256 << 20
_MAX_MODELS = 16  # whose listings stay in memory
_ABANDONED_S = 600  # with no word from a caller whose connection never closed
_ROOM_PATIENCE_S = 2.0  # layers that are being unloaded still hold their entries

Answer = tuple[WeightsTag, dict[str, Any]]


@dataclass
class _Talk:
    """One caller's transfer. The port's thread has the first two fields, the depot's the rest."""

    heard: float
    queued: int = 0
    model_hash: str = ""
    listing: Listing | None = None
    lease: Lease | None = None
    wanted: dict[str, Entry] = default(default_factory=dict)
    bar: Bar | None = None


class WeightReceiver:
    """Hashing and writing run on a thread of its own, while callers are told that it is alive."""

    def __init__(
        self,
        endpoint: Endpoint,
        params: ContextParams,
        own: Checkpoint | None,
        make_room: Callable[[], None] = lambda: None,
    ) -> None:
        self.received = 0  # bytes of weights, since this process began
        self.active_at = -math.inf  # when a transfer last went on
        # Called on the port's thread when the cache is full, to unload what no head is using.
        self.make_room = make_room
        self._reactor, self._own, self._piece = endpoint.reactor, own, piece_bytes(params)
        self._store = Store(params.cache_dir, params.cache_limit)
        if params.cache_dir or (own is None and params.is_worker):
            self._store.open()
        self._talks: dict[PeerId, _Talk] = {}
        self._queued_bytes = 0
        self._mutex = threading.Lock()  # for the next two
        self._models: dict[str, Listing | Checkpoint] = {}  # what was sent, or our own copy
        self._unclaimed: list[tuple[str, Lease]] = []  # sent, and not yet asked for
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closed, self._beating = threading.Event(), False
        endpoint.route(WeightsTag.OFFER, partial(self._take_message, self._consider))
        endpoint.route(WeightsTag.SENT, partial(self._take_message, self._review))
        endpoint.reactor.divert(WeightsTag.LISTING, partial(self._take_frames, self._reserve))
        endpoint.reactor.divert(WeightsTag.PIECE, partial(self._take_frames, self._write))
        threading.Thread(target=self._run, name="depot", daemon=True).start()

    def checkpoint(self, model_hash: str) -> Checkpoint:
        """With every tensor supplied so far. Those that it reads stay cached while it lives."""
        with self._mutex:
            if model_hash not in self._models:
                raise RingError("this rank has not been sent that model's weights")
            listing = self._models[model_hash]
            if isinstance(listing, Checkpoint):
                return listing
            lease = self._new_lease()
            for _, sent in (one for one in self._unclaimed if one[0] == model_hash):
                lease.sizes = lease.sizes | sent.sizes
            self._unclaimed = [one for one in self._unclaimed if one[0] != model_hash]
        checkpoint = Received(
            listing, self._store.folder.entries, partial(self._store.claim, lease)
        )
        checkpoint.known_hash = model_hash
        return checkpoint

    def close(self) -> None:
        self._closed.set()
        self._jobs.put(None)
        self._store.close()

    # The port's thread.

    def _take_message(self, step: Callable[..., Answer], caller: PeerId, message: Message) -> None:
        self._submit(caller, 0, lambda talk: step(talk, message.meta))

    def _take_frames(
        self, step: Callable[..., Answer], caller: PeerId, frames: list[bytes]
    ) -> None:
        def run(talk: _Talk) -> Answer:
            meta = read_header(frames)
            if (version := field(meta, "version", int)) != PROTOCOL_VERSION:
                raise VersionError(version)
            if len(frames) != 3:
                raise WireError("the message must have one payload")
            return step(talk, meta, frames[2])

        self._submit(caller, sum(map(len, frames)), run)

    def _submit(self, caller: PeerId, size: int, step: Callable[[_Talk], Answer]) -> None:
        talk = self._talks.get(caller) or _Talk(0)
        if (
            talk.queued > PIECES_IN_FLIGHT
            or self._queued_bytes + size > _MAX_QUEUED_BYTES
            or len(self._talks | {caller: talk}) > _MAX_CALLERS
        ):
            reason = "more weights are on their way to it than it can queue"
            self._reactor.reply(caller, WeightsTag.DECLINED, {"reason": reason, "bad_input": False})
            return
        self._talks[caller] = talk
        talk.heard, talk.queued = time.monotonic(), talk.queued + 1
        self.active_at = talk.heard
        self._queued_bytes += size
        self._jobs.put(partial(self._work, caller, talk, size, step))
        if not self._beating:
            self._beat_later()

    def _answer(self, caller: PeerId, talk: _Talk, size: int, answer: Answer) -> None:
        talk.queued -= 1
        self._queued_bytes -= size
        tag, meta = answer
        goes_on = tag == WeightsTag.STORED or (tag == WeightsTag.WANTED and meta["entries"])
        if not (self._reactor.reply(caller, tag, meta) and goes_on):
            self._end(caller, talk)

    def _beat_later(self) -> None:
        self._beating = True
        timer = threading.Timer(_BEAT_S, self._reactor.call_soon, [self._beat])
        timer.daemon = True
        timer.start()

    def _beat(self) -> None:
        """A piece on a slow link, or the hashing of a large model, must not look like silence."""
        self._beating = False
        for caller, talk in list(self._talks.items()):
            abandoned = not talk.queued and time.monotonic() - talk.heard > _ABANDONED_S
            if abandoned or not self._reactor.reply(caller, WeightsTag.WORKING):
                self._end(caller, talk)
        if self._talks and not self._closed.is_set():
            self.active_at = time.monotonic()
            self._beat_later()

    def _end(self, caller: PeerId, talk: _Talk) -> None:
        if self._talks.get(caller) is talk:
            del self._talks[caller]
        self._jobs.put(partial(_clear, talk))

    # The depot's thread.

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it may hold a piece, or the last reference to a lease
        self._store.close()  # again, since a job may have been under way

    def _work(
        self, caller: PeerId, talk: _Talk, size: int, step: Callable[[_Talk], Answer]
    ) -> None:
        try:
            answer = step(talk)
        except Exception as error:
            log.debug("the transfer failed", exc_info=True)
            reason = str(error) if isinstance(error, PipelineError) else repr(error)
            log.warning("declined a model: %s", reason)
            why = {"reason": reason, "bad_input": isinstance(error, InputError)}
            why["fits_alone"] = isinstance(error, NoRoom) and error.fits_alone
            answer = WeightsTag.DECLINED, why
            _clear(talk)
        self._reactor.call_soon(partial(self._answer, caller, talk, size, answer))

    def _consider(self, talk: _Talk, meta: dict[str, Any]) -> Answer:
        model_hash, manifest = _model_hash(meta), field(meta, "manifest", dict)
        strict, own = field(meta, "strict", bool), self._own
        if own is None or (isinstance(self._models.get(model_hash), Listing) and not strict):
            return WeightsTag.LACKING, {"reason": "", "piece": self._piece}
        try:
            own = self._own = own.latest()  # the manifest says whether new files will do
            unverified = verify_own(own, manifest)
        except (ModelMismatch, InputError) as error:
            if strict:
                raise
            reason = str(error).removesuffix(" Give every rank the same model files.")
            log.warning("this rank's own model is not used: %s", reason)
            return WeightsTag.LACKING, {"reason": reason, "piece": self._piece}
        self._register(model_hash, own)
        return WeightsTag.OWN, {"unverified": unverified}

    def _reserve(self, talk: _Talk, meta: dict[str, Any], payload: bytes) -> Answer:
        if len(payload) > MAX_LISTING_BYTES:
            raise WireError(f"the list of tensors is longer than {MAX_LISTING_BYTES} bytes")
        talk.model_hash, talk.listing = _model_hash(meta), Listing.parse(payload)
        talk.lease, deadline = self._new_lease(), time.monotonic() + _ROOM_PATIENCE_S
        while True:
            try:
                listing = talk.listing
                self._store.reserve(talk.lease, talk.model_hash, listing.name, listing.entries)
                return self._review(talk, {})
            except NoRoom:
                if time.monotonic() > deadline or self._closed.is_set():
                    raise
                self._let_go(talk)
                time.sleep(_BEAT_S)

    def _let_go(self, talk: _Talk) -> None:
        """Give up what a head sent, or began to send, but has not come back for."""
        self._reactor.call_soon(self.make_room)
        with self._mutex:
            self._unclaimed.clear()
        for other in list(self._talks.values()):
            if other is not talk and not other.queued and other.heard < talk.heard - _BEAT_S:
                _clear(other)
        gc.collect()

    def _write(self, talk: _Talk, meta: dict[str, Any], payload: bytes) -> Answer:
        if not talk.bar:
            raise WireError("a piece came that was not asked for, or its transfer was given up")
        if len(payload) > self._piece:
            raise WireError(f"a piece is longer than {self._piece} bytes")
        rest = memoryview(payload)
        for segment in field(meta, "segments", list):
            match segment:
                case [str(digest), int(offset), int(count)] if (
                    digest in talk.wanted and offset >= 0 and 0 < count <= len(rest)
                ):
                    self._store.write(talk.wanted[digest], offset, rest[:count])
                    rest = rest[count:]
                case _:
                    raise WireError("a piece holds bytes that were not asked for")
        self.received += len(payload)
        talk.bar.advance(len(payload))
        return WeightsTag.STORED, {}

    def _review(self, talk: _Talk, meta: dict[str, Any]) -> Answer:
        """Ask for what is still lacking. Asking for nothing ends the transfer."""
        listing, lease = talk.listing, talk.lease
        if not listing or not lease:
            raise WireError("no transfer is under way")
        if talk.bar:
            talk.bar.close()
        lacking = self._store.lacking(listing.entries)
        talk.wanted = {entry.digest: entry for entry in listing.entries if entry.digest in lacking}
        if lacking:
            total = sum(entry.size - lacking[digest] for digest, entry in talk.wanted.items())
            talk.bar = Bar(f"receiving {listing.name}", total)
        else:
            self._register(talk.model_hash, listing)
            with self._mutex:
                self._unclaimed = [*self._unclaimed[-_MAX_CALLERS:], (talk.model_hash, lease)]
            _clear(talk)
        return WeightsTag.WANTED, {"entries": lacking}

    def _register(self, model_hash: str, listing: Listing | Checkpoint) -> None:
        with self._mutex:
            earlier = self._models.pop(model_hash, None)
            match listing, earlier:
                case Listing() as new, Listing() as old if new.config == old.config:
                    listing = new.after(old)
            self._models[model_hash] = listing
            if len(self._models) > _MAX_MODELS:
                del self._models[next(iter(self._models))]

    def _new_lease(self) -> Lease:
        lease = self._store.lease()
        weakref.finalize(lease, self._jobs.put, self._store.release_dead).atexit = False
        return lease


def _clear(talk: _Talk) -> None:
    if talk.bar:
        talk.bar.close()
    talk.listing = talk.lease = talk.bar = None


def _model_hash(meta: dict[str, Any]) -> str:
    model_hash: str = field(meta, "model_hash", str)
    if not DIGEST.fullmatch(model_hash):
        raise WireError("a model's hash is 64 hexadecimal digits")
    return model_hash
