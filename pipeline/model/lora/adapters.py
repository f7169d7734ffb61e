"""What a model's adapters add to its matrices, in one form whichever files they came from."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pipeline.errors import InputError
from pipeline.kernels.interface import Bytes
from pipeline.model.files.tensor import Tensor

# A matrix W acts as `W + B @ A`. One that no plain product multiplies acts as `W + DELTA`.
A, B, DELTA = ".lora_a", ".lora_b", ".delta"
_VALUES_AT_A_TIME = 1 << 20


@dataclass(frozen=True)
class Adapters:
    """All of a model's adapters together, as float32 tensors with the scales multiplied in.

    A tensor's name is that of its matrix, and then A, B or DELTA. Several adapters of one matrix
    are one of a higher rank.
    """

    tensors: Mapping[str, Tensor]  # on a worker that was sent them, only those of its layers
    digest: str  # of them all
    of_tower: str = ""  # one that also changes the vision tower, which is not done here

    def of(self, matrices: Iterable[str]) -> dict[str, Tensor]:
        """The tensors that go with these matrices."""
        names = (matrix + ending for matrix in matrices for ending in (A, B, DELTA))
        return {name: self.tensors[name] for name in names if name in self.tensors}

    def size(self, matrices: Iterable[str]) -> int:
        """About the bytes that they add to these matrices. In a stack, a B has zeros beside it."""
        tensors = self.of(matrices).items()
        return sum((4 + 4 * name.endswith(B)) * math.prod(one.shape) for name, one in tensors)


def digest_of(tensors: Mapping[str, Tensor]) -> str:
    """Of the values, whatever their files are called. It refuses any that are not finite."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.shape}".encode())
        step = max(_VALUES_AT_A_TIME // tensor.shape[-1], 1)
        for start in range(0, tensor.height, step):
            values = tensor.read_floats(start, min(start + step, tensor.height))
            if not np.isfinite(values).all():
                raise InputError(f"--lora: {tensor.label} holds a NaN or an infinity.")
            digest.update(values.tobytes())
    return digest.hexdigest()


def adapted_hash(base: str, adapters: str) -> str:
    """A model's hash, from that of its base and the digest of its adapters."""
    return hashlib.sha256(f"{base} with {adapters}".encode()).hexdigest()


def summed(first: Tensor, second: Tensor) -> Tensor:
    """Two tensors of one shape, added in float32 as they are read."""
    if (first.height, first.shape[-1]) != (second.height, second.shape[-1]):
        raise second.misshapen(list(first.shape))

    def read(start: int, stop: int) -> Bytes:
        return (first.read_floats(start, stop) + second.read_floats(start, stop)).view(np.uint8)

    return replace(first, type="F32", read=read, widened=False)
