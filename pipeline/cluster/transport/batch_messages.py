"""A batch and its activations as one message of `send_tensors`, and back."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from time import perf_counter
from typing import Any

import numpy as np
from msgspec.structs import astuple

from pipeline.batch import Batch, Images, Span
from pipeline.cluster.protocol import (
    BatchHeader,
    LinkCodec,
    Tag,
)
from pipeline.comm import schema
from pipeline.comm.codecs.datatypes import EXACT, Datatype, is_shaped
from pipeline.comm.codecs.payloads import CODECS, NOWHERE, Place, received_type
from pipeline.comm.codecs.statistics import Statistics
from pipeline.comm.wire import (
    Part,
    Receiver,
    Sender,
    TensorHeader,
    recv_tensors,
    send_tensors,
)
from pipeline.errors import WireError
from pipeline.kernels.interface import Floats
from pipeline.params import MAX_CONTEXT, CommParams

Observer = Callable[[int, Iterable[str]], None]  # is told a batch's payload bytes and datatypes

_DEEPSTACK = "deepstack."  # and a layer: the name of a tensor


class _Cut:
    """Where a link cuts the model in one lap, and what a stateful plugin keeps there.

    Both ends follow the same rules, so their states stay in step.
    """

    def __init__(self, layer: int, last: bool) -> None:
        self.layer = layer  # the first layer after the cut
        self.last = last  # after the model's last layer, where only the wanted rows go on
        self.statistics: Statistics | None = None  # the head sends them before shaped is used
        self._owner = ""  # the datatype that the states belong to
        self._states: dict[int, tuple[int, dict[Any, Any]]] = {}  # by sequence: its length, state

    def rows(self, span: Span) -> int:
        return span.wanted if self.last else span.tokens

    @property
    def whole(self) -> Place:
        """For a built-in codec, which takes the rows of any spans at once."""
        return Place(self.layer, statistics=self.statistics) if self.statistics else NOWHERE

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
            self.values += sum(part.values.size for part in added.values()) + x.size
            if observe:
                observe(size, [part.datatype.text for part in parts.values()])

        began, parts = perf_counter(), self._parts(batch, x)
        added: dict[str, Part] = {}
        if (images := batch.images) and images.deepstack:
            added = _deepstack_parts(images, self.cuts[batch.lap].layer)
            batch = batch._replace(images=images._replace(deepstack=()))
        header = BatchHeader(self._epoch, *batch)
        send_tensors(link, Tag.BATCH, parts | added, self._comm, meta=header, before_send=encoded)

    def _parts(self, batch: Batch, x: Floats) -> dict[str, Part]:
        prefill, decode, cut = self._prefill, self._decode, self.cuts[batch.lap]
        cut.track(batch, prefill.text if len(x) else None)
        if prefill is decode and not prefill.plugin:
            return {"0": Part(x, prefill, cut.whole)} if len(x) else {}
        spans = [span for span in batch.spans if cut.rows(span)]
        if prefill.plugin:
            runs = [(cut.rows(span), prefill, cut.place(span, prefill)) for span in spans]
        else:
            decoding = batch.decoding
            groups = groupby(spans, lambda span: decode if span.sequence in decoding else prefill)
            runs = [(sum(map(cut.rows, group)), datatype, cut.whole) for datatype, group in groups]
        parts, first = {}, 0
        for index, (rows, datatype, place) in enumerate(runs):
            parts[str(index)] = Part(x[first : first + rows], datatype, place)
            first += rows
        return parts


def _deepstack_parts(images: Images, first_layer: int) -> dict[str, Part]:
    """They go exactly under any codec, so that it codes text rows as it does with no image."""
    rows, exact = sum(count for _, count in images.runs), received_type(EXACT)
    return {
        f"{_DEEPSTACK}{layer}": Part(np.frombuffer(data, np.float32).reshape(rows, -1), exact)
        for layer, data in enumerate(images.deepstack)
        if layer >= first_layer
    }


class BatchDecoder(_LinkEnd):
    """The receiving end of a link. It checks a batch's order and shape before decoding any row."""

    def __init__(self, epoch: int, cuts: Sequence[int], to_head: bool, hidden: int) -> None:
        super().__init__(epoch, cuts, to_head)
        self.last_types: Iterable[str] = ()  # of the last batch's parts
        self._hidden = hidden
        self._due = [0] * len(cuts)  # laps interleave, but each keeps its order
        self._batch = Batch(0, ())  # the latest to pass `_check`
        self._added: list[str] = []  # the names of its deepstack tensors

    def receive(self, link: Receiver) -> tuple[Batch, Floats]:
        """Raises WireError for a batch that is damaged or out of order."""
        began = perf_counter()
        message = recv_tensors(link, before_decode=self._check)
        if (images := self._batch.images) and self._added:
            for name in self._added:
                del message.datatypes[name]
            added = (message.tensors.pop(name).tobytes() for name in self._added)
            spent = [b""] * self.cuts[self._batch.lap].layer
            self._batch = self._batch._replace(images=images._replace(deepstack=(*spent, *added)))
        parts = message.tensors.values()
        if len(parts) == 1:
            (x,) = parts
        else:
            x = np.concatenate([*parts] or [np.empty((0, self._hidden), np.float32)])
        self.last_types = message.datatypes.values()
        self.seconds += perf_counter() - began
        return self._batch, x

    def _check(self, meta: dict[str, Any], parts: list[TensorHeader]) -> list[Place]:
        header = schema.read(meta, BatchHeader)
        self._batch = batch = Batch._make(astuple(header)[1:])
        self._check_order(header.epoch, batch)
        cut, rows, hidden = self.cuts[batch.lap], 0, self._hidden
        hidden += batch.logits * cut.last
        if batch.images:
            self._added = _deepstack_names(parts, cut.layer)
            parts = parts[: len(parts) - len(self._added)]
        for span in batch.spans:
            if span.start + span.tokens > MAX_CONTEXT or span.wanted > span.tokens:
                raise WireError("one of its spans is out of range")
            rows += cut.rows(span)
        sent, plugin = 0, None
        for part in parts:
            if len(part.shape) != 2 or part.shape[1] != hidden or not part.shape[0]:
                raise WireError(f"its activations do not have the shape {(rows, hidden)}")
            sent += part.shape[0]
            if part.datatype not in CODECS and not is_shaped(part.datatype):
                plugin = plugin or received_type(part.datatype)
        if sent != rows:
            raise WireError(f"its {sent} rows do not have the shape {(rows, hidden)}")
        cut.track(batch, parts[0].datatype if parts else None)
        if not plugin:
            return [cut.whole] * (len(parts) + len(self._added)) if cut.statistics else []
        return self._places(batch, parts, plugin) + [NOWHERE] * len(self._added)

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


def _deepstack_names(parts: list[TensorHeader], first_layer: int) -> list[str]:
    """They come last, for the layers from the cut on. The stage checks their sizes."""
    count = sum(part.name.startswith(_DEEPSTACK) for part in parts)
    names = [f"{_DEEPSTACK}{first_layer + index}" for index in range(count)]
    last = [(part.name, part.datatype) for part in parts[len(parts) - count :]]
    if last != [(name, EXACT) for name in names]:
        raise WireError(f"its deepstack rows are not {EXACT} for the layers from {first_layer} on")
    return names
