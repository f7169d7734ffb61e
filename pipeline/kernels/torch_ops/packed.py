"""Four-bit weights on torch's packed int4 product, which never expands them in memory.

That product computes `(code - 8) * scale + zero` over groups of 32 columns. The codes are kept
exactly; scales, zeros, activations and results are bfloat16, the only type that CUDA's takes.
The int8 product is not used: it has one scale a row, and no GGUF type does.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline.kernels.interface import Bytes, StoredMatrix
from pipeline.kernels.torch_ops.blocks import Groups, LookUp, runs_of, unpack
from pipeline.kernels.torch_ops.devices import to_device, to_host
from pipeline.kernels.torch_ops.matrices import (
    BLOCK_TYPES,
    PIECE_WEIGHTS,
    Parts,
    PlainMatrix,
    block_layout,
    place,
    row_ranges,
    split_fields,
)

log = logging.getLogger(__name__)

_LOWEST_CODE = {"Q4_0": -8, "Q4_1": 0, "Q4_K": 0}  # the types that fit
_GROUP = 32
# Packing interleaves 8 rows on CUDA, none on MPS and up to 64 on CPUs. So tiles of 64 rows
# can be packed apart and laid end to end.
TILE_ROWS = 64
_TOLERANCE = 0.02  # bfloat16 is off by about 0.003 of the norm, and a wrong layout by about 1


class Int4Kernel(NamedTuple):
    pack: Callable[[Tensor], Tensor]  # uint8 codes [rows, columns] -> the device's own layout
    multiply: Callable[[Tensor, Tensor, Tensor], Tensor]  # x, packed, [groups, rows, 2] -> y


def _pack_for_gpu(codes: Tensor) -> Tensor:
    # CUDA and MPS take two codes a byte, the even column on top, and a count of 16-column
    # tiles to interleave that must divide the width.
    tiles = next(n for n in (8, 4, 2) if codes.shape[1] % (16 * n) == 0)
    pairs = (codes[:, 0::2] << 4) | codes[:, 1::2]
    return torch._convert_weight_to_int4pack(pairs.contiguous(), tiles)


GPU_KERNEL = Int4Kernel(
    _pack_for_gpu, lambda x, packed, scales: torch._weight_int4pack_mm(x, packed, _GROUP, scales)
)
# Never a default, since the CPU is the exact reference. It lets tests run this file anywhere.
CPU_KERNEL = Int4Kernel(
    lambda codes: torch._convert_weight_to_int4pack_for_cpu(codes.int(), 2),
    lambda x, packed, scales: torch._weight_int4pack_mm_for_cpu(x, packed, _GROUP, scales),
)


def kernel_for(device: torch.device) -> Int4Kernel | None:
    if device.type == "cpu":
        return None
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        log.warning(
            "%s is below compute capability 8.0, which torch's packed 4-bit product needs; "
            "dequantising weights for each product instead",
            device,
        )
        return None
    return GPU_KERNEL


class Packer:
    """Decides which matrices to pack on one device, and knows where packing puts each code."""

    def __init__(self, kernel: Int4Kernel, device: torch.device, look_up: LookUp) -> None:
        self.kernel, self.device, self.look_up = kernel, device, look_up
        self._verdicts: dict[tuple[str, int], bool] = {}
        self._places: dict[int, Tensor] = {}
        self._tiles: dict[int, tuple[torch.dtype, torch.Size]] = {}  # packed, by columns

    def accepts(self, stored: StoredMatrix) -> bool:
        """Whether the type fits, and this device gets it right at this width.

        These ops are private to torch, and their conventions and limits change between releases.
        """
        if stored.type not in _LOWEST_CODE:
            return False
        key = (stored.type, stored.columns)
        if key not in self._verdicts:
            fault = self._fault(_random_like(stored))
            if fault:
                log.warning(
                    "torch's packed 4-bit product failed its check on %s for %s with %d columns "
                    "(%s); dequantising those weights for each product instead",
                    *(self.device, *key, fault),
                )
            self._verdicts[key] = fault is None
        return self._verdicts[key]

    def parts(self, stored: StoredMatrix) -> Parts:
        columns, tiles = stored.columns, -(-stored.rows // TILE_ROWS)
        if columns not in self._tiles:
            codes = torch.zeros((TILE_ROWS, columns), dtype=torch.uint8, device=self.device)
            tile = self.kernel.pack(codes)
            self._tiles[columns] = tile.dtype, tile.shape
        dtype, (steps, *rest) = self._tiles[columns]
        return {
            "scales": (torch.bfloat16, (columns // _GROUP, tiles * TILE_ROWS, 2)),
            "packed": (dtype, (tiles * steps, *rest)),
        }

    def places(self, columns: int) -> Tensor:
        """`[TILE_ROWS, columns]`: which nibble of a packed tile holds each code.

        Packing only moves nibbles, so packing each hex digit of the codes' own positions shows
        the layout, whatever the device.
        """
        if columns not in self._places:
            count = TILE_ROWS * columns
            positions = torch.arange(count, dtype=torch.int32, device=self.device)
            sources = torch.zeros_like(positions)
            for shift in range(0, count.bit_length(), 4):
                digits = ((positions >> shift) & 15).to(torch.uint8).view(TILE_ROWS, columns)
                sources |= unpack(_as_bytes(self.kernel.pack(digits)), 4).int() << shift
            self._places[columns] = sources.argsort().int().view(TILE_ROWS, columns)
        return self._places[columns]

    def _fault(self, probe: StoredMatrix) -> str | None:
        plain = PlainMatrix(probe, self.device, self.look_up)
        index = torch.arange(probe.rows, device=self.device)
        inputs = np.random.default_rng(0).standard_normal((19, probe.columns), dtype=np.float32)
        x = to_device(inputs, self.device)
        try:
            packed = PackedMatrix(probe, self)
            found = [packed.multiply(x[:1]), packed.multiply(x), packed.take(index)]
            results = [to_host(result) for result in found]
        except (AttributeError, RuntimeError, TypeError) as error:  # missing, refused or changed
            return f"{type(error).__name__}: {error}".splitlines()[0]
        wanted = [plain.multiply(x[:1]), plain.multiply(x), plain.take(index)]
        for result, exact in zip(results, map(to_host, wanted), strict=True):
            share = np.linalg.norm(result - exact) / np.linalg.norm(exact)
            if not share <= _TOLERANCE:  # NaN fails too
                return f"its results are off by {share:.0%}"
        return None


class PackedMatrix:
    """A Q4_0, Q4_1 or Q4_K weight at 5 bits a value, its rows padded to whole tiles.

    Given `memory`, it lies there and is yet to be filled.
    """

    def __init__(self, stored: StoredMatrix, packer: Packer, memory: Tensor | None = None) -> None:
        self.rows, self.columns = stored.rows, stored.columns
        self._stored, self._packer = stored, packer
        self._scales, self._packed = place(packer.parts(stored), packer.device, memory).values()
        if memory is None:
            for start, stop in row_ranges(self.rows, self.columns, PIECE_WEIGHTS, TILE_ROWS):
                self.fill(start, stored.read(start, stop))

    def fill(self, first: int, rows: Bytes) -> None:
        """`first` starts a tile."""
        packer, kind = self._packer, self._stored.type
        fields = split_fields(self._stored, rows, packer.device)
        groups = BLOCK_TYPES[kind].decode(fields, packer.look_up)
        codes, scales = _recentred(groups, _LOWEST_CODE[kind])
        padding = -len(rows) % TILE_ROWS
        stop = first + len(rows) + padding
        self._scales[:, first:stop] = pad(scales.transpose(0, 1), (0, 0, 0, padding))
        piece = packer.kernel.pack(pad(codes, (0, 0, 0, padding)))
        unit = (stop - first) // len(piece)  # rows to each step of the packed first axis
        self._packed[first // unit : stop // unit] = piece

    def take(self, index: Tensor) -> Tensor:
        """float32 `[len(index), columns]`, as the product sees them."""
        places = self._packer.places(self.columns).index_select(0, index % TILE_ROWS)
        tiles = _as_bytes(self._packed).view(-1, TILE_ROWS * self.columns // 2)
        pairs = tiles[(index // TILE_ROWS).unsqueeze(1), (places >> 1).long()]
        codes = torch.where((places & 1) == 1, pairs >> 4, pairs & 15)
        scales, zeros = self._scales.index_select(1, index).transpose(0, 1).float().unbind(-1)
        return Groups(codes.float() - 8, scales, zeros).values()

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ W.T`, in a new tensor."""
        if len(x) == 0:  # a GPU kernel cannot be launched on an empty grid
            return x.new_empty((0, self.rows))
        y = self._packer.kernel.multiply(x.bfloat16().contiguous(), self._packed, self._scales)
        return y[:, : self.rows].float()


