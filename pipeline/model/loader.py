"""Moves a checkpoint's tensors into a backend, quantising them on the way if asked."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np

from pipeline.kernels.block_types import FLOAT_TYPES
from pipeline.kernels.interface import Array, Floats, Matrix, Norm, Ops, StoredMatrix
from pipeline.placement import Assignment
from pipeline.system import watchdog

from .checkpoint import Checkpoint, as_matrix
from .config import PartConfig
from .files.tensor import Tensor, row_bytes
from .lora.adapters import DELTA, A, B, summed
from .lora.ops import Adapted, AdaptedOps
from .slices import Index, Slice, slice_of, slices_of

log = logging.getLogger(__name__)


class Loader:
    """Loads a checkpoint's tensors into `ops`. `check` runs before each matrix, and may raise.

    Callers name whole tensors. If `assignment` has a share, they get only that member's rows.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        quant: str | None = None,
        check: Callable[[], None] = lambda: None,
        assignment: Assignment | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self._added = checkpoint.adapters.tensors if checkpoint.adapters else {}
        self.ops = cast(Ops, AdaptedOps(ops)) if self._added else ops
        self.bytes = 0  # the stored size of the matrices in memory
        self.layers = 0  # how many it has loaded
        self.held: dict[str, Matrix] = {}  # by name, without the routed experts
        self._counted: set[str] = set()
        self.share = assignment.share if assignment else None
        self.output_cut = assignment.output_cut if assignment else None
        self.rows, self._entries = slices_of(checkpoint, assignment) if assignment else ({}, {})
        self.quant = quant
        self._divert: Callable[[StoredMatrix], Matrix | None] = lambda stored: None
        self.check = check
        self._warned = False
        if checkpoint.is_fp8:
            log.info("FP8 weights are held as %s", (quant or "q8_0").upper())

    def slice(self, part: PartConfig) -> Slice | None:
        return slice_of(part, self.config.hidden, self.share) if self.share else None

    def stored(self, name: str, rows: int, columns: int) -> StoredMatrix:
        """A matrix in the type that it will have in memory. Nothing is read or counted yet."""
        self.check()
        watchdog.advance()  # a step loads the experts of a peer that it has lost
        tensor = self._with_delta(
            name, self.checkpoint.loaded(name, self.quant, self.rows.get(name))
        )
        stored = as_matrix(name, tensor, None if name in self.rows else (rows, columns))
        if self.quant and not (tensor.is_converted or self._warned):
            self._warned = True
            log.warning(
                "--quant takes float weights with a multiple of 32 columns, so %s (%s, %d columns) "
                "and any like it stay as stored",
                *(name, stored.type, columns),
            )
        return stored

    def matrix(self, name: str, rows: int, columns: int, exact: bool = False) -> Matrix:
        """An exact matrix is never quantised here, nor cut."""
        if exact:
            tensor = self._with_delta(name, self.checkpoint.tensor(name))
            stored = as_matrix(name, tensor, (rows, columns))
        else:
            stored = self.stored(name, rows, columns)
        if (matrix := self._divert(stored)) is None:
            self._count(name, stored.rows * row_bytes(stored.type, columns))
            if name not in self.held:
                self.held[name] = self.ops.matrix(stored)
            matrix = self.held[name]
        if name + A not in self._added:
            return matrix
        a, b = self._added[name + A], self._added[name + B]
        a, b = a.fitted((a.height, columns)), self._own_rows(name, b.fitted((rows, a.height)))
        self._count(name + A, 4 * a.height * (columns + b.height))
        return Adapted(matrix, name, a, b)

    def factor_bytes(self, layer: int) -> int:
        """What adapters keep in memory beside a layer's matrices, even if those are streamed."""
        names = [name for name in self.config.layer_tensors(layer) if name + A in self._added]
        return self.checkpoint.adapters.size(names) if self.checkpoint.adapters else 0

    def other_rows(self, name: str, rows: Index) -> Matrix:
        """Rows of a matrix beside the member's own."""
        stored = as_matrix(name, self.checkpoint.loaded(name, self.quant, rows))
        self.bytes += stored.rows * row_bytes(stored.type, stored.columns)
        return self.ops.matrix(stored)

    def is_quantised(self, name: str) -> bool:
        """Whether a product with a member's rows of this matrix reads only its rounded input."""
        if name + A in self._added or name + DELTA in self._added:
            return False
        return self.checkpoint.loaded(name, self.quant, self.rows[name]).type not in FLOAT_TYPES

    @contextmanager
    def diverted(self, to: Callable[[StoredMatrix], Matrix | None]) -> Iterator[None]:
        """A context in which `matrix` returns what `to` gives, if anything, and loads nothing."""
        before, self._divert = self._divert, to
        try:
            yield
        finally:
            self._divert = before

    def floats(self, name: str) -> Floats:
        """A small tensor of any rank."""
        return self._own(name, self.checkpoint.floats(name))

    def array(self, name: str) -> Array:
        return self.ops.upload(self.floats(name))

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.ops.upload(self.checkpoint.vector(name, size)), self.config.norm_eps)

    def optional_norm(self, name: str, size: int) -> Norm | None:
        return self.norm(name, size) if self.checkpoint.has(name) else None

    def bias(self, sizes: dict[str, int]) -> Array | None:
        """The named biases end to end, with zeros for those absent; None if all are."""
        has, vector = self.checkpoint.has, self.checkpoint.vector
        if not any(map(has, sizes)):
            return None
        parts = [vector(n, size) if has(n) else np.zeros(size, "f4") for n, size in sizes.items()]
        return self.ops.upload(np.concatenate(list(map(self._own, sizes, parts))))

    def _count(self, name: str, size: int) -> None:
        if name not in self._counted:
            self._counted.add(name)
            self.bytes += size

    def _with_delta(self, name: str, tensor: Tensor) -> Tensor:
        if not (delta := self._added.get(name + DELTA)):
            return tensor
        return summed(tensor, self._own_rows(name, delta.reshaped((delta.height, delta.shape[-1]))))

    def _own_rows(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.rows(self.rows[name], tensor.height) if name in self.rows else tensor

    def _own(self, name: str, values: Floats) -> Floats:
        if name not in self._entries:
            return values
        return values.take(self._entries[name], -1 if name.endswith(".bias") else 0)
