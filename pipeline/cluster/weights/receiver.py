"""The side of a transfer that needs the weights: a service on a worker's port."""

import gc
import logging
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from pipeline.cluster.failures import reason_of
from pipeline.cluster.protocol import (
    PIECES_IN_FLIGHT,
    Declined,
    Lacking,
    ListingHeader,
    Offer,
    OwnCopy,
    PieceHeader,
    Wanted,
    WeightsTag,
    piece_bytes,
)
from pipeline.cluster.transport.endpoint import Endpoint
from pipeline.comm import schema
from pipeline.comm.reactor import PeerId
from pipeline.comm.schema import Body
from pipeline.comm.wire import Message, read_header
from pipeline.errors import InputError, RingError, WireError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.files.weights import some_of
from pipeline.model.lora.adapters import adapted_hash
from pipeline.model.manifest import ModelMismatch, hash_tensors, verify
from pipeline.progress import Progress

from .cache import Lease, NoRoom, Store
from .listing import Entry, Listing, Received

log = logging.getLogger(__name__)

_BEAT_S = 0.1
_MAX_CALLERS = 64
_MAX_QUEUED_BYTES = 256 << 20
_MAX_LISTING_BYTES = 64 << 20
_MAX_MODELS = 16  # whose listings stay in memory
_ABANDONED_S = 600  # with no word from a caller whose connection never closed
_ROOM_PATIENCE_S = 2.0  # layers that are being unloaded still hold their entries

Answer = tuple[WeightsTag, Body]


@dataclass
class _Transfer:
    """One caller's transfer. The reactor thread has the first two fields, and ours the rest."""

    heard: float
    queued: int = 0
    model_hash: str = ""
    adapted: tuple[str, str] | None = None  # if it is of adapters, what that hash is made of
    listing: Listing | None = None
    lease: Lease | None = None
    wanted: dict[str, Entry] = field(default_factory=dict)
    bar: Progress | None = None


