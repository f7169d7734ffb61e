"""`pipeline-bench types`: how fast the CPU decodes a weight type, against the one most like it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np
from rich.console import RenderableType

from pipeline.kernels.block_types import BLOCKS
from pipeline.kernels.choose import cpu_ops
from pipeline.kernels.interface import Matrix, Ops
from pipeline.model.checkpoint import as_matrix

from .device.models import random_tensor
from .output import Progress, Report, table
from .params import TypesParams
from .ratios import Ratio, compare, in_turn

_SIDE = 4096
_NEAREST = {
    "NVFP4_S": "MXFP4",
    "INT4_G32_BF16": "Q4_0",
    "INT4_G128_BF16": "Q4_0",
    "INT4_G64_BF16_B": "Q4_K",
    "INT4_G128_F16_Z": "Q4_K",
    "INT8_G64_BF16_B": "Q8_0",
    "INT8_G128_F16_Z": "Q8_0",
    "Q1_0": "IQ1_S",
    "TQ1_0": "IQ1_M",
    "Q2_0": "Q2_K",
    "TQ2_0": "Q2_K",
}


@dataclass(frozen=True)
class TypeSpeed:
    """One type's products with one token, in stored bytes a second."""

    type: str
    nearest: str
    bytes_per_s: float
    nearest_bytes_per_s: float
    ratio: Ratio


@dataclass(frozen=True)
class TypesReport(Report):
    """The result of `pipeline-bench types`."""

    types: list[TypeSpeed]

    def parts(self) -> Iterator[RenderableType]:
        rows = [
            (
                *(one.type, f"{one.bytes_per_s / 1e9:.1f}"),
                *(one.nearest, f"{one.nearest_bytes_per_s / 1e9:.1f}", one.ratio.shown()),
            )
            for one in self.types
        ]
        yield table(("type", "GB/s", "nearest", "its GB/s", "ratio"), rows, ("type", "nearest"))


def measure_types(params: TypesParams, threads: int | None, progress: Progress) -> TypesReport:
    results = []
    for done, pair in enumerate(_NEAREST.items()):
        progress(" against ".join(pair), done, len(_NEAREST))
        ours, theirs = _time_pair(cpu_ops("native", threads), pair, params)
        results.append(TypeSpeed(*pair, median(ours), median(theirs), compare(ours, theirs)))
    return TypesReport(results)


def _time_pair(ops: Ops, kinds: tuple[str, str], params: TypesParams) -> list[list[float]]:
    """Each type's bytes a second in each run. The two take turns."""
    x = ops.upload(np.random.default_rng(0).standard_normal((1, _SIDE), np.float32))
    sizes = {kind: _SIDE * BLOCKS[kind].row_bytes(_SIDE) for kind in kinds}
    matrices: dict[str, list[Matrix]] = {}
    for kind in kinds:
        stored = as_matrix(kind, random_tensor(kind, kind, (_SIDE, _SIDE)))
        matrices[kind] = [ops.matrix(stored) for _ in range(0, params.weights, sizes[kind])]
    speeds: dict[str, list[float]] = {kind: [] for kind in kinds}
    for run in range(params.runs):
        for kind in in_turn(kinds, run):
            began = time.perf_counter()
            for matrix in matrices[kind]:
                ops.linear(x, (matrix,))
            speeds[kind].append(len(matrices[kind]) * sizes[kind] / (time.perf_counter() - began))
    return list(speeds.values())
