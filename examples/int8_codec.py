"""A codec: one byte a value, with a scale for each row. docs/extending.md walks through it."""

import numpy as np

from pipeline import CodecOption, register_codec


def exact_rows(context):
    """How many leading rows go as they are. A sequence's first tokens hold huge values."""
    return np.count_nonzero(context.positions < context.options["exact"])


def encode(x, context):
    exact, rest = np.split(x, [exact_rows(context)])
    scales = np.abs(rest).max(axis=1, keepdims=True) / np.float32(127)
    codes = np.rint(rest / np.where(scales > 0, scales, 1)).clip(-127, 127).astype(np.int8)
    return exact.astype("<f4").tobytes() + scales.astype("<f4").tobytes() + codes.tobytes()


def decode(payload, context):
    count, width = exact_rows(context), context.width
    rest = context.rows - count
    floats = np.frombuffer(payload, "<f4", count * width + rest)
    exact, scales = np.split(floats, [count * width])
    codes = np.frombuffer(payload, np.int8, offset=floats.nbytes).reshape(rest, width)
    return np.vstack([exact.reshape(count, width), codes * scales[:, None]])


register_codec(
    "int8",
    encode,
    decode,
    help="one byte a value, with a scale for each row",
    options={"exact": CodecOption(1, "positions below this go as float32", low=0)},
)
