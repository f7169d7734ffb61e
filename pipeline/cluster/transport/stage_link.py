"""A rank's part in the ring of activations: one link in from the rank before, one link out.

The reactor thread only passes frames on. Codecs run on the compute thread, so a slow one delays
no ping, and ZeroMQ's own thread sends one batch while the next is computed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from time import perf_counter
from typing import Any

import numpy as np
from msgspec.structs import astuple

from pipeline.batch import Batch, Span
from pipeline.cluster.failures import Fault, RingFailure
from pipeline.cluster.protocol import (
    MAX_BYTES_IN_FLIGHT,
    BatchHeader,
    LinkCodec,
    Open,
    RankInfo,
    Tag,
)
from pipeline.comm import schema
from pipeline.comm.calls import Call
from pipeline.comm.codecs.datatypes import Datatype
from pipeline.comm.codecs.payloads import CODECS, MAX_FRAME_BYTES, NOWHERE, Place, received_type
from pipeline.comm.dump import Dump
from pipeline.comm.probe import LinkSpeed, measure, round_trips
from pipeline.comm.reactor import Changed, Connection, Event, Garbled, PeerId, Received, Unparsed
from pipeline.comm.wire import (
    Inbox,
    Message,
    Part,
    Receiver,
    Sender,
    TensorHeader,
    recv_tensors,
    send_tensors,
)
from pipeline.errors import RingError, WireError
from pipeline.kernels.interface import Floats
from pipeline.params import MAX_CONTEXT, CommParams
from pipeline.trace.recorder import Kind, Recorder, now

from .endpoint import Endpoint

_PROBE_PATIENCE_S = 30.0
_MAX_WAITING_BYTES = 4 * MAX_BYTES_IN_FLIGHT + MAX_FRAME_BYTES  # a payload may outgrow its values
Observer = Callable[[int, Iterable[str]], None]  # is told a batch's payload bytes and datatypes


class _Cut:
    """Where a link cuts the model in one lap, and what a stateful plugin keeps there.

    Both ends follow the same rules, so their states stay in step.
    """

    def __init__(self, layer: int, last: bool) -> None:
        self.layer = layer  # the first layer after the cut
        self.last = last  # after the model's last layer, where only the wanted rows go on
        self._owner = ""  # the datatype that the states belong to
        self._states: dict[int, tuple[int, dict[Any, Any]]] = {}  # by sequence: its length, state

    def rows(self, span: Span) -> int:
        return span.wanted if self.last else span.tokens

    def track(self, batch: Batch, owner: str | None) -> None:
        """Drop state at a switch of codec, a release or a rewind. A fork starts with none.

        A batch with no rows has no `owner`.
        """
        if owner and owner != self._owner:
            self._owner, self._states = owner, {}
        if self._states:
            for sequence in (*batch.released, *(fork.target for fork in batch.forks)):
                self._states.pop(sequence, None)
            for span in batch.spans:
                if span.start < self._states.get(span.sequence, (0,))[0]:
                    del self._states[span.sequence]

    def place(self, span: Span, datatype: Datatype) -> Place:
        end, state = span.start + span.tokens, None
        if datatype.stateful:
            state = self._states.get(span.sequence, (0, {}))[1]
            self._states[span.sequence] = end, state
        return Place(self.layer, end - self.rows(span), state)


class _LinkEnd:
    """What an encoder and a decoder share. `cuts` has the layer after the link in each lap."""

    def __init__(self, epoch: int, cuts: Sequence[int], to_head: bool) -> None:
        self.seconds = 0.0  # spent on headers, codecs and lz4
        self.cuts = [_Cut(layer, to_head and layer == cuts[-1]) for layer in cuts]
        self._epoch = epoch


class BatchEncoder(_LinkEnd):
    """The sending end of a link, which sends a batch and its activations as one message.

    The rows go in parts, each a tensor with its own datatype. Built-in codecs take all the rows
    that share a datatype at once, and a plugin takes one span at a time.
    """

    def __init__(self, epoch: int, cuts: Sequence[int], to_head: bool, codec: LinkCodec) -> None:
        super().__init__(epoch, cuts, to_head)
        self.bytes = self.values = 0
        self.use(codec)

    def use(self, codec: LinkCodec) -> None:
        self._prefill, self._decode = received_type(codec.prefill), received_type(codec.decode)
        self._comm = CommParams(sparse_percentage=codec.sparse_percentage, compress=codec.compress)
        self.codec = codec

    def send(self, link: Sender, batch: Batch, x: Floats, observe: Observer | None = None) -> None:
        """`observe` is called once the rows are encoded, just before they are sent."""

        def encoded(size: int) -> None:
            self.seconds += perf_counter() - began
            self.bytes += size
            self.values += x.size
            if observe:
                observe(size, [part.datatype.text for part in parts.values()])

        began, parts = perf_counter(), self._parts(batch, x)
        header = BatchHeader(self._epoch, *batch)
        send_tensors(link, Tag.BATCH, parts, self._comm, meta=header, before_send=encoded)

    def _parts(self, batch: Batch, x: Floats) -> dict[str, Part]:
        prefill, decode, cut = self._prefill, self._decode, self.cuts[batch.lap]
        cut.track(batch, prefill.text if len(x) else None)
        if prefill is decode and not prefill.plugin:
            return {"0": Part(x, prefill)} if len(x) else {}
        spans = [span for span in batch.spans if cut.rows(span)]
        if prefill.plugin:
            runs = [(cut.rows(span), prefill, cut.place(span, prefill)) for span in spans]
        else:
            decoding = batch.decoding
            groups = groupby(spans, lambda span: decode if span.sequence in decoding else prefill)
            runs = [(sum(map(cut.rows, group)), datatype, NOWHERE) for datatype, group in groups]
        parts, first = {}, 0
        for index, (rows, datatype, place) in enumerate(runs):
            parts[str(index)] = Part(x[first : first + rows], datatype, place)
            first += rows
        return parts


class BatchDecoder(_LinkEnd):
    """The receiving end of a link. It checks a batch's order and shape before decoding any row."""

    def __init__(self, epoch: int, cuts: Sequence[int], to_head: bool, hidden: int) -> None:
        super().__init__(epoch, cuts, to_head)
        self.last_types: Iterable[str] = ()  # of the last batch's parts
        self._hidden = hidden
        self._due = [0] * len(cuts)  # laps interleave, but each keeps its order
        self._batch = Batch(0, ())  # the latest to pass `_check`

    def receive(self, link: Receiver) -> tuple[Batch, Floats]:
        """Raises WireError for a batch that is damaged or out of order."""
        began = perf_counter()
        message = recv_tensors(link, before_decode=self._check)
        parts = message.tensors.values()
        if len(parts) == 1:
            (x,) = parts
        else:
            x = np.concatenate([np.empty((0, self._hidden), np.float32), *parts])
        self.last_types = message.datatypes.values()
        self.seconds += perf_counter() - began
        return self._batch, x

    def _check(self, meta: dict[str, Any], parts: list[TensorHeader]) -> list[Place]:
        header = schema.read(meta, BatchHeader)
        self._batch = batch = Batch._make(astuple(header)[1:])
        self._check_order(header.epoch, batch)
        cut, rows, hidden = self.cuts[batch.lap], 0, self._hidden
        for span in batch.spans:
            if span.start + span.tokens > MAX_CONTEXT or span.wanted > span.tokens:
                raise WireError("one of its spans is out of range")
            rows += cut.rows(span)
        sent, plugin = 0, None
        for part in parts:
            if len(part.shape) != 2 or part.shape[1] != hidden or not part.shape[0]:
                raise WireError(f"its activations do not have the shape {(rows, hidden)}")
            sent += part.shape[0]
            if part.datatype not in CODECS:
                plugin = plugin or received_type(part.datatype)
        if sent != rows:
            raise WireError(f"its {sent} rows do not have the shape {(rows, hidden)}")
        cut.track(batch, parts[0].datatype if parts else None)
        return self._places(batch, parts, plugin) if plugin else []

    def _check_order(self, epoch: int, batch: Batch) -> None:
        due, lap = self._due, batch.lap
        if lap >= len(due):
            raise WireError(f"it is in lap {lap}, and the last is {len(due) - 1}")
        if (epoch, batch.id) != (self._epoch, due[lap]):
            raise WireError(f"it is number {batch.id} or of another run, and {due[lap]} is due")
        if lap and batch.id >= due[lap - 1]:
            raise WireError(f"it is in lap {lap}, and has not been through the one before")
        due[lap] += 1

    def _places(self, batch: Batch, parts: list[TensorHeader], plugin: Datatype) -> list[Place]:
        cut = self.cuts[batch.lap]
        spans = [span for span in batch.spans if cut.rows(span)]
        expected = [(plugin.text, cut.rows(span)) for span in spans]
        if [(part.datatype, part.shape[0]) for part in parts] != expected:
            raise WireError(f"its parts are not one for each span, as {plugin.name} needs")
        return [cut.place(span, plugin) for span in spans]


