"""Moves a checkpoint's tensors into a backend, quantising them on the way if asked."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from ..kernels.interface import FLOAT_TYPES, Array, Bytes, Matrix, Norm, Ops, StoredMatrix
from .checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Loader:
    """`checkpoint` into `ops`. `check` runs before each matrix, and may raise to end the load."""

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
        self.bytes = 0  # the stored size of the matrices so far
        self._quant = quant
        self._check = check
        self._warned = False

    def matrix(self, name: str, rows: int, columns: int, sensitive: bool = False) -> Matrix:
        """A sensitive matrix keeps 8 bits under any --quant."""
        self._check()
        stored = self.checkpoint.matrix(name, rows, columns)
        if self._quant and stored.type in FLOAT_TYPES and columns % 32 == 0:
            stored = _quantised(stored, "Q8_0" if sensitive else self._quant.upper())
        elif self._quant and not self._warned:
            self._warned = True
            log.warning(
                "--quant takes float weights with a multiple of 32 columns, so %s (%s, %d columns) "
                "and any like it stay as stored",
                *(name, stored.type, columns),
            )
        block_values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[stored.type]]
        self.bytes += rows * columns // block_values * block_bytes
        return self.ops.matrix(stored)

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


def _quantised(stored: StoredMatrix, kind: str) -> StoredMatrix:
    def read(start: int, stop: int) -> Bytes:
        values = quants.dequantize(stored.read(start, stop), GGMLQuantizationType[stored.type])
        return quants.quantize(values, GGMLQuantizationType[kind])

    return replace(stored, type=kind, read=read)
