"""One layer of an encoder, as text encoders and vision towers share it."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.kernels.interface import (
    Activation,
    Array,
    AttentionSpec,
    Matrix,
    Mlp,
    Norm,
    Ops,
    PlainMlp,
)


class Linear(NamedTuple):
    """A stack of matrices and their bias. The ranges clamp what goes in and what comes out."""

    matrices: tuple[Matrix, ...]
    bias: Array | None = None
    input_range: tuple[float, float] | None = None
    output_range: tuple[float, float] | None = None

    def __call__(self, ops: Ops, x: Array, add_to: Array | None = None) -> Array:
        """May reuse `add_to`."""
        if self.input_range:
            x = ops.clamped(x, *self.input_range)
        if not self.output_range:
            return ops.linear(x, self.matrices, None, self.bias, add_to)
        y = ops.clamped(ops.linear(x, self.matrices, None, self.bias), *self.output_range)
        return y if add_to is None else ops.combine(add_to, y, "sum")


class RowNorm(NamedTuple):
    """A layer norm, or without a bias an RMS norm."""

    weight: Array
    bias: Array | None
    eps: float

    def __call__(self, ops: Ops, x: Array) -> Array:
        return ops.normed_parts(x, x.shape[1], Norm(self.weight, self.eps), self.bias)


class GatedMlp(NamedTuple):
    """As Mlp, for products that have biases or ranges."""

    gate: Linear
    up: Linear
    down: Linear
    activation: Activation


class EncoderLayer(NamedTuple):
    """Attention and then an MLP, each added to the rows that it read."""

    attention: AttentionSpec
    qkv: tuple[Linear, ...]  # their results, side by side, are the queries, keys and values
    out: Linear
    mlp: PlainMlp | Mlp | GatedMlp
    attention_norm: RowNorm
    mlp_norm: RowNorm
    norms_last: bool = False  # those two norm each sum, as in BERT, and not each part's input
    attention_post_norm: RowNorm | None = None  # of a part's result, before it is added
    mlp_post_norm: RowNorm | None = None

    def __call__(
        self, ops: Ops, x: Array, lengths: Sequence[int], rotation: Array | None = None
    ) -> Array:
        """x is sequences of these lengths, end to end. May reuse `x`."""

        def attend(h: Array, add_to: Array | None) -> Array:
            first, *rest = (linear(ops, h) for linear in self.qkv)
            qkv = ops.join(first, *rest) if rest else first
            seen = ops.attend_both_ways(qkv, self.attention, rotation, lengths)
            return self.out(ops, seen, add_to)

        def transform(h: Array, add_to: Array | None) -> Array:
            mlp = self.mlp
            if isinstance(mlp, PlainMlp):
                return ops.plain_mlp(h, mlp, add_to)
            if isinstance(mlp, Mlp):
                return ops.gated_mlp(h, mlp, None, add_to)
            hidden = ops.combine(mlp.gate(ops, h), mlp.up(ops, h), mlp.activation)
            return mlp.down(ops, hidden, add_to)

        for part, norm, post_norm in (
            (attend, self.attention_norm, self.attention_post_norm),
            (transform, self.mlp_norm, self.mlp_post_norm),
        ):
            h = x if self.norms_last else norm(ops, x)
            x = ops.combine(x, post_norm(ops, part(h, None)), "sum") if post_norm else part(h, x)
            if self.norms_last:
                x = norm(ops, x)
        return x
