"""What a model may ask of a backend: a few coarse, fused calls per layer."""

from typing import Protocol

from .attention import PAGE_TOKENS, AttentionOps, AttentionSpec, Page, PagePool, Run
from .base import (
    FLOAT_TYPES,
    WEIGHT_TYPES,
    Array,
    Bytes,
    Floats,
    Matrix,
    Norm,
    Plan,
    Rows,
    StoredMatrix,
)
from .experts import ExpertOps
from .recurrent import RecurrentOps
from .step import StepOps

__all__ = [
    "FLOAT_TYPES",
    "PAGE_TOKENS",
    "WEIGHT_TYPES",
    "Array",
    "AttentionSpec",
    "Bytes",
    "Floats",
    "Matrix",
    "Norm",
    "Ops",
    "Page",
    "PagePool",
    "Plan",
    "Rows",
    "Run",
    "StoredMatrix",
]


class Ops(StepOps, AttentionOps, ExpertOps, RecurrentOps, Protocol):
    """A backend. Activations are `[tokens, width]`. One thread at a time may use an instance."""