def _recentred(groups: Groups, lowest: int) -> tuple[Tensor, Tensor]:
    """Codes from 0 to 15, `[rows, columns]`, and each group's scale and zero."""
    zeros = groups.scales * (lowest + 8)  # the weight that code 8 stands for
    if groups.offsets is not None:
        zeros = zeros + groups.offsets
    codes = (groups.codes - lowest).to(torch.uint8).flatten(1)
    return codes, runs_of(torch.stack([groups.scales, zeros], dim=-1).flatten(1), 2)


def _as_bytes(packed: Tensor) -> Tensor:
    return packed.flatten().view(torch.uint8)


def _random_like(stored: StoredMatrix) -> StoredMatrix:
    """Two tiles and a bit of random blocks. Real weights might be zeros, which prove nothing."""
    rng = np.random.default_rng(0)
    rows = 2 * TILE_ROWS + 3
    blocks, layout = block_layout(stored)
    fields = [
        rng.uniform(-0.01, 0.01, (rows, blocks, length)).astype(np.float16).view(np.uint8)
        if dtype == torch.float16
        else rng.integers(0, 256, (rows, blocks, length), dtype=np.uint8)
        for dtype, length in layout.values()
    ]
    data = np.concatenate(fields, axis=-1).reshape(rows, -1)
    return StoredMatrix(stored.name, stored.type, rows, stored.columns, lambda a, b: data[a:b])