class StageLink:
    """The two links of one rank in one epoch.

    The reactor thread puts each arriving batch in `inbox` through `admit`, and the compute thread
    takes them out, in order, through `receive`.
    """

    def __init__(
        self, endpoint: Endpoint, info: RankInfo, codec: LinkCodec, recorder: Recorder
    ) -> None:
        epoch, windows, at_head = info.epoch, info.assignment.windows, info.rank == 0
        self.next_address = endpoint.address_book.dial(info.ring[info.next_rank])
        self.upstream: PeerId | None = None
        self.inbox = Inbox()
        cuts = [window.stop for window in windows]
        self.encoder = BatchEncoder(epoch, cuts, info.next_rank == 0, codec)
        cuts = [window.start for window in windows]
        if at_head:  # which gets each lap back, where the next begins
            cuts = [*cuts[1:], info.layers]
        self.decoder = BatchDecoder(epoch, cuts, at_head, info.hidden)
        self._endpoint, self.info = endpoint, info
        self._sender = info.name(info.previous_rank)
        self._connection: Connection | None = None
        self._recorder = recorder
        self._arrivals: deque[int] = deque()  # while tracing, of the batches not yet decoded
        folder, model = endpoint.params.dump_folder, endpoint.params.model or info.model
        self._dump = Dump(folder, epoch, info.rank, info.ranks, model) if folder else None

    def open(self) -> None:
        """Dial the next rank, which must know the epoch, and admit this machine, by now."""
        self._connection = self._endpoint.reactor.dial(self.next_address, one_way=True)
        self._connection.send(Tag.OPEN, Open(self.info.epoch))

    def send(self, batch: Batch, x: Floats) -> None:
        """For the compute thread."""
        if self._connection is None:
            raise RingError("a batch came before the link to the next rank was open")
        if not (self._recorder.on or self._dump):
            self.encoder.send(self._connection, batch, x)
            return
        payload = 0, ""

        def observe(size: int, datatypes: Iterable[str]) -> None:
            nonlocal payload
            payload = size, _joined(datatypes)
            self._recorder.lap(Kind.ENCODE, batch, *payload)
            if self._dump:  # before it is sent, so that no run ends with a dump unwritten
                cut = self.encoder.cuts[batch.lap]
                self._dump.write("send", batch, x, *payload, cut.layer, cut.last)
                self._recorder.lap(Kind.DUMP, batch)

        self.encoder.send(self._connection, batch, x, observe)
        self._recorder.lap(Kind.SEND, batch, *payload)

    def admit(self, batch: Unparsed) -> bool:
        """Queue a batch if it comes from this epoch's previous rank, and say whether it did."""
        if batch.source != self.upstream:
            return False
        if self.inbox.waiting_bytes > _MAX_WAITING_BYTES:
            raise RingError(f"{self._sender} has more in flight than the protocol allows")
        if self._recorder.on:
            self._arrivals.append(now())
        self.inbox.put(batch.frames)
        return True

    def receive(self) -> tuple[Batch, Floats]:
        """The oldest batch, for the compute thread. A lost or damaged one raises RingError."""
        recorder, frames = self._recorder, self.inbox[0]
        began = now() if recorder.on else 0
        try:
            batch, x = self.decoder.receive(self.inbox)
        except WireError as error:
            raise RingError(f"{self._sender} sent a bad batch: {error}") from error
        if began or self._dump:
            size, datatypes = sum(map(len, frames[2:])), _joined(self.decoder.last_types)
            if began:
                arrived = self._arrivals.popleft() if self._arrivals else began
                recorder.add(arrived, arrived, Kind.RECEIVE, batch, size, datatypes)
                recorder.lap_at(began, Kind.WAIT, batch)
                recorder.lap(Kind.DECODE, batch, size, datatypes)
            if self._dump:
                cut = self.decoder.cuts[batch.lap]
                self._dump.write("recv", batch, x, size, datatypes, cut.layer, cut.last)
                recorder.lap(Kind.DUMP, batch)
        return batch, x

    def handle(self, event: Event) -> bool:
        """Whether the event concerns these links."""
        info = self.info
        match event:
            case Received(PeerId() as caller, Message(tag=Tag.OPEN) as message):
                with suppress(WireError):  # any caller can send this, so it must not end the epoch
                    if message.read(Open).epoch == info.epoch:
                        self.upstream = self.upstream or caller
            case Changed(self._connection, "disconnected"):
                # ZeroMQ would reconnect, but what was in flight is gone.
                at, to = info.rank, info.next_rank
                reason = f"{info.name(to)} is lost: its connection closed (link {at} -> {to})"
                raise RingFailure(reason, Fault.LINK, info.ring[to], info.ring[at])
            case Received(self.upstream) | Garbled(self.upstream):
                raise RingError(f"{self._sender} sent a bad batch: it has another tag")
            case _:
                return False
        return True

    def probe(self, check: Callable[[], None]) -> LinkSpeed:
        """Time the link out, on a connection of its own. `check` may raise to stop the wait."""
        with Call(self.next_address, self._endpoint.key, _PROBE_PATIENCE_S, check) as call:
            return measure(round_trips(call, Tag.PROBE))

    def close(self) -> None:
        if self._connection:
            self._endpoint.reactor.hang_up(self._connection)


def _joined(datatypes: Iterable[str]) -> str:
    """What a batch's parts are coded as, in one word."""
    return "+".join(dict.fromkeys(datatypes))