class WeightReceiver:
    """Takes weights from heads, and keeps them in the cache.

    Hashing and writing run on a thread of its own, while callers are told that it is alive.
    """

    def __init__(
        self, endpoint: Endpoint, own: Checkpoint | None, make_room: Callable[[], None]
    ) -> None:
        params = endpoint.params
        self.received = 0  # bytes of weights, since this process began
        self.active_at = -math.inf  # when a transfer last went on
        # Called on the reactor thread when the cache is full, to unload what no head is using.
        self.make_room = make_room
        self._reactor, self._piece = endpoint.reactor, piece_bytes(params)
        self._own, self._own_adapters = own and (own.base or own), own and own.adapters
        self._store = Store(params.cache_dir, params.cache_limit)
        if params.cache_dir or (own is None and params.is_worker):
            self._store.open()
        self._transfers: dict[PeerId, _Transfer] = {}
        self._queued_bytes = 0
        self._mutex = threading.Lock()  # for the next three
        self._models: dict[str, Listing | Checkpoint] = {}  # what was sent, or our own copy
        self._adapted: dict[str, tuple[str, str]] = {}  # the base's hash, and the adapters' digest
        self._unclaimed: list[tuple[str, Lease]] = []  # sent, and not yet asked for
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closed, self._beating = threading.Event(), False
        for tag in WeightsTag.OFFER, WeightsTag.SENT:
            endpoint.route(tag, self._take_message)
        for tag in WeightsTag.LISTING, WeightsTag.PIECE:
            endpoint.reactor.divert(tag, self._take_frames)
        threading.Thread(target=self._run, name="weights", daemon=True).start()

    def checkpoint(self, model_hash: str) -> Checkpoint:
        """With every tensor supplied so far. Those that it reads stay cached while it lives."""
        with self._mutex:
            adapted = self._adapted.get(model_hash)
        found = self._open(model_hash)
        if adapted and isinstance(found, Received):
            found = self._open(adapted[0]).with_adapters(found.as_adapters(adapted[1]))
            found.known_hash = model_hash
        return found

    def _open(self, model_hash: str) -> Checkpoint:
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
        store = self._store
        checkpoint = Received(listing, store.folder.entries, partial(store.claim, lease))
        checkpoint.known_hash = model_hash
        return checkpoint

    def release_unused(self) -> None:
        """Let go of what no head has come back for, so that it can be pruned."""
        with self._mutex:
            self._unclaimed.clear()
        gc.collect()
        self._store.release_dead()

    def close(self) -> None:
        self._closed.set()
        self._jobs.put(None)
        self._store.close()

    # The reactor thread.

    def _take_message(self, caller: PeerId, message: Message) -> None:
        if message.tag == WeightsTag.OFFER:
            self._submit(caller, 0, lambda transfer: self._consider(message.read(Offer)))
        else:
            self._submit(caller, 0, self._review)

    def _take_frames(self, caller: PeerId, frames: list[bytes]) -> None:
        """A listing or a piece, whose one payload is plain bytes and not a tensor."""

        def step(transfer: _Transfer) -> Answer:
            meta, _ = read_header(frames)
            if len(frames) != 3:
                raise WireError("the message must have one payload")
            if frames[0] == WeightsTag.LISTING.encode():
                return self._reserve(transfer, schema.read(meta, ListingHeader), frames[2])
            return self._write(transfer, schema.read(meta, PieceHeader), frames[2])

        self._submit(caller, sum(map(len, frames)), step)

    def _submit(self, caller: PeerId, size: int, step: Callable[[_Transfer], Answer]) -> None:
        transfer = self._transfers.get(caller) or _Transfer(0)
        if (
            transfer.queued > PIECES_IN_FLIGHT
            or self._queued_bytes + size > _MAX_QUEUED_BYTES
            or len(self._transfers | {caller: transfer}) > _MAX_CALLERS
        ):
            reason = "more weights are on their way to it than it can queue"
            self._reactor.reply(caller, WeightsTag.DECLINED, Declined(reason))
            return
        self._transfers[caller] = transfer
        transfer.heard, transfer.queued = time.monotonic(), transfer.queued + 1
        self.active_at = transfer.heard
        self._queued_bytes += size
        self._jobs.put(partial(self._work, caller, transfer, size, step))
        if not self._beating:
            self._beat_later()

    def _answer(self, caller: PeerId, transfer: _Transfer, size: int, answer: Answer) -> None:
        transfer.queued -= 1
        self._queued_bytes -= size
        tag, body = answer
        goes_on = tag == WeightsTag.STORED or (isinstance(body, Wanted) and body.entries)
        if not (self._reactor.reply(caller, tag, body) and goes_on):
            self._end(caller, transfer)

    def _beat_later(self) -> None:
        self._beating = True
        self._reactor.call_later(_BEAT_S, self._beat)

    def _beat(self) -> None:
        """A piece on a slow link, or the hashing of a large model, must not look like silence."""
        self._beating = False
        for caller, transfer in list(self._transfers.items()):
            abandoned = not transfer.queued and time.monotonic() - transfer.heard > _ABANDONED_S
            if abandoned or not self._reactor.reply(caller, WeightsTag.WORKING):
                self._end(caller, transfer)
        if self._transfers and not self._closed.is_set():
            self.active_at = time.monotonic()
            self._beat_later()

    def _end(self, caller: PeerId, transfer: _Transfer) -> None:
        if self._transfers.get(caller) is transfer:
            del self._transfers[caller]
        self._jobs.put(partial(_clear, transfer))

    # The receiver's own thread.

    def _run(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it may hold a piece, or the last reference to a lease
        for transfer in list(self._transfers.values()):
            _clear(transfer)
        self._store.close()  # again, since a job may have been under way

    def _work(
        self, caller: PeerId, transfer: _Transfer, size: int, step: Callable[[_Transfer], Answer]
    ) -> None:
        try:
            answer = step(transfer)
        except Exception as error:
            log.debug("the transfer failed", exc_info=True)
            log.warning("declined a model: %s", reason := reason_of(error))
            bad_input = isinstance(error, InputError)
            fits_alone = isinstance(error, NoRoom) and error.fits_alone
            answer = WeightsTag.DECLINED, Declined(reason, bad_input, fits_alone)
            _clear(transfer)
        self._reactor.call_soon(partial(self._answer, caller, transfer, size, answer))

    def _consider(self, offer: Offer) -> Answer:
        """Use this rank's own model if it is the one offered, or else ask for the tensors."""
        model_hash, strict, own = offer.model_hash, offer.strict, self._own
        adapters = self._own_adapters
        if strict and adapters and adapters.digest != offer.adapters:
            raise ModelMismatch(
                "--lora differs from the head's. Leave it out here, and the head sends its own."
            )
        if own is None or (isinstance(self._models.get(model_hash), Listing) and not strict):
            return WeightsTag.LACKING, Lacking("", self._piece)
        try:
            own = self._own = own.latest()  # the manifest says whether new files will do
            unverified = verify_own(own, offer)
        except (ModelMismatch, InputError) as error:
            if strict:
                raise
            reason = str(error).removesuffix(" Give every rank the same model files.")
            log.warning("this rank's own model is not used: %s", reason)
            return WeightsTag.LACKING, Lacking(reason, self._piece)
        self._register(model_hash, own)
        if not adapters or adapters.digest != offer.adapters:
            return WeightsTag.OWN, OwnCopy(unverified)
        self._register(adapted_hash(model_hash, adapters.digest), own.with_adapters(adapters))
        return WeightsTag.OWN, OwnCopy(unverified, has_adapters=True)

    def _reserve(self, transfer: _Transfer, header: ListingHeader, payload: bytes) -> Answer:
        """Make room in the cache for the listed tensors."""
        if len(payload) > _MAX_LISTING_BYTES:
            raise WireError(f"the list of tensors is longer than {_MAX_LISTING_BYTES} bytes")
        transfer.model_hash, transfer.listing = header.model_hash, Listing.parse(payload)
        transfer.adapted = (header.model_hash, header.adapters) if header.adapters else None
        if transfer.adapted:
            transfer.model_hash = adapted_hash(*transfer.adapted)
        transfer.lease, deadline = self._new_lease(), time.monotonic() + _ROOM_PATIENCE_S
        name, entries = transfer.listing.name, transfer.listing.entries
        while True:
            try:
                self._store.reserve(transfer.lease, transfer.model_hash, name, entries)
                return self._review(transfer)
            except NoRoom:
                if time.monotonic() > deadline or self._closed.is_set():
                    raise
                self._let_go(transfer)
                time.sleep(_BEAT_S)

    def _let_go(self, transfer: _Transfer) -> None:
        """Give up what a head sent, or began to send, but has not come back for."""
        self._reactor.call_soon(self.make_room)
        with self._mutex:
            self._unclaimed.clear()
        for other in list(self._transfers.values()):
            is_stale = not other.queued and other.heard < transfer.heard - _BEAT_S
            if is_stale and other is not transfer:
                _clear(other)
        gc.collect()

    def _write(self, transfer: _Transfer, header: PieceHeader, payload: bytes) -> Answer:
        if not transfer.bar:
            raise WireError("a piece came that was not asked for, or its transfer was given up")
        if len(payload) > self._piece:
            raise WireError(f"a piece is longer than {self._piece} bytes")
        rest = memoryview(payload)
        for digest, offset, count in header.segments:
            if digest not in transfer.wanted or count > len(rest):
                raise WireError("a piece holds bytes that were not asked for")
            self._store.write(transfer.wanted[digest], offset, rest[:count])
            rest = rest[count:]
        self.received += len(payload)
        transfer.bar.advance(len(payload))
        return WeightsTag.STORED, Body()

    def _review(self, transfer: _Transfer) -> Answer:
        """Ask for what is still lacking. Asking for nothing ends the transfer."""
        listing, lease = transfer.listing, transfer.lease
        if not listing or not lease:
            raise WireError("no transfer is under way")
        if transfer.bar:
            transfer.bar.close()
        lacking = self._store.lacking(listing.entries)
        transfer.wanted = {one.digest: one for one in listing.entries if one.digest in lacking}
        if lacking:
            total = sum(entry.size - lacking[digest] for digest, entry in transfer.wanted.items())
            transfer.bar = Progress(f"receiving {listing.name}", total, is_reported=True)
        else:
            self._register(transfer.model_hash, listing, transfer.adapted)
            with self._mutex:
                self._unclaimed = [*self._unclaimed[-_MAX_CALLERS:], (transfer.model_hash, lease)]
            _clear(transfer)
        return WeightsTag.WANTED, Wanted(lacking)

    def _register(
        self, model_hash: str, listing: Listing | Checkpoint, adapted: tuple[str, str] | None = None
    ) -> None:
        with self._mutex:
            if adapted:
                self._adapted[model_hash] = adapted
            earlier = self._models.pop(model_hash, None)
            match listing, earlier:
                case Listing() as new, Listing() as old if new.config == old.config:
                    listing = new.after(old)
            self._models[model_hash] = listing
            if len(self._models) > _MAX_MODELS:
                del self._models[oldest := next(iter(self._models))]
                self._adapted.pop(oldest, None)

    def _new_lease(self) -> Lease:
        lease = self._store.lease()
        weakref.finalize(lease, self._jobs.put, self._store.release_dead).atexit = False
        return lease


def verify_own(own: Checkpoint, offer: Offer) -> dict[str, dict[str, str]]:
    """Raises ModelMismatch or InputError, or gives entries for tensors that came with no digest."""
    unverified = verify(own, filter(own.has, offer.names), offer.manifest)
    if unverified:
        log.warning("the head has no digest to compare with for %s", some_of(unverified))
    return hash_tensors(own, unverified)


def _clear(transfer: _Transfer) -> None:
    if transfer.bar:
        transfer.bar.close()
    transfer.listing = transfer.lease = transfer.bar = None
