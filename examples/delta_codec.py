"""A codec with state: each row goes as its difference from the last one that the receiver rebuilt.

So one row's rounding error is part of the next row's difference, and errors do not pile up.
"""

import numpy as np

from pipeline import CodecOption, register_codec


def record_type(context):
    return np.dtype(
        [("scale", "<f4"), ("codes", f"<i{context.options['bits'] // 8}", (context.width,))]
    )


def rebuild(record, context):
    """Both sides run this on the same records, which keeps their states equal."""
    context.state["last"] = guess(context) + record["scale"] * record["codes"].astype(np.float32)
    return context.state["last"]


def guess(context):
    return context.state.get("last", 0) * np.float32(context.options["weight"])


def encode(x, context):
    records = np.zeros(context.rows, record_type(context))
    top = 2 ** (context.options["bits"] - 1) - 1
    for row, record in zip(x, records, strict=True):
        change = row - guess(context)
        record["scale"] = np.abs(change).max() / top
        record["codes"] = np.rint(change / (record["scale"] or 1)).clip(-top, top)
        rebuild(record, context)
    return records.tobytes()


def decode(payload, context):
    records = np.frombuffer(payload, record_type(context))
    return np.array([rebuild(record, context) for record in records])


register_codec(
    "delta",
    encode,
    decode,
    help="each row's difference from the one before",
    options={
        "bits": CodecOption(8, "bits a value", choices=(8, 16)),
        "weight": CodecOption(0.5, "how much of the last row to subtract", low=0, high=1),
    },
    stateful=True,
)
