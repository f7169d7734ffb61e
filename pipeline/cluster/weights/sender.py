"""The side of a transfer that has the model."""

import logging
from collections.abc import Iterable, Iterator

from pipeline.cluster.protocol import (
    PIECES_IN_FLIGHT,
    SMALL_PIECE_BYTES,
    Declined,
    Lacking,
    ListingHeader,
    Offer,
    OwnCopy,
    PieceHeader,
    Wanted,
    WeightsTag,
)
from pipeline.comm.calls import Call
from pipeline.comm.wire import Message, pack
from pipeline.errors import RingError, WireError
from pipeline.model.checkpoint import Checkpoint
from pipeline.model.manifest import describe, model_hash, remember, verify_download
from pipeline.progress import Progress

from .listing import WHOLE, Contents, Cut, list_adapters, make_listing

log = logging.getLogger(__name__)

_ROUNDS = 3  # an entry that was resumed from a damaged part needs two
_SEGMENTS_A_PIECE = 4096

Segment = tuple[str, int, int]  # an entry's digest, an offset in it, and a count of bytes


class WeightsRefused(RingError):
    """The rank is alive, but cannot take these weights. Asking again will not help.

    With `fits_alone`, only other weights that are in use keep these out of its cache.
    """

    def __init__(self, reason: str, bad_input: bool = False, fits_alone: bool = False) -> None:
        super().__init__(reason)
        self.bad_input, self.fits_alone = bad_input, fits_alone


def supply(
    call: Call,
    checkpoint: Checkpoint,
    names: Iterable[str],
    piece: int,
    strict: bool = False,
    cut: Cut = WHOLE,
) -> str:
    """See to it that the far rank has these tensors, and return the hash that it knows them by.

    If `strict`, a rank with a model of its own is sent nothing, and refuses if that one differs.
    Adapters go on their own, after the base, so that the rank's copy or cache of that still serves.
    After an error the call may still have answers on their way, and is of no further use.
    """
    names = list(dict.fromkeys(names))
    offer, base = make_offer(checkpoint, names, strict), checkpoint.base or checkpoint
    added = checkpoint.adapters.of(names) if checkpoint.adapters else {}
    call.check()
    call.send(WeightsTag.OFFER, offer)
    try:
        answer = _answer(call, WeightsTag.OWN, WeightsTag.LACKING)
        if answer.tag == WeightsTag.LACKING:
            lacking = answer.read(Lacking)
            if lacking.reason:
                log.warning("%s does not use its own model: %s", call.name, lacking.reason)
            piece = min(piece, max(lacking.piece, SMALL_PIECE_BYTES))
            _push(call, ListingHeader(offer.model_hash), *_list(call, base, names, cut), piece)
        elif unverified := answer.read(OwnCopy).unverified:
            remember(checkpoint, {name: unverified[name] for name in names if name in unverified})
            log.warning(
                "%d tensors on %s are not verified: their shards are not here to compare with",
                len(unverified),
                call.name,
            )
        if added and not (answer.tag == WeightsTag.OWN and answer.read(OwnCopy).has_adapters):
            if answer.tag == WeightsTag.OWN:  # which does not say how large a piece may be
                piece = min(piece, SMALL_PIECE_BYTES)
            header = ListingHeader(offer.model_hash, offer.adapters)
            _push(call, header, *list_adapters(checkpoint, added, call.check), piece)
    except WireError as error:
        raise RingError(f"{call.name} sent a malformed message: {error}") from None
    return model_hash(checkpoint) if added else offer.model_hash


def make_offer(checkpoint: Checkpoint, names: list[str], strict: bool) -> Offer:
    """The offer also names the optional tensors that the model lacks, as a copy must too."""
    config, ropes = checkpoint.config, checkpoint.weights.reader.rope_tensors
    possible = [name for layer in range(config.layers) for name in config.layer_tensors(layer)]
    absent = [name for name in (*possible, *ropes) if not checkpoint.has(name)]
    base = checkpoint.base or checkpoint
    digest = checkpoint.adapters.digest if checkpoint.adapters else None
    return Offer(model_hash(base), describe(base, names), (*names, *absent), strict, digest)


