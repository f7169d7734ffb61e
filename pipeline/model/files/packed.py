"""A weight from its stored pieces: codes, scales, zero points and so on.

Integers and 4-bit floats become a type of block_types.py. Their bits only move, so nothing is
rounded again. The methods lay integers out in 32-bit words, the lowest bits first:

    MLX                   codes [rows, words]      scales and biases [rows, groups]
    compressed-tensors    codes [rows, words]      scales [rows, groups]; zeros [words, groups]
    GPTQ                  codes [words, rows]      scales [groups, rows]; zeros [groups, words]
    AWQ                   codes [columns, words]   as GPTQ, but a word has its even rows first
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError
from pipeline.kernels.block_types import AFFINE_BITS, AFFINE_GROUPS, BLOCKS, FLOAT_TYPES, Affine
from pipeline.kernels.interface import Bytes

from .dequantise import unpacked
from .quantised import FP8_TYPES, from_fp8, mxfp4_of_rows
from .scheme import ASYMMETRIC, REORDERED, Scheme
from .tensor import LatestMatrix, Tensor, transposed_array

Read: TypeAlias = Callable[[int, int], Bytes]


class Sides(NamedTuple):
    """The pieces beside a weight's codes."""

    scales: Tensor | None = None
    zeros: Tensor | None = None
    biases: Tensor | None = None
    factor: Tensor | None = None  # of a whole matrix
    divisor: Tensor | None = None
    groups: Tensor | None = None  # the group of each column
    spare_bias: Tensor | None = None


_ROLES = {  # by the ending of a stored name; the first that fits
    "_global_scale": "divisor",
    **dict.fromkeys(("_scale", "_scale_inv", ".scales", ".scale"), "scales"),  # all multiply
    **dict.fromkeys(("_zero_point", ".qzeros"), "zeros"),
    "_scale_2": "factor",
    ".biases": "biases",
    "g_idx": "groups",
    ".bias": "spare_bias",
}
_SLAB_WORDS = 1 << 16  # rearranged at a time, so that they stay in the cache
_WORDS = "I32", "U32"
_NOT_A_SCALE = 0x7F  # of E4M3: NaN, and above it the negative numbers


def role_of(side: str) -> str:
    return next((role for ending, role in _ROLES.items() if side.endswith(ending)), "")


def assembled(
    codes: Tensor, pieces: Mapping[str, Tensor], scheme: Scheme, bits: int, latest: LatestMatrix
) -> Tensor:
    """`pieces` has its sides by their stored names. Integers in words are taken to have `bits`."""
    roles = {role_of(name): piece for name, piece in pieces.items()}
    if len(roles) < len(pieces) or "" in roles:
        raise InputError(f"{codes.label} has scales that contradict each other.")
    sides = Sides(**roles)
    if codes.type == "NVFP4":
        return _from_gguf_nvfp4(codes, Sides(factor=_only(sides, "scales").scales))
    if codes.type in (*FP8_TYPES, *FLOAT_TYPES) or not pieces:
        return from_fp8(codes, _only(sides, "scales").scales, scheme)
    if not sides.scales:
        raise InputError(f"{codes.label} is quantised, but has no scales. Download it again.")
    if len(codes.shape) < 2 or not all(math.prod(one.shape) for one in (codes, *roles.values())):
        raise codes.misshapen("a matrix")
    if sides.scales.type not in FLOAT_TYPES:
        sides = _only(sides, "scales", "factor", "divisor")
        return _from_fp4(codes, roles["scales"], sides)
    if bits not in AFFINE_BITS:
        raise InputError(f"{codes.label} holds integers of a width that its config does not give.")
    if scheme.method in ("awq", "gptq", "gptq_v2"):
        sides = _only(sides, "scales", "zeros", "groups", "spare_bias")
        return _from_columns(codes, roles["scales"], sides, scheme.method, bits, latest)
    if scheme.method == "mlx" and not sides.biases:
        raise InputError(f"{codes.label} has scales, but no biases. Download it again.")
    if scheme.method == ASYMMETRIC and not sides.zeros:
        raise _no_zero_points(codes)
    sides = _only(sides, "scales", "groups", "biases" if scheme.method == "mlx" else "zeros")
    return _from_rows(codes, roles["scales"], sides, bits)


