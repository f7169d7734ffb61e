"""A batch and its activations as frames, and back. Each end of a link belongs to one thread.

The rows go in parts, each with its own datatype and payload. Built-in codecs take all the rows
that share a datatype at once, and a plugin takes one span at a time.
"""

from collections.abc import Sequence
from itertools import groupby
from time import perf_counter
from typing import Any

import msgpack
import numpy as np

from pipeline.batch import Batch, Span
from pipeline.cluster.protocol import Tag
from pipeline.comm.codecs import payloads
from pipeline.comm.codecs.datatypes import EXACT, Datatype, resolve
from pipeline.comm.codecs.payloads import MAX_VALUES, NOWHERE, Place
from pipeline.comm.wire import field, read_header
from pipeline.errors import WireError
from pipeline.kernels.interface import Floats
from pipeline.params import CommParams

from .batch_header import parse_batch

_TAG = Tag.BATCH.encode()


class _Cut:
    """A link in one lap. Both ends follow the same rules, so their states stay in step."""

    def __init__(self, layer: int, last: bool) -> None:
        self.layer = layer  # the first that lies after it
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


class _End:
    """`cuts` has the layer that follows this link in each lap."""

    def __init__(self, epoch: int, cuts: Sequence[int], to_head: bool) -> None:
        self.seconds = 0.0  # in codecs and lz4
        self.last_types: list[str] = []  # of the last batch's parts
        self.cuts = [_Cut(layer, to_head and layer == cuts[-1]) for layer in cuts]
        self._epoch = epoch


class BatchEncoder(_End):
    def __init__(self, epoch: int, cuts: Sequence[int], to_head: bool) -> None:
        super().__init__(epoch, cuts, to_head)
        self.bytes = self.values = 0
        self.use(CommParams(), EXACT, EXACT)

    def use(self, comm: CommParams, prefill: str, decode: str) -> None:
        self._comm = comm
        self.prefill, self.decode = resolve(prefill), resolve(decode)

    def pack(self, batch: Batch, x: Floats) -> list[bytes]:
        x = np.ascontiguousarray(x, np.float32)
        frames, parts, first = [_TAG, b""], [], 0
        began = perf_counter()
        for datatype, rows, place in self._parts(batch, len(x)):
            payload, size = payloads.encode(datatype, x[first : first + rows], self._comm, place)
            frames.append(payload)
            parts.append((datatype.text, rows, size))
            first += rows
            self.bytes += len(payload)
        self.seconds += perf_counter() - began
        self.values += x.size
        self.last_types = [part[0] for part in parts]
        header = {"epoch": self._epoch, **batch._asdict(), "width": x.shape[1], "parts": parts}
        frames[1] = msgpack.packb(header)
        return frames

    def _parts(self, batch: Batch, rows: int) -> list[tuple[Datatype, int, Place]]:
        prefill, decode = self.prefill, self.decode
        cut = self.cuts[batch.lap]
        cut.track(batch, prefill.text if rows else None)
        if prefill is decode and not prefill.plugin:
            return [(prefill, rows, NOWHERE)] if rows else []
        spans = [span for span in batch.spans if cut.rows(span)]
        if prefill.plugin:
            return [(prefill, cut.rows(span), cut.place(span, prefill)) for span in spans]
        runs = groupby(spans, lambda span: decode if span.sequence in batch.decoding else prefill)
        return [(datatype, sum(map(cut.rows, run)), NOWHERE) for datatype, run in runs]


class BatchDecoder(_End):
    def __init__(self, epoch: int, cuts: Sequence[int], to_head: bool, hidden: int) -> None:
        super().__init__(epoch, cuts, to_head)
        self._hidden = hidden
        self._due = [0] * len(cuts)  # laps interleave, but each keeps its order

    def unpack(self, frames: Sequence[bytes]) -> tuple[Batch, Floats]:
        header = read_header(frames)
        batch, hidden = parse_batch(header), self._hidden
        self._count(field(header, "epoch", int), batch)
        cut = self.cuts[batch.lap]
        parts = _parse_parts(header, len(frames) - 2)
        rows = sum(map(cut.rows, batch.spans))
        if sum([part[1] for part in parts]) != rows or header.get("width") != hidden:
            raise WireError(f"its activations do not have the shape {(rows, hidden)}")
        if rows * hidden > MAX_VALUES:
            raise WireError(f"a message has at most {MAX_VALUES} values")

        began = perf_counter()
        cut.track(batch, parts[0][0].text if parts else None)
        blocks = []
        for index, place in enumerate(self._places(batch, parts)):
            datatype, count, size = parts[index]
            try:
                payload = frames[2 + index]
                blocks.append(payloads.decode(datatype, payload, size, count, hidden, place))
            except WireError as error:
                raise WireError(f"its rows as {datatype.text}: {error}") from error
        if len(blocks) != 1:
            blocks = [np.concatenate([np.empty((0, hidden), np.float32), *blocks])]
        self.seconds += perf_counter() - began
        self.last_types = [part[0].text for part in parts]
        return batch, blocks[0]

    def _count(self, epoch: int, batch: Batch) -> None:
        due, lap = self._due, batch.lap
        if lap >= len(due):
            raise WireError(f"it is in lap {lap}, and the last is {len(due) - 1}")
        if (epoch, batch.id) != (self._epoch, due[lap]):
            raise WireError(f"it is number {batch.id} or of another run, and {due[lap]} is due")
        if lap and batch.id >= due[lap - 1]:
            raise WireError(f"it is in lap {lap}, and has not been through the one before")
        due[lap] += 1

    def _places(self, batch: Batch, parts: list[tuple[Datatype, int, int]]) -> list[Place]:
        plugin = next((part[0] for part in parts if part[0].plugin), None)
        if plugin is None:
            return [NOWHERE] * len(parts)
        cut = self.cuts[batch.lap]
        spans = [span for span in batch.spans if cut.rows(span)]
        if [(part[0].text, part[1]) for part in parts] != [
            (plugin.text, cut.rows(span)) for span in spans
        ]:
            raise WireError(f"its parts are not one for each span, as {plugin.name} needs")
        return [cut.place(span, plugin) for span in spans]


def _parse_parts(header: dict[str, Any], count: int) -> list[tuple[Datatype, int, int]]:
    parts = []
    for part in field(header, "parts", list):
        if type(part) is not list or list(map(type, part)) != [str, int, int] or part[1] < 1:
            raise WireError("a part is not a datatype, a count of rows and a size")
        parts.append((payloads.received_type(part[0]), part[1], part[2]))
    if len(parts) != count:
        raise WireError(f"the header lists {len(parts)} parts, but {count} came")
    return parts
