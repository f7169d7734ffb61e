"""How a rank gives and takes a layer's dump, in pieces that fit a control message."""

from typing import Any

from pipeline.cluster.protocol import Tag
from pipeline.comm.wire import field
from pipeline.errors import StateError
from pipeline.model.shard import ModelShard

PIECE_BYTES = 2 << 20


def answer_piece(tag: str, meta: dict[str, Any], shard: ModelShard) -> dict[str, Any]:
    """State that does not fit is a `problem` in the answer, and no failure of the ring."""
    sequence, layer = field(meta, "sequence", int), field(meta, "layer", int)
    try:
        sequences = shard.sequences_of(layer)
        if tag == Tag.DUMP:
            offset = field(meta, "offset", int)
            size, data = sequences.dump_piece(sequence, layer, offset, PIECE_BYTES)
            return {"size": size, "data": data, "problem": ""}
        sequences.load_piece(sequence, layer, field(meta, "size", int), field(meta, "data", bytes))
    except StateError as error:
        return {"problem": str(error)}
    return {"problem": ""}