def _no_zero_points(codes: Tensor) -> InputError:
    return InputError(f"{codes.label} has scales, but no zero points. Download it again.")


def _only(sides: Sides, *roles: str) -> Sides:
    for role, piece in zip(Sides._fields, sides, strict=True):
        if piece and role not in roles:
            raise InputError(f"{piece.label} is not supported beside a weight of its type.")
    return sides


def _require(piece: Tensor, kinds: tuple[str, ...], shape: tuple[int, ...] | None = None) -> None:
    if piece.type not in kinds:
        raise InputError(f"{piece.label} is {piece.type:.20}, but should be {' or '.join(kinds)}.")
    if shape and piece.shape != shape:
        raise piece.misshapen(list(shape))


def _side_by_side(label: str, kind: str, shape: tuple[int, ...], *parts: Read) -> Tensor:
    return Tensor(label, kind, shape, lambda a, b: np.hstack([read(a, b) for read in parts]))


def _affine(
    shape: tuple[int, ...], bits: int, scales: Tensor, groups: int, offset: str
) -> tuple[Affine, Callable[[Bytes], Bytes]]:
    """The type, and what repeats a field for each of its groups: a stored group may be wider."""
    columns = shape[-1]
    stored = columns // groups
    group = max((size for size in AFFINE_GROUPS if stored % size == 0), default=0)
    # Sizes that are no power of two come of a last group that is cut short.
    if not (group and stored) or columns % groups or (groups > 1 and stored & stored - 1):
        raise InputError(
            f"{scales.label} gives {groups} scales to {columns} columns, which is not supported. "
            "A group must be the whole row or a power of two, and a multiple of 32."
        )

    def repeated(fields: Bytes) -> Bytes:
        if stored == group:
            return fields
        each = np.ascontiguousarray(fields).view(f"u{fields.shape[1] // groups}")
        return each.repeat(stored // group, axis=1).view(np.uint8)

    return Affine(bits, group, scales.type, offset), repeated


def _check_order(groups: Tensor | None, columns: int, count: int) -> None:
    if groups:
        _require(groups, _WORDS, (columns,))
        given = groups.read(0, 1).view("<i4").ravel()
        if (given != np.arange(columns) // (columns // count)).any() and (given != -1).any():
            raise InputError(
                f"{groups.label} shows {REORDERED}, which are not supported. "
                "Use another quantisation of the model."
            )


def _from_rows(codes: Tensor, scales: Tensor, sides: Sides, bits: int) -> Tensor:
    """MLX and compressed-tensors. The latter may also give each code a signed byte."""
    _require(codes, (*_WORDS, "I8"))
    is_signed, (*lead, rows, columns) = codes.type == "I8", codes.shape
    bits, columns = (8, columns) if is_signed else (bits, columns * 32 // bits)
    shape, zeros, biases = (*lead, rows, columns), sides.zeros, sides.biases
    scales, zeros = _for_each_row(scales, shape), zeros and _for_each_row(zeros, shape)
    groups = scales.shape[-1]
    _require(scales, FLOAT_TYPES, (*lead, rows, groups))
    offset = "B" if biases else "Z" if zeros else ""
    kind, repeated = _affine(shape, bits, scales, groups, offset)
    check_order = cache(partial(_check_order, sides.groups, columns, groups))

    def read_codes(start: int, stop: int) -> Bytes:
        check_order()
        return codes.read(start, stop) ^ np.uint8(128) if is_signed else codes.read(start, stop)

    fields: list[Read] = [scales.read]
    if biases:
        _require(biases, (scales.type,), scales.shape)
        fields.append(biases.read)
    elif zeros:
        fields.append(_zeros_by_row(zeros, scales.shape, bits))
    parts = [lambda a, b, read=read: repeated(read(a, b)) for read in fields]
    return _side_by_side(codes.label, kind.name, shape, read_codes, *parts)


def _for_each_row(field: Tensor, shape: tuple[int, ...]) -> Tensor:
    """One that may serve a whole tensor."""
    if len(field.shape) > 1 or field.shape != (1,):
        return field
    return replace(
        field, shape=(*shape[:-1], 1), read=lambda a, b: field.read(0, 1).repeat(b - a, 0)
    )


def _zeros_by_row(zeros: Tensor, shape: tuple[int, ...], bits: int) -> Read:
    """compressed-tensors packs them down the rows, and its early releases left them signed."""
    if zeros.type == "I8":
        _require(zeros, ("I8",), shape)
        return lambda start, stop: zeros.read(start, stop) + np.uint8(1 << bits - 1)
    (*lead, rows, groups), each = shape, 32 // bits
    _require(zeros, _WORDS, (*lead, -(-rows // each), groups))

    def read(start: int, stop: int) -> Bytes:
        matrix, row = np.divmod(np.arange(start, stop), rows)
        at = matrix * zeros.shape[-2] + row // each
        words = zeros.read(int(at[0]), int(at[-1]) + 1).view("<u4")[at - at[0]]
        return np.asarray(words >> (row % each * bits)[:, None] & (1 << bits) - 1, np.uint8)

    return read


def _from_columns(
    codes: Tensor, scales: Tensor, sides: Sides, method: str, bits: int, latest: LatestMatrix
) -> Tensor:
    """GPTQ and AWQ. A row is spread over all the codes, so the whole matrix is made at once."""
    each, is_awq, zeros = 32 // bits, method == "awq", sides.zeros
    if not zeros:
        raise _no_zero_points(codes)
    if len(scales.shape) != 2 or scales.shape[1] % each:
        raise scales.misshapen("[groups, rows]")
    (groups, rows), columns = scales.shape, codes.shape[0] * (1 if is_awq else each)
    _require(zeros, _WORDS, (groups, rows // each))
    _require(codes, _WORDS, (columns, rows // each) if is_awq else (columns // each, rows))
    kind, repeated = _affine((rows, columns), bits, scales, groups, "Z")

    def whole(piece: Tensor) -> Bytes:
        return piece.read(0, piece.height)

    def by_row(numbers: Bytes) -> Bytes:
        """From `[groups, rows]` in the order of their words."""
        if is_awq:
            numbers = numbers.reshape(groups, -1, 2, each // 2).swapaxes(2, 3).reshape(groups, rows)
        return transposed_array(numbers)

    def make() -> Bytes:
        _check_order(sides.groups, columns, groups)
        if sides.spare_bias and sides.spare_bias.floats().any():
            raise InputError(
                f"{sides.spare_bias.label} is not zero, but the config has no such bias."
            )
        words = whole(codes).view("<u4")
        turned = transposed_array(_as_in_gptq(words, bits) if is_awq else words).view(np.uint8)
        # GPTQ's first format takes 1 from each zero point. GPTQModel does that a word at a time.
        ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1) * (method == "gptq"))
        points = by_row(unpacked((whole(zeros).view("<u4") + ones).view(np.uint8), bits))
        sizes = transposed_array(whole(scales).view(f"u{BLOCKS[scales.type].bytes}")).view(np.uint8)
        return np.hstack([turned, repeated(sizes), repeated(points)])

    return Tensor(codes.label, kind.name, (rows, columns), lambda a, b: latest(make, make)[a:b])


def _as_in_gptq(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
    """AWQ's codes. The words of as many columns as a word has rows are a square to transpose."""
    each = 32 // bits
    squares = words.reshape(-1, each, words.shape[1])
    out = np.empty((len(squares), words.shape[1], each), np.uint32)
    for first in range(0, len(squares), step := max(_SLAB_WORDS // squares[0].size, 1)):
        lines = list(squares[first : first + step].swapaxes(0, 1).copy())
        for apart in (4, 2, 1)[bits // 8 :]:  # the corners of ever smaller squares change places
            shift = np.uint32(apart * bits)
            lower = np.uint32(0xFFFFFFFF // ((1 << apart * bits) + 1))
            for i in (i for i in range(each) if not i & apart):
                differing = (lines[i] >> shift ^ lines[i + apart]) & lower
                lines[i + apart] ^= differing
                lines[i] ^= differing << shift
        for row in range(each):
            out[first : first + step, :, row] = lines[row // 2 + row % 2 * each // 2]
    return out.reshape(len(squares), -1)


def _from_fp4(codes: Tensor, scales: Tensor, sides: Sides) -> Tensor:
    """NVFP4 has a scale for each 16 columns, and MXFP4 for each 32."""
    _require(codes, (*_WORDS, "U8", "I8"))
    *lead, columns = codes.shape
    columns *= 8 if codes.type in _WORDS else 2
    if columns % 32:
        raise InputError(f"{codes.label} has {columns} columns, but FP4 needs a multiple of 32.")
    if scales.type in ("U8", "F8_E8M0") and scales.shape == (*lead, columns // 32):
        _only(sides, "scales")
        return mxfp4_of_rows(codes, scales)
    _require(scales, ("F8_E4M3", "U8"), (*lead, columns // 16))
    if scales.type == "F8_E4M3" and not (sides.factor or sides.divisor):  # only MLX has none
        raise InputError(f"{codes.label} has no scale for the whole tensor. Download it again.")
    shape = (*lead, columns)

    def read_scales(start: int, stop: int) -> Bytes:
        return _checked_e4m3(scales.read(start, stop), scales)

    return _side_by_side(
        codes.label, "NVFP4_S", shape, codes.read, read_scales, _factors(sides, shape)
    )


def _from_gguf_nvfp4(weight: Tensor, sides: Sides) -> Tensor:
    """A block is 4 scales and then 4 runs of 8 bytes, whose byte i holds columns i and i + 8."""
    factors = _factors(sides, weight.shape)

    def read(start: int, stop: int) -> Bytes:
        blocks = weight.read(start, stop).view("<u4").reshape(stop - start, -1, 9)
        scales = _checked_e4m3(np.ascontiguousarray(blocks[..., 0]).view(np.uint8), weight)
        pairs = np.ascontiguousarray(blocks[..., 1:]).reshape(stop - start, -1).view("<u2")
        codes = np.empty((stop - start, pairs.shape[1] // 2), "<u4")
        for half in 0, 1:
            nibbles = pairs >> 4 * half & 0x0F0F
            codes[:, half::2] = (nibbles | nibbles >> 4).astype(np.uint8).view("<u4")
        return np.hstack([codes.view(np.uint8), scales, factors(start, stop)])

    return Tensor(weight.label, "NVFP4_S", weight.shape, read)


def _checked_e4m3(scales: Bytes, piece: Tensor) -> Bytes:
    if scales.max(initial=0) >= _NOT_A_SCALE:
        raise InputError(f"{piece.label} has a scale that is NaN or negative. Download it again.")
    return scales


def _factors(sides: Sides, shape: tuple[int, ...]) -> Read:
    """The float32 that multiplies each row: one for the tensor, or for each matrix of a stack."""
    if sides.factor and sides.divisor:
        raise InputError(f"{sides.factor.label} contradicts {sides.divisor.label}.")
    given, matrices = sides.factor or sides.divisor, math.prod(shape[:-2])
    if given:
        _require(given, FLOAT_TYPES)
        if math.prod(given.shape) not in (1, matrices):
            raise given.misshapen([matrices])

    @cache
    def table() -> Bytes:
        values = given.floats().ravel() if given else np.ones(1, np.float32)
        with np.errstate(divide="ignore"):
            values = np.reciprocal(values) if sides.divisor else values
        return np.resize(values.astype("<f4"), (matrices, 1)).view(np.uint8)

    return lambda start, stop: table()[np.arange(start, stop) // math.prod(shape[-2:-1])]
