"""Safetensors stored as FP8 or MXFP4 with scales, and the refusal of other schemes.

FP8 weights are scaled and quantised again, by default to Q8_0, which is 6% larger than the file and
adds little to FP8's own error. Scales for activations and for the cache are not used.
MXFP4, whose codes and scales are stored apart, is read as GGUF's blocks.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels.interface import Bytes, Floats

from .settings import Settings
from .tensor import Tensor

# These serve engines that also round activations or the cache to FP8, which this one does not.
_ACTIVATION_SCALES = (
    *(".input_scale", ".input_scale_ub", ".activation_scale", "_proj_activation_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", ".output_scale"),
)
_SCALE_ENDINGS = ("_scale_inv", "_scale")  # both multiply, despite the first one's name
_FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_MXFP4_BLOCK = np.dtype([("scale", "u1"), ("codes", "V16")])
_LOW_HALVES = np.uint64(0x0F0F0F0F0F0F0F0F)


@dataclass(frozen=True)
class Fp8:
    """A model's FP8 scheme, which pairs each stored weight with its scales."""

    active: bool = False
    block: tuple[int, int] | None = None  # the rows and columns that share a scale
    scales: Mapping[str, str] = field(default_factory=dict)  # weight -> scale, by stored names

    def with_scales(self, names: Collection[str]) -> "Fp8":
        pairs = ((name, name + ending) for name in names for ending in _SCALE_ENDINGS)
        return replace(self, scales={a: b for a, b in pairs if self.active and b in names})

    def weights_among(self, names: Collection[str]) -> list[str]:
        """The names that are not those of scales."""
        scales, endings = set(self.scales.values()), _ACTIVATION_SCALES if self.active else ()
        return [name for name in names if name not in scales and not name.endswith(endings)]


def read_scheme(settings: Settings, also: Collection[str]) -> Fp8:
    """config.json's quantisation. `also` names the schemes that the family reads by itself."""
    scheme = settings.get("quantization_config") or settings.get("quantization")
    if not scheme:
        return Fp8()
    scheme = scheme if isinstance(scheme, dict) else {}
    method = str(scheme.get("quant_method", "mlx" if "group_size" in scheme else "unnamed"))
    if method in also:
        return Fp8()
    if method in ("fp8", "fbgemm_fp8"):
        return Fp8(True, _block(settings, scheme.get("weight_block_size")))
    if method == "modelopt":
        if scheme.get("quant_algo") == "FP8":
            return Fp8(True)
        method += f", {scheme.get('quant_algo')}"
    if method == "compressed-tensors":
        groups = scheme.get("config_groups")
        kinds = [_entry(g, "weights") for g in groups.values()] if isinstance(groups, dict) else []
        found = {f"{_entry(kind, 'type')}{_entry(kind, 'num_bits')}" for kind in kinds if kind}
        blocks = [_entry(kind, "block_structure") for kind in kinds]
        if scheme.get("transform_config"):
            found.add("transforms")
        if _entry(scheme.get("sparsity_config"), "format") not in (None, "dense"):
            found.add("sparse")
        if found == {"float8"} and all(block == blocks[0] for block in blocks):
            return Fp8(True, _block(settings, blocks[0]))
        method += f", {' and '.join(sorted(found))}"
    raise settings.unsupported(
        f"a quantization_config ({method:.80})", "Use its float or FP8 weights, or a GGUF of it."
    )


def _entry(values: object, key: str) -> Any:
    return values.get(key) if isinstance(values, dict) else None


def _block(settings: Settings, size: object) -> tuple[int, int] | None:
    match size:
        case None:
            return None
        case [int(rows), int(columns)] if 0 < min(rows, columns) <= max(rows, columns) < 2**31:
            return rows, columns
    raise settings.unsupported(f"FP8 blocks of size {size!r:.40}")


