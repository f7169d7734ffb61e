"""Moves a checkpoint's tensors into a backend, quantising them on the way if asked."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from gguf import GGMLQuantizationType, quants

from pipeline.kernels.interface import FLOAT_TYPES, Array, Bytes, Matrix, Norm, Ops, StoredMatrix
from pipeline.system import watchdog

from .checkpoint import Checkpoint
from .files.tensor import Tensor, row_bytes

log = logging.getLogger(__name__)


class Loader:
    """Loads a checkpoint's tensors into `ops`. `check` runs before each matrix, and may raise."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        quant: str | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.ops = ops
        self.bytes = 0  # the stored size of the matrices in memory
        self.held: dict[str, Matrix] = {}  # by name, without the routed experts
        self._quant = quant
        self._divert: Callable[[StoredMatrix], Matrix | None] = lambda stored: None
        self.check = check
        self._warned = False
        if checkpoint.is_fp8:
            log.info("FP8 weights are held as %s", (quant or "q8_0").upper())

    def stored(self, name: str, rows: int, columns: int, sensitive: bool = False) -> StoredMatrix:
        """A matrix in the type that it will have in memory. Nothing is read or counted yet.

        A sensitive matrix keeps 8 bits under any --quant.
        """
        self.check()
        watchdog.advance()  # a step loads the experts of a peer that it has lost
        stored = self.checkpoint.matrix(name, rows, columns)
        kind = loaded_type(self.checkpoint.tensor(name), self._quant, sensitive)
        if kind != stored.type:
            stored = _converted(stored, kind)
        elif self._quant and not self._warned:
            self._warned = True
            log.warning(
                "--quant takes float weights with a multiple of 32 columns, so %s (%s, %d columns) "
                "and any like it stay as stored",
                *(name, stored.type, columns),
            )
        return stored

    def matrix(
        self, name: str, rows: int, columns: int, sensitive: bool = False, exact: bool = False
    ) -> Matrix:
        """An exact matrix is never quantised here."""
        if exact:
            stored = self.checkpoint.matrix(name, rows, columns)
        else:
            stored = self.stored(name, rows, columns, sensitive)
        if (view := self._divert(stored)) is not None:
            return view
        self.bytes += rows * row_bytes(stored.type, columns)
        if name not in self.held:
            self.held[name] = self.ops.matrix(stored)
        return self.held[name]

    @contextmanager
    def diverted(self, to: Callable[[StoredMatrix], Matrix | None]) -> Iterator[None]:
        """A context in which `matrix` returns what `to` gives, if anything, and loads nothing."""
        before, self._divert = self._divert, to
        try:
            yield
        finally:
            self._divert = before

    def array(self, name: str) -> Array:
        """A small tensor of any rank, as floats."""
        return self.ops.upload(self.checkpoint.floats(name))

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
        return self.ops.upload(np.concatenate(parts))


def loaded_type(tensor: Tensor, quant: str | None, sensitive: bool = False) -> str:
    """The type that a matrix has in memory."""
    if tensor.type not in FLOAT_TYPES or not (quant or tensor.widened):
        return tensor.type
    if tensor.shape[-1] % 32:
        return "BF16" if tensor.widened else tensor.type
    return quant.upper() if quant and not sensitive else "Q8_0"


def _converted(stored: StoredMatrix, kind: str) -> StoredMatrix:
    def read(start: int, stop: int) -> Bytes:
        values = quants.dequantize(stored.read(start, stop), GGMLQuantizationType[stored.type])
        return quants.quantize(values, GGMLQuantizationType[kind])

    return replace(stored, type=kind, read=read)
