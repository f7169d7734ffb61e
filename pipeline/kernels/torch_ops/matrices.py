"""Weights kept at exactly their stored size, and expanded to float32 a slab of rows at a time.

A GGUF block is named fields, which decode to scaled groups. The codes of Q4_0 to Q8_0 and Q2_K to
Q6_K are evenly spaced integers: `d` scales the block, `low` holds the codes' low bits and `high`
the rest. An IQ4 or MXFP4 code names one value of a table. A code of IQ1 to IQ3 names a point of a
grid, which is 8 or 4 values at once. The other types have the fields of a whole row side by side.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from gguf import quants
from torch import Tensor

from pipeline.errors import InputError
from pipeline.kernels.block_types import AFFINE_TYPES, BLOCKS, WEIGHT_TYPES, Affine
from pipeline.kernels.interface import MATRIX_ALIGNMENT, Bytes, Floats, StoredMatrix

from .devices import to_device

# Each field is [blocks, its length], or has more leading axes. Nothing here depends on those.
Fields: TypeAlias = dict[str, Tensor]
Layout: TypeAlias = dict[str, tuple[torch.dtype, int]]  # name: (element, length), in stored order
Parts: TypeAlias = dict[str, tuple[torch.dtype, tuple[int, ...]]]  # the tensors of a matrix

# look_up(table, index [..., n]) -> the entries, end to end: float32 [..., n * entry length]
LookUp: TypeAlias = Callable[[str, Tensor], Tensor]

_HALF = (torch.float16, 1)
_U8, _I16, _I32 = torch.uint8, torch.int16, torch.int32  # torch cannot shift wider unsigned types
_Q3_SCALES = {"scales_low": (_U8, 8), "scales_high": (_U8, 4)}
_SIX_BIT = {"d": _HALF, "d_min": _HALF, "scales": (_U8, 4), "mins": (_U8, 4), "rest": (_U8, 4)}

_FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
CPU_SLAB_WEIGHTS = 1 << 18  # 1 MiB of float32, which is still in the cache when it is multiplied
GPU_SLAB_WEIGHTS = 1 << 24  # 64 MiB: on MPS, smaller slabs would cost more in launches


class Groups(NamedTuple):
    """A block's weights, cut into equal groups: `scale * code + offset`."""

    codes: Tensor  # [..., weights in a block]; if already float32, `values` overwrites it
    scales: Tensor  # float32 [..., groups in a block]
    offsets: Tensor | None = None  # as scales

    def values(self) -> Tensor:
        """float32 `[..., weights in a block]`. Multiplies, then adds, so each step rounds."""
        values = runs_of(self.codes.float(), self.codes.shape[-1] // self.scales.shape[-1])
        values.mul_(self.scales.unsqueeze(-1))
        if self.offsets is not None:
            values.add_(self.offsets.unsqueeze(-1))
        return values.flatten(-2)


class BlockType(NamedTuple):
    """How one GGUF type's blocks are laid out and decoded."""

    layout: Layout
    decode: Callable[[Fields, LookUp], Groups]


def runs_of(values: Tensor, length: int) -> Tensor:
    """`[..., n]` as `[..., n / length, length]`."""
    return values.reshape(*values.shape[:-1], values.shape[-1] // length, length)


def unpack(packed: Tensor, bits: int, span: int = 1, count: int | None = None) -> Tensor:
    """Split each integer of the last axis into `count` numbers of `bits` bits, lowest first.

    Each run of `span` integers gives all its lowest numbers, then all its next ones, and so on.
    By default `count` is as many as fit.
    """
    count = count or 8 * packed.element_size() // bits
    planes = [(packed >> (i * bits)) & ((1 << bits) - 1) for i in range(count)]
    return torch.stack([runs_of(plane, span) for plane in planes], dim=-2).flatten(-3)


def centred(codes: Tensor, zero: int) -> Tensor:
    """Unsigned bytes below 128, less `zero`."""
    return codes.view(torch.int8) - zero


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


class Tables:
    """A `LookUp` on one device. Each table is sent there when it is first used."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tables: dict[str, Tensor] = {}

    def __call__(self, name: str, index: Tensor) -> Tensor:
        if name not in self._tables:
            self._tables[name] = to_device(_table(name), self._device)
        table = self._tables[name]
        entries = table.index_select(0, index.flatten().int())
        return entries.reshape(*index.shape[:-1], index.shape[-1] * table.shape[1:].numel())


def _table(name: str) -> Floats:
    """`[entries]` or `[entries, values in each]`."""
    if name == "powers":  # MXFP4's scales, halved because its table of values is doubled
        return np.array([2.0 ** (power - 128) for power in range(256)], dtype=np.float32)
    if name == "e4m3":  # NVFP4's scales, which have no sign, halved likewise
        exponent, fraction = np.divmod(np.arange(128), 8)
        sizes = np.ldexp(fraction + 8 * (exponent > 0), np.maximum(exponent, 1) - 11)
        return np.asarray(sizes, np.float32)
    if name == "signs":  # by a byte; a set bit means minus
        bits = (np.arange(256)[:, None] >> np.arange(8)) & 1
        return (1 - 2 * bits).astype(np.float32)
    if name == "even signs":  # by 7 bits; the eighth makes the number of minuses even
        return _table("signs")[list(quants.IQ2_XXS.ksigns)]
    source = getattr(quants, name)
    if name in ("IQ4_NL", "MXFP4"):
        return np.array(source.kvalues, dtype=np.float32)
    source.init_grid()
    return np.array(source.grid, dtype=np.float32).reshape(source.grid_shape)


def _iq4_nl(f: Fields, look_up: LookUp) -> Groups:
    return Groups(look_up("IQ4_NL", unpack(f["codes"], 4, span=16)), f["d"].float())


def _iq4_xs(f: Fields, look_up: LookUp) -> Groups:
    scales = unpack(f["scales_low"], 4) | (unpack(f["scales_high"], 2) << 4)
    codes = look_up("IQ4_NL", unpack(f["codes"], 4, span=16))
    return Groups(codes, f["d"].float() * centred(scales, 32))


def _mxfp4(f: Fields, look_up: LookUp) -> Groups:
    return Groups(look_up("MXFP4", unpack(f["codes"], 4, span=16)), look_up("powers", f["power"]))


def _odd_scales(d: Tensor, codes: Tensor, unit: float = 1.0) -> Tensor:
    """Every grid type scales its groups by odd multiples of a fraction of `d`."""
    return d.float() * (2 * codes + 1) * unit


def _points(low: Tensor, high: Tensor) -> Tensor:
    return low.int() | (high.int() << 8)


def _signs_and_scales(words: Tensor, look_up: LookUp) -> tuple[Tensor, Tensor]:
    """A 32-bit word serves 32 weights: four sets of signs of 7 bits, then a scale of 4."""
    return look_up("even signs", unpack(words, 7)), (words >> 28) & 15


def _iq2_xxs(f: Fields, look_up: LookUp) -> Groups:
    pairs = runs_of(f["words"], 2)  # four points in one word, their signs and scale in the next
    signs, scales = _signs_and_scales(pairs[..., 1], look_up)
    codes = look_up("IQ2_XXS", unpack(pairs[..., 0], 8)) * signs
    return Groups(codes, _odd_scales(f["d"], scales, 1 / 8))


def _iq2_xs(f: Fields, look_up: LookUp) -> Groups:
    points, signs = f["words"] & 511, (f["words"] >> 9) & 127
    codes = look_up("IQ2_XS", points) * look_up("even signs", signs)
    return Groups(codes, _odd_scales(f["d"], unpack(f["scales"], 4), 1 / 8))


def _iq2_s(f: Fields, look_up: LookUp) -> Groups:
    points = _points(f["low"], unpack(f["high"], 2))
    codes = look_up("IQ2_S", points) * look_up("signs", f["signs"])
    return Groups(codes, _odd_scales(f["d"], unpack(f["scales"], 4), 1 / 8))


def _iq3_xxs(f: Fields, look_up: LookUp) -> Groups:
    signs, scales = _signs_and_scales(f["words"], look_up)
    return Groups(look_up("IQ3_XXS", f["points"]) * signs, _odd_scales(f["d"], scales, 1 / 4))


def _iq3_s(f: Fields, look_up: LookUp) -> Groups:
    points = _points(f["low"], unpack(f["high"], 1))
    codes = look_up("IQ3_S", points) * look_up("signs", f["signs"])
    return Groups(codes, _odd_scales(f["d"], unpack(f["scales"], 4)))


def _nudged(codes: Tensor, down: Tensor) -> Tensor:
    """IQ1's grid holds -1, 0 and 1. One bit moves a run of those up or down by an eighth."""
    nudge = 0.125 - 0.25 * down.float()
    return (runs_of(codes, codes.shape[-1] // down.shape[-1]) + nudge.unsqueeze(-1)).flatten(-2)


def _iq1_s(f: Fields, look_up: LookUp) -> Groups:
    words = f["words"]  # per 32 weights: 3 high bits for each of 4 points, 3 of scale, 1 of nudge
    codes = look_up("IQ1_S", _points(f["low"], unpack(words, 3, count=4)))
    return Groups(_nudged(codes, words < 0), _odd_scales(f["d"], (words >> 12) & 7))


def _iq1_m(f: Fields, look_up: LookUp) -> Groups:
    nibbles = unpack(f["high"], 4)  # per point: 3 high bits, then its nudge
    codes = look_up("IQ1_S", _points(f["low"], nibbles & 7))
    words = f["words"]  # each: four scales of 3 bits, then a nibble of the float16 `d`
    tops = runs_of(((words >> 12) & 15).to(_U8), 2)
    d = (tops[..., 0] | (tops[..., 1] << 4)).contiguous().view(torch.float16)
    return Groups(_nudged(codes, nibbles >> 3), _odd_scales(d, unpack(words, 3, count=4)))


def _q1_0(f: Fields, _: LookUp) -> Groups:
    return Groups(centred(2 * unpack(f["codes"], 1), 1), f["d"].float())


def _q2_0(f: Fields, _: LookUp) -> Groups:
    return Groups(centred(unpack(f["codes"], 2), 1), f["d"].float())


def _tq2_0(f: Fields, _: LookUp) -> Groups:
    return Groups(centred(unpack(f["codes"], 2, span=32), 1), f["d"].float())


def _tq1_0(f: Fields, _: LookUp) -> Groups:
    """A byte is a fraction of 256, whose first digits in base 3 are codes."""
    digits = [
        ((f[run] * 3**place).to(_I16) * 3 >> 8) - 1
        for run, count in (("first", 5), ("second", 5), ("last", 4))
        for place in range(count)
    ]
    return Groups(torch.cat(digits, dim=-1), f["d"].float())


def _nvfp4(f: Fields, look_up: LookUp) -> Tensor:
    groups = Groups(look_up("MXFP4", unpack(f["codes"], 4)), look_up("e4m3", f["scales"] & 127))
    return groups.values().mul_(f["whole"])


def _affine(kind: Affine, f: Fields) -> Tensor:
    codes, scales = unpack(f["codes"], kind.bits).float(), f["scales"].float()
    if kind.offset == "B":
        return Groups(codes, scales, f["offsets"].float()).values()
    zeros = f["offsets"].unsqueeze(-1) if kind.offset else 1 << kind.bits - 1
    return Groups(runs_of(codes, kind.group).sub_(zeros).flatten(-2), scales).values()


BLOCK_TYPES = {
    "Q4_0": BlockType({"d": _HALF, "low": (_U8, 16)}, _q4_0),
    "Q4_1": BlockType({"d": _HALF, "min": _HALF, "low": (_U8, 16)}, _q4_1),
    "Q5_0": BlockType({"d": _HALF, "high": (_U8, 4), "low": (_U8, 16)}, _q5_0),
    "Q5_1": BlockType({"d": _HALF, "min": _HALF, "high": (_U8, 4), "low": (_U8, 16)}, _q5_1),
    "Q8_0": BlockType({"d": _HALF, "codes": (torch.int8, 32)}, _q8_0),
    "Q2_K": BlockType({"scales": (_U8, 16), "low": (_U8, 64), "d": _HALF, "d_min": _HALF}, _q2_k),
    "Q3_K": BlockType({"high": (_U8, 32), "low": (_U8, 64), **_Q3_SCALES, "d": _HALF}, _q3_k),
    "Q4_K": BlockType({**_SIX_BIT, "low": (_U8, 128)}, _q4_k),
    "Q5_K": BlockType({**_SIX_BIT, "high": (_U8, 32), "low": (_U8, 128)}, _q5_k),
    "Q6_K": BlockType(
        {"low": (_U8, 128), "high": (_U8, 64), "scales": (torch.int8, 16), "d": _HALF}, _q6_k
    ),
    "IQ4_NL": BlockType({"d": _HALF, "codes": (_U8, 16)}, _iq4_nl),
    "IQ4_XS": BlockType(
        {"d": _HALF, "scales_high": (_U8, 2), "scales_low": (_U8, 4), "codes": (_U8, 128)},
        _iq4_xs,
    ),
    "MXFP4": BlockType({"power": (_U8, 1), "codes": (_U8, 16)}, _mxfp4),
    "IQ1_S": BlockType({"d": _HALF, "low": (_U8, 32), "words": (_I16, 8)}, _iq1_s),
    "IQ1_M": BlockType({"low": (_U8, 32), "high": (_U8, 16), "words": (_I16, 4)}, _iq1_m),
    "IQ2_XXS": BlockType({"d": _HALF, "words": (_I32, 16)}, _iq2_xxs),
    "IQ2_XS": BlockType({"d": _HALF, "words": (_I16, 32), "scales": (_U8, 8)}, _iq2_xs),
    "IQ2_S": BlockType(
        {"d": _HALF, "low": (_U8, 32), "signs": (_U8, 32), "high": (_U8, 8), "scales": (_U8, 8)},
        _iq2_s,
    ),
    "IQ3_XXS": BlockType({"d": _HALF, "points": (_U8, 64), "words": (_I32, 8)}, _iq3_xxs),
    "IQ3_S": BlockType(
        {"d": _HALF, "low": (_U8, 64), "high": (_U8, 8), "signs": (_U8, 32), "scales": (_U8, 4)},
        _iq3_s,
    ),
    "Q1_0": BlockType({"d": _HALF, "codes": (_U8, 16)}, _q1_0),
    "Q2_0": BlockType({"d": _HALF, "codes": (_U8, 16)}, _q2_0),
    "TQ1_0": BlockType(
        {"first": (_U8, 32), "second": (_U8, 16), "last": (_U8, 4), "d": _HALF}, _tq1_0
    ),
    "TQ2_0": BlockType({"codes": (_U8, 64), "d": _HALF}, _tq2_0),
}


def block_layout(stored: StoredMatrix) -> tuple[int, Layout]:
    """The blocks in a row, and the fields of each. A row of any other kind is one block."""
    kind, columns = stored.type, stored.columns
    if kind not in WEIGHT_TYPES:
        raise InputError(f"{stored.name} has the unsupported type {kind}")
    blocks, rest = divmod(columns, BLOCKS[kind].columns)
    if rest:
        raise InputError(
            f"{stored.name} has {columns} columns, "
            f"but {kind} needs a multiple of {BLOCKS[kind].columns}"
        )
    if kind in BLOCK_TYPES:
        return blocks, BLOCK_TYPES[kind].layout
    if kind in _FLOAT_DTYPES:
        return 1, {"floats": (_FLOAT_DTYPES[kind], columns)}
    if kind == "NVFP4_S":
        return 1, {
            "codes": (_U8, columns // 2),
            "scales": (_U8, columns // 16),
            "whole": (torch.float32, 1),
        }
    bits, _, scale, offset = AFFINE_TYPES[kind]
    layout = {"codes": (_U8, columns * bits // 8), "scales": (_FLOAT_DTYPES[scale], blocks)}
    if offset:
        layout["offsets"] = _U8 if offset == "Z" else _FLOAT_DTYPES[scale], blocks
    return 1, layout


def bytes_for(parts: Parts) -> int:
    sizes = (dtype.itemsize * math.prod(shape) for dtype, shape in parts.values())
    return sum(size + -size % MATRIX_ALIGNMENT for size in sizes)


def place(parts: Parts, device: torch.device, memory: Tensor | None) -> Fields:
    """Empty tensors: end to end in `memory`, or else on their own."""
    tensors = {}
    for name, (dtype, shape) in parts.items():
        if memory is None:
            tensors[name] = torch.empty(shape, dtype=dtype, device=device)
        else:
            tensors[name] = memory[: dtype.itemsize * math.prod(shape)].view(dtype).view(shape)
            memory = memory[bytes_for({name: (dtype, shape)}) :]
    return tensors


def parts_of(stored: StoredMatrix) -> Parts:
    blocks, layout = block_layout(stored)
    return {name: (dtype, (stored.rows, blocks, n)) for name, (dtype, n) in layout.items()}


class TorchMatrix:
    """A weight of any type, in `memory` if that is given. Once filled, it equals gguf-py's values.

    Each field of its blocks is a tensor of its own, and so aligned: `[rows, blocks, length]`.
    """

    def __init__(
        self, stored: StoredMatrix, device: torch.device, look_up: LookUp, memory: Tensor | None
    ) -> None:
        self.rows, self.columns = stored.rows, stored.columns
        self._stored, self._device, self._look_up = stored, device, look_up
        slab_weights = CPU_SLAB_WEIGHTS if device.type == "cpu" else GPU_SLAB_WEIGHTS
        self._slab_rows = max(slab_weights // self.columns, 1)
        self._fields = place(parts_of(stored), device, memory)

    def fill(self, first: int, rows: Bytes) -> None:
        blocks, layout = block_layout(self._stored)
        data, offset = rows.reshape(len(rows), blocks, -1), 0
        for name, (dtype, length) in layout.items():
            end = offset + dtype.itemsize * length
            piece = to_device(data[..., offset:end], self._device).view(dtype)
            self._fields[name][first : first + len(rows)] = piece
            offset = end

    def take(self, index: Tensor) -> Tensor:
        """float32 `[len(index), columns]`."""
        return self._expand({name: f.index_select(0, index) for name, f in self._fields.items()})

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ W.T`, in a new tensor."""
        y = x.new_empty((x.shape[0], self.rows))
        for start in range(0, self.rows, self._slab_rows):
            rows = slice(start, start + self._slab_rows)
            y[:, rows] = x @ self._expand({name: f[rows] for name, f in self._fields.items()}).T
        return y

    def _expand(self, fields: Fields) -> Tensor:
        if self._stored.type in _FLOAT_DTYPES:
            return fields["floats"].float().flatten(1)
        if self._stored.type == "NVFP4_S":
            return _nvfp4(fields, self._look_up).flatten(1)
        if affine := AFFINE_TYPES.get(self._stored.type):
            return _affine(affine, fields).flatten(1)
        return BLOCK_TYPES[self._stored.type].decode(fields, self._look_up).values().flatten(1)
