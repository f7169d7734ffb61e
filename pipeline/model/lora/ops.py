"""A backend's ops for a model with adapters. The base's matrices stay as they are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from pipeline.kernels.interface import Array, Floats, Matrix, Mlp, Norm, Ops, StoredMatrix
from pipeline.model.files.tensor import Tensor


@dataclass(frozen=True)
class Adapted:
    """A matrix that acts as `base + b @ a`."""

    base: Matrix
    name: str
    a: Tensor
    b: Tensor


class AdaptedOps:
    """Adds `b @ (a @ x)` to each product with an Adapted matrix, and leaves all else to `ops`.

    That takes two more products for a whole stack: its A's lie end to end, and its B's along the
    diagonal of one matrix.
    """

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._factors: dict[tuple[str | int, ...], tuple[Matrix, Matrix]] = {}  # by stack

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def prepare(self, *stacks: Sequence[Matrix | StoredMatrix]) -> None:
        self._ops.prepare(*map(_bases, stacks))
        for stack in filter(_is_adapted, stacks):
            self._ops.prepare(*zip(self._factors_of(stack)))

    def linear(
        self,
        x: Array,
        matrices: tuple[Matrix, ...],
        norm: Norm | None = None,
        bias: Array | None = None,
        add_to: Array | None = None,
        scale: float = 1.0,
    ) -> Array:
        ops = self._ops
        if not _is_adapted(matrices):
            return ops.linear(x, matrices, norm, bias, add_to, scale)
        a, b = self._factors_of(matrices)
        y = ops.linear(x, _bases(matrices), norm, bias, scale=scale)
        y = ops.linear(ops.linear(x, (a,), norm), (b,), add_to=y, scale=scale)
        # Last, as in a group, which gathers y first.
        return y if add_to is None else ops.combine(add_to, y, "sum")

    def gated_mlp(
        self, x: Array, mlp: Mlp, norm: Norm | None, add_to: Array | None, scale: float = 1.0
    ) -> Array:
        if not _is_adapted((*mlp.first_matrices, mlp.down)):
            return self._ops.gated_mlp(x, mlp, norm, add_to, scale)
        return self.linear(self.gated(x, mlp, norm), (mlp.down,), None, None, add_to, scale)

    def gated(self, x: Array, mlp: Mlp, norm: Norm | None) -> Array:
        ops = self._ops
        if not _is_adapted(mlp.first_matrices):
            return ops.gated(x, mlp._replace(down=_bases([mlp.down])[0]), norm)
        y = self.linear(x, mlp.first_matrices, norm)
        if mlp.gate is None:
            return ops.combine(y, None, mlp.activation)
        width = y.shape[1] // 2
        gate, up = ops.columns(y, 0, width), ops.columns(y, width, 2 * width)
        return ops.combine(gate, up, mlp.activation)

    def _factors_of(self, stack: Sequence[Matrix]) -> tuple[Matrix, Matrix]:
        key = tuple([one.name if isinstance(one, Adapted) else one.rows for one in stack])
        if key not in self._factors:
            starts = list(accumulate((one.rows for one in _bases(stack)), initial=0))
            a = np.concatenate([one.a.floats() for one in stack if isinstance(one, Adapted)])
            b, column = np.zeros((starts[-1], len(a)), np.float32), 0
            for start, one in zip(starts, stack, strict=False):
                if isinstance(one, Adapted):
                    rows, rank = one.b.shape
                    b[start : start + rows, column : column + rank] = one.b.floats()
                    column += rank
            self._factors[key] = self._load(a), self._load(b)
        return self._factors[key]

    def _load(self, values: Floats) -> Matrix:
        data, (rows, columns) = values.view(np.uint8), values.shape
        return self._ops.matrix(StoredMatrix("lora", "F32", rows, columns, lambda a, b: data[a:b]))


def _is_adapted(stack: Sequence[Matrix]) -> bool:
    return any(isinstance(one, Adapted) for one in stack)


def _bases(stack: Sequence[Matrix]) -> tuple[Matrix, ...]:
    return tuple([one.base if isinstance(one, Adapted) else one for one in stack])
