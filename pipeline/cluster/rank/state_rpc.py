"""How a rank gives and takes a layer's dump, in pieces that fit a control message."""

from pipeline.cluster.protocol import Dump, Outcome, Restore
from pipeline.errors import StateError
from pipeline.model.shard import ModelShard

PIECE_BYTES = 2 << 20


def answer_piece(asked: Dump | Restore, shard: ModelShard) -> Outcome:
    """State that does not fit is a `problem` in the answer, and no failure of the ring."""
    sequence, layer = asked.sequence, asked.layer
    try:
        sequences = shard.sequences_of(layer)
        if isinstance(asked, Dump):
            size, data = sequences.dump_piece(sequence, layer, asked.offset, PIECE_BYTES)
            return Outcome(size=size, data=data)
        sequences.load_piece(sequence, layer, asked.size, asked.data)
    except StateError as error:
        return Outcome(str(error))
    return Outcome()
