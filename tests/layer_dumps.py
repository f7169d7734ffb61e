"""Whole dumps of a sequence's state, taken and given in pieces as a ring does it."""

from pipeline.batch import Batch
from pipeline.model.state.sequences import read_head

_PIECE_BYTES = 5000


def dump_layer(sequences, sequence, layer):
    size, data = sequences.dump_piece(sequence, layer, 0, _PIECE_BYTES)
    while len(data) < size:
        data += sequences.dump_piece(sequence, layer, len(data), _PIECE_BYTES)[1]
    return data


def load_layer(sequences, sequence, layer, data):
    """Returns the sequence's length."""
    for at in range(0, max(len(data), 1), _PIECE_BYTES):
        sequences.load_piece(sequence, layer, len(data), data[at : at + _PIECE_BYTES])
    return read_head(layer, data, len(data))[1].length


def dump(shard, sequence):
    """The dump of each of the shard's layers, by layer number."""
    layers = [layer for window in shard.windows for layer in window]
    return {layer: dump_layer(shard.sequences_of(layer), sequence, layer) for layer in layers}


def load(shard, sequence, dumps):
    """Replace a sequence in the shard's layers, and return its length."""
    layers = {layer: shard.sequences_of(layer) for window in shard.windows for layer in window}
    for sequences in layers.values():
        sequences.begin(Batch(0, (), released=(sequence,)))
    (length,) = {load_layer(layers[layer], sequence, layer, dumps[layer]) for layer in layers}
    return length
