"""A group's leader, which is the only member that the ring knows, and the ranks that follow it.

The leader sends each piece of work to the others before it begins, and all then make the same
calls. So they gather in step, and a session's state is moved in order with the batches.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.batch import Batch
from pipeline.cluster.protocol import (
    Command,
    DumpState,
    LinkCodec,
    LoadState,
    RunLayers,
    RunOutput,
)
from pipeline.comm import schema
from pipeline.comm.codecs import payloads
from pipeline.comm.codecs.datatypes import EXACT, Datatype
from pipeline.errors import WireError
from pipeline.kernels.group import Group
from pipeline.kernels.interface import Floats
from pipeline.model.config import ModelConfig
from pipeline.model.embedding_and_lm_head import LmHead
from pipeline.model.shard import ModelShard
from pipeline.model.slices import slice_of
from pipeline.model.state.gathered import GatheredState, ReplicatedState
from pipeline.model.state.layer import Extent
from pipeline.model.state.sequences import Dumped, Own
from pipeline.params import CommParams
from pipeline.placement import Share
from pipeline.trace.recorder import Kind, Recorder


class _Codec(NamedTuple):
    datatype: Datatype
    comm: CommParams

    def encode(self, x: Floats) -> bytes:
        return payloads.encode(self.datatype, x, self.comm)[0]

    def decode(self, payload: bytes, rows: int, width: int) -> Floats:
        return payloads.decode(self.datatype, payload, 0, rows, width)


def _codec(datatype: str, sparse_percentage: float) -> _Codec | None:
    if datatype == EXACT:
        return None
    return _Codec(payloads.received_type(datatype), CommParams(sparse_percentage=sparse_percentage))


class Leader:
    """Has the other members do what this rank is about to. It belongs to the compute thread."""

    def __init__(self, group: Group, config: ModelConfig, share: Share, codec: LinkCodec) -> None:
        self.group, self._config, self._share = group, config, share
        self.use(codec)

    def use(self, codec: LinkCodec) -> None:
        self._coding = codec.exchange, codec.sparse_percentage
        self.group.codec = _codec(*self._coding)

    def announce(self, batch: Batch, x: Floats) -> None:
        self._tell(RunLayers(batch, x.tobytes(), *self._coding))

    def logits(self, own: LmHead, x: Floats) -> Floats:
        self._tell(RunOutput(x.tobytes()))
        return own.logits(x, self.group)

    def gathered(self, sequence: int, layer: int, own: Own) -> Dumped:
        """All of the group's state of one layer."""
        group, mixer = self.group, self._config.blocks[layer].mixer

        def fetch() -> list[bytearray]:
            self._tell(DumpState(sequence, layer))
            return [group.receive(member) for member in group.others]

        def deliver(member: int, extent: Extent, data: bytes) -> None:
            group.send([member], schema.encode(LoadState(sequence, layer, extent, data)))

        shares = [self._share._replace(member=member) for member in range(group.size)]
        slices = [slice_of(mixer, self._config.hidden, share) for share in shares]
        if not (places := [one.state for one in slices if one and one.state]):
            return ReplicatedState(own, group.others, deliver)
        return GatheredState(own, places, fetch, deliver)

    def _tell(self, command: Command) -> None:
        self.group.send(self.group.others, schema.encode(command))


class Follower:
    """Does what its leader says. `lm_head` is for a member of the head's group."""

    def __init__(
        self,
        group: Group,
        shard: ModelShard,
        lm_head: LmHead | None,
        hidden: int,
        recorder: Recorder,
    ) -> None:
        self._group, self._shard, self._lm_head = group, shard, lm_head
        self._hidden, self._recorder = hidden, recorder
        self._coding = EXACT, 0.0
        self._latest = Batch(0, ())  # with spans

    def obey(self) -> None:
        """Take the next command, and do it."""
        lap: Callable[[Kind, Batch], None] = self._recorder.lap
        match schema.decode(self._group.receive(0), Command):  # type: ignore[arg-type]
            case RunLayers(batch, rows, datatype, sparse_percentage):
                if len(x := self._rows(rows)) != batch.tokens or batch.lap:
                    raise WireError("the leader's batch does not fit its rows")
                if (datatype, sparse_percentage) != self._coding:
                    self._coding = datatype, sparse_percentage
                    self._group.codec = _codec(*self._coding)
                lap(Kind.WAIT, batch)
                self._shard.forward(batch, x)
                lap(Kind.COMPUTE, batch)
                self._latest = batch if batch.spans else self._latest
            case RunOutput(rows) if self._lm_head:
                lap(Kind.WAIT, self._latest)
                self._lm_head.logits(self._rows(rows), self._group)
                lap(Kind.OUTPUT, self._latest)
            case DumpState(sequence, layer):
                _, parts = self._state(sequence, layer).dump()
                self._group.send([0], b"".join(parts))
            case LoadState(sequence, layer, extent, data):
                state = self._state(sequence, layer)
                if state.length or state.dump_bytes(Extent(*extent)) != len(data):
                    raise WireError(f"the leader's state does not fit layer {layer}")
                state.load(Extent(*extent), memoryview(data))
            case _:
                raise WireError("the leader asks for logits, and this rank has no output matrix")

    def _rows(self, data: bytes) -> Floats:
        if len(data) % (4 * self._hidden):
            raise WireError("the leader's rows are not of the model's width")
        return np.frombuffer(data, np.float32).reshape(-1, self._hidden)

    def _state(self, sequence: int, layer: int) -> Own:
        return self._shard.sequences_of(layer).state_of(sequence, layer)