def _list(
    call: Call, checkpoint: Checkpoint, names: list[str], cut: Cut
) -> tuple[bytes, dict[str, Contents]]:
    for name in names:  # a hub's shards are downloaded here
        call.check()
        checkpoint.fetch([name])
    verify_download(checkpoint, names)
    return make_listing(checkpoint, names, cut, call.check)


def _push(
    call: Call, header: ListingHeader, listing: bytes, contents: dict[str, Contents], piece: int
) -> None:
    call.send_frames([*pack(WeightsTag.LISTING, {}, meta=header), listing])
    for round_number in range(_ROUNDS + 1):
        wanted = _wanted(_answer(call, WeightsTag.WANTED).read(Wanted), contents)
        if not wanted:
            if not (round_number or header.adapters):
                log.info("%s has its weights in its cache", call.name)
            return
        if round_number < _ROUNDS:
            _send(call, wanted, contents, piece)
            call.send(WeightsTag.SENT)
    raise WeightsRefused(
        f"{len(wanted)} tensors reached {call.name} damaged, {_ROUNDS} times running. The model "
        "is changing on this disk, or memory or a disk is faulty."
    )


def _wanted(wanted: Wanted, contents: dict[str, Contents]) -> list[Segment]:
    """Only entries of the listing can be asked for, and each only once."""
    segments = []
    for digest, offset in wanted.entries.items():
        size = contents[digest].size if digest in contents else 0
        if offset >= size:
            raise WireError("it asks for bytes that were not offered")
        segments.append((digest, offset, size - offset))
    return segments


def _send(call: Call, wanted: list[Segment], contents: dict[str, Contents], piece: int) -> None:
    in_flight: list[int] = []
    total = sum(count for *_, count in wanted)
    with Progress(f"sending weights to {call.name}", total, is_reported=True) as bar:

        def await_room(pieces: int) -> None:
            while len(in_flight) > pieces:
                _answer(call, WeightsTag.STORED)
                bar.advance(in_flight.pop(0))

        for segments in _pieces(wanted, piece):
            await_room(PIECES_IN_FLIGHT - 1)
            frames = pack(WeightsTag.PIECE, {}, meta=PieceHeader(segments))
            call.send_frames([*frames, _read(segments, contents)])
            in_flight.append(sum(count for *_, count in segments))
        await_room(0)


def _pieces(wanted: list[Segment], piece: int) -> Iterator[list[Segment]]:
    """The wanted bytes end to end, cut into pieces."""
    segments: list[Segment] = []
    room = piece
    for digest, offset, left in wanted:
        while left:
            count = min(left, room)
            segments.append((digest, offset, count))
            offset, left, room = offset + count, left - count, room - count
            if not room or len(segments) == _SEGMENTS_A_PIECE:
                yield segments
                segments, room = [], piece
    if segments:
        yield segments


def _read(segments: list[Segment], contents: dict[str, Contents]) -> memoryview:
    """Little by little, so that the piece is in memory only once."""
    payload, at = memoryview(bytearray(sum(count for *_, count in segments))), 0
    for digest, offset, count in segments:
        for data in contents[digest].read(offset, count):
            payload[at : at + len(data)] = data.data
            at += len(data)
    return payload


def _answer(call: Call, *expected: WeightsTag) -> Message:
    while True:
        call.check()
        message = call.receive()
        if message.tag in expected:
            return message
        if message.tag != WeightsTag.WORKING:
            why = message.read(Declined)  # or any other answer, which then gives the defaults
            raise WeightsRefused(f"{call.name}: {why.reason}", why.bad_input, why.fits_alone)