def from_fp8(weight: Tensor, scale: Tensor | None, scheme: Fp8) -> Tensor:
    """An FP8 tensor as the floats that it stands for, and any other as it is."""
    if weight.type not in _FP8_TYPES:
        if scale:
            raise InputError(f"{weight.label} has an FP8 scale, but is {weight.type:.20}.")
        return weight
    if scheme.active and not scale:
        raise InputError(f"{weight.label} is FP8, but has no scale. Download the model again.")
    if not scale:  # a plain cast
        return _widened(weight, lambda start, stop: 1.0)
    if len(weight.shape) < 2 or not math.prod(weight.shape):
        raise weight.misshapen("a matrix")
    *lead, rows, columns = weight.shape
    matrices, count = math.prod(lead), math.prod(scale.shape)
    # By block, by tensor, by row, or by groups within a row.
    group = columns // max(scale.shape[-1], 1) or 1
    for height, width in scheme.block or (rows, columns), (rows, columns), (1, columns), (1, group):
        grid = -(-rows // height), -(-columns // width)
        if count == matrices * math.prod(grid) and (1 in grid or scale.shape[-2:] == grid):
            break
    else:
        raise scale.misshapen(f"scales for {list(weight.shape)}")

    @lru_cache(1)
    def table() -> Floats:
        if scale.type in ("F8_E8M0", "U8"):  # bare exponents
            values = np.exp2(scale.read(0, scale.height).astype(np.float32) - 127)
            return np.asarray(values, np.float32).reshape(matrices, *grid)
        return scale.floats().reshape(matrices, *grid)

    def scales(start: int, stop: int) -> Floats:
        matrix, row = np.divmod(np.arange(start, stop), rows)
        chosen: Floats = table()[matrix, row // height]
        return chosen if grid[1] == 1 else chosen.repeat(width, axis=1)[:, :columns]

    return _widened(weight, scales)


def _widened(weight: Tensor, scales: Callable[[int, int], Floats | float]) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        values = _values(weight.type).take(weight.read(start, stop))
        values *= scales(start, stop)
        return values.view(np.uint8)

    return replace(weight, type="F32", read=read, widened=True)


@cache
def _values(kind: str) -> Floats:
    """What each of the 256 codes stands for."""
    codes = np.arange(256, dtype=np.uint16)
    if kind == "F8_E5M2":  # the upper byte of a float16
        halves = np.where(codes & 127 > 124, 126, codes).astype(np.uint16) << 8  # one quiet NaN
        return halves.view(np.float16).astype(np.float32)
    # As a float16 with one more exponent bit, whose bias is greater by 8.
    values = ((codes & 128) << 8 | (codes & 127) << 7).view(np.float16).astype(np.float32) * 256
    return np.where(codes & 127 == 127, np.float32("nan"), values)


def from_mxfp4(codes: Tensor, scales: Tensor, rows: range | None = None, of: int = 0) -> Tensor:
    """From `[..., blocks, 16]` and `[..., blocks]` bytes; perhaps only some `rows` out of `of`."""
    for part in codes, scales:
        if part.type != "U8":
            raise InputError(f"{part.label} is {part.type:.20}, but MXFP4 is stored as U8.")
    if codes.shape != (*scales.shape, 16):
        raise codes.misshapen([*scales.shape, 16])
    blocks, read_codes = scales.shape[-1], codes.read

    def read_rows(start: int, stop: int) -> Bytes:
        return read_codes(start * blocks, stop * blocks).reshape(stop - start, -1)

    codes = replace(codes, shape=(*scales.shape[:-1], 16 * blocks), read=read_rows)
    if rows is not None:
        codes, scales = codes.rows(rows, of), scales.rows(rows, of)

    def read(start: int, stop: int) -> Bytes:
        out = np.empty((stop - start) * blocks, _MXFP4_BLOCK)
        out["scale"] = scales.read(start, stop).ravel()
        out["codes"] = _in_gguf_order(codes.read(start, stop)).view("V16")
        return out.view(np.uint8).reshape(stop - start, -1)

    return Tensor(codes.label, "MXFP4", (*scales.shape[:-1], 32 * blocks), read)


def _in_gguf_order(codes: Bytes) -> Bytes:
    """A block's byte i goes from holding codes 2i and 2i + 1 to holding i and i + 16."""
    first, second = np.ravel(codes).view(np.uint64).reshape(-1, 2).T
    out = np.empty(codes.size, np.uint8)
    out[0::2] = (first & _LOW_HALVES | (second & _LOW_HALVES) << np.uint64(4)).view(np.uint8)
    out[1::2] = (first >> np.uint64(4) & _LOW_HALVES | second & ~_LOW_HALVES).view(np.uint8)
    return out
