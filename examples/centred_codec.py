"""A learned codec: it takes away each channel's mean, and gives the rest to a built-in codec.

`python centred_codec.py DUMP means.npz` fits the means. docs/extending.md walks through it.
"""

import io
import sys
from functools import cache

import numpy as np

import pipeline


@cache
def load(data):
    return dict(np.load(io.BytesIO(data), allow_pickle=False)) if data else {}


def mean(context):
    means = load(context.options["means"])
    return means[f"layer_{context.layer}"] if means else np.float32(0)


def encode(x, context):
    return pipeline.encode(x - mean(context), context.options["inner"])


def decode(payload, context):
    x = pipeline.decode(payload, context.options["inner"], context.rows, context.width)
    return x + mean(context)


pipeline.register_codec(
    "centred",
    encode,
    decode,
    help="a built-in codec, after each channel's mean is taken away",
    options={
        "inner": pipeline.CodecOption("rot3", "the built-in codec"),
        "means": pipeline.CodecOption(b"", "an .npz with layer_N for each cut"),
    },
)

if __name__ == "__main__":
    links = pipeline.read_dumps(sys.argv[1])
    # A sequence's first token holds huge values, which would swamp a mean.
    means = {f"layer_{n}": one.values[one.positions > 0].mean(axis=0) for n, one in links.items()}
    np.savez(sys.argv[2], **means)
