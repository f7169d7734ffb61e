"""The block types whose codes are evenly spaced integers: Q4_0 to Q8_0, and Q2_K to Q6_K.

In all of them `d` scales the block, `low` holds the codes' low bits and `high` the rest.
"""

import torch
from torch import Tensor

from .blocks import BlockType, Fields, Groups, LookUp, centred, unpack

_HALF = (torch.float16, 1)
_U8 = torch.uint8


def _q4_0(f: Fields, _: LookUp) -> Groups:
    return Groups(centred(unpack(f["low"], 4, span=16), 8), f["d"].float())


def _q4_1(f: Fields, _: LookUp) -> Groups:
    return Groups(unpack(f["low"], 4, span=16), f["d"].float(), f["min"].float())


def _five_bit_codes(f: Fields) -> Tensor:
    return unpack(f["low"], 4, span=16) | (unpack(f["high"], 1) << 4)


def _q5_0(f: Fields, _: LookUp) -> Groups:
    return Groups(centred(_five_bit_codes(f), 16), f["d"].float())


def _q5_1(f: Fields, _: LookUp) -> Groups:
    return Groups(_five_bit_codes(f), f["d"].float(), f["min"].float())


def _q8_0(f: Fields, _: LookUp) -> Groups:
    return Groups(f["codes"], f["d"].float())


def _q2_k(f: Fields, _: LookUp) -> Groups:
    scales, mins = f["scales"] & 15, f["scales"] >> 4
    codes = unpack(f["low"], 2, span=32)
    return Groups(codes, f["d"].float() * scales, -f["d_min"].float() * mins)


def _q3_k(f: Fields, _: LookUp) -> Groups:
    scales = unpack(f["scales_low"], 4, span=8) | (unpack(f["scales_high"], 2, span=4) << 4)
    codes = unpack(f["low"], 2, span=32) | (unpack(f["high"], 1, span=32) << 2)
    return Groups(centred(codes, 4), f["d"].float() * centred(scales, 32))


def _with_six_bit_scales(codes: Tensor, f: Fields) -> Groups:
    """Groups 0-3 have a byte each for scale and minimum. Groups 4-7 keep their top two bits in
    the tops of those bytes, and their low four in a nibble of `rest`."""

    def eight(whole: Tensor, nibbles: Tensor) -> Tensor:
        return torch.cat([whole & 63, ((whole >> 6) << 4) | nibbles], dim=-1)

    scales, mins = eight(f["scales"], f["rest"] & 15), eight(f["mins"], f["rest"] >> 4)
    return Groups(codes, f["d"].float() * scales, -f["d_min"].float() * mins)


def _q4_k(f: Fields, _: LookUp) -> Groups:
    return _with_six_bit_scales(unpack(f["low"], 4, span=32), f)


def _q5_k(f: Fields, _: LookUp) -> Groups:
    codes = unpack(f["low"], 4, span=32) | (unpack(f["high"], 1, span=32) << 4)
    return _with_six_bit_scales(codes, f)


def _q6_k(f: Fields, _: LookUp) -> Groups:
    codes = unpack(f["low"], 4, span=64) | (unpack(f["high"], 2, span=32) << 4)
    return Groups(centred(codes, 32), f["d"].float() * f["scales"])


_SIX_BIT = {"d": _HALF, "d_min": _HALF, "scales": (_U8, 4), "mins": (_U8, 4), "rest": (_U8, 4)}

LINEAR_TYPES = {
    "Q4_0": BlockType(32, {"d": _HALF, "low": (_U8, 16)}, _q4_0),
    "Q4_1": BlockType(32, {"d": _HALF, "min": _HALF, "low": (_U8, 16)}, _q4_1),
    "Q5_0": BlockType(32, {"d": _HALF, "high": (_U8, 4), "low": (_U8, 16)}, _q5_0),
    "Q5_1": BlockType(32, {"d": _HALF, "min": _HALF, "high": (_U8, 4), "low": (_U8, 16)}, _q5_1),
    "Q8_0": BlockType(32, {"d": _HALF, "codes": (torch.int8, 32)}, _q8_0),
    "Q2_K": BlockType(
        256, {"scales": (_U8, 16), "low": (_U8, 64), "d": _HALF, "d_min": _HALF}, _q2_k
    ),
    "Q3_K": BlockType(
        256,
        {
            "high": (_U8, 32),
            "low": (_U8, 64),
            "scales_low": (_U8, 8),
            "scales_high": (_U8, 4),
            "d": _HALF,
        },
        _q3_k,
    ),
    "Q4_K": BlockType(256, {**_SIX_BIT, "low": (_U8, 128)}, _q4_k),
    "Q5_K": BlockType(256, {**_SIX_BIT, "high": (_U8, 32), "low": (_U8, 128)}, _q5_k),
    "Q6_K": BlockType(
        256, {"low": (_U8, 128), "high": (_U8, 64), "scales": (torch.int8, 16), "d": _HALF}, _q6_k
    ),
}
