"""The small ops on a GPU, which take each row by itself."""

from functools import cache
from typing import NamedTuple

from pipeline.kernels.interface import (
    ACTIVATIONS,
    Norm,
    Rule,
    StreamMixing,
    check_columns,
    check_heads,
    check_mixing,
    check_rule,
)
from pipeline.kernels.native import numbered

from .base import Array, GpuBase, buffer_of, norm_arguments, require_sizes
from .device import Argument, Variant, variant

_COMBINE, _NORM_PARTS, _ROTATE, _MIX = (
    variant("rows.h", name) for name in ("combine", "norm_parts", "rotate_parts", "mix_streams")
)


class Combined(NamedTuple):
    """The need for the kernel that combines arrays value by value."""


class ByPart(NamedTuple):
    """The need for the kernels that norm, turn and mix the parts of a row."""


class Streams(NamedTuple):
    """The need for the kernel that weighs this many streams."""

    streams: int


@cache
def _stream_weights(streams: int) -> Variant:
    return variant("rows.h", "stream_weights", f"{streams} streams", THREADS=64, STREAMS=streams)


class GpuRows(GpuBase):
    """The GPU's ops on rows."""

    def norm_columns(self, x: Array, start: int, norm: Norm) -> Array:
        check_columns(x, start, start + norm.weight.size)
        x.quantised = None
        self._normalise(x, norm, x, None, (len(x), x.shape[1], norm.weight.size), start)
        return x

    def columns(self, x: Array, start: int, stop: int) -> Array:
        check_columns(x, start, stop)
        out, width = self._results.array(len(x), stop - start), stop - start
        self._copy_rows(x, (start, x.shape[1], 0), out, (0, width, 0), (len(x), 1, width))
        return out

    def join(self, *parts: Array) -> Array:
        rows, at = len(parts[0]), 0
        require_sizes(*((part, rows * part.shape[1]) for part in parts))
        out = self._results.array(rows, sum(part.shape[1] for part in parts))
        for part in parts:
            width = part.shape[1]
            self._copy_rows(part, (0, width, 0), out, (at, out.shape[1], 0), (rows, 1, width))
            at += width
        return out

    def combine(self, a: Array, b: Array | None, rule: Rule, scale: float = 1.0) -> Array:
        check_rule(a, b, rule, scale)
        self._check(Combined())
        out, width, (kind, activation) = self._results.array(*a.shape), a.shape[1], numbered(rule)
        self._by_value(
            _COMBINE,
            out,
            *(a.buffer, buffer_of(b), width, kind, 1 + ACTIVATIONS.index(activation.kind)),
            *(float(activation.limit), float(scale)),
        )
        return out

    def normed_parts(self, x: Array, size: int, norm: Norm, bias: Array | None = None) -> Array:
        check_heads(x, size)
        self._check(ByPart())
        parts, step = x.shape[1] // size, size if norm.weight.size > size else 0
        require_sizes((norm.weight, x.shape[1] if step else size), (bias, norm.weight.size))
        out, groups = self._results.array(*x.shape), (len(x), -(-16 * parts // _NORM_PARTS.threads))
        given = x.buffer, parts, size, *norm_arguments(norm), buffer_of(bias), step
        self._launch(_NORM_PARTS, groups, *given, out.buffer)
        return out

    def rotated(
        self,
        x: Array,
        size: int,
        start: int,
        rotation: Array,
        backwards: bool = False,
        paired: bool = False,
    ) -> Array:
        check_heads(x, size, start, rotation)
        require_sizes((rotation, len(x) * rotation.shape[1]))
        self._check(ByPart())
        out, turns = self._results.array(*x.shape), (rotation.buffer, rotation.shape[1] // 2)
        self._by_value(
            _ROTATE, out, x.buffer, x.shape[1], size, start, *turns, int(backwards), int(paired)
        )
        return out

    def stream_weights(self, logits: Array, mixing: StreamMixing) -> Array:
        check_mixing(logits, mixing)
        tokens, width = logits.shape
        require_sizes((mixing.scale, width), (mixing.bias, width))
        self._check(Streams(mixing.streams))
        out, kernel = self._results.array(tokens, width), _stream_weights(mixing.streams)
        self._launch(
            kernel,
            (-(-tokens // kernel.threads), 1),
            *(logits.buffer, tokens, width, mixing.scale.buffer, mixing.bias.buffer),
            *(mixing.rounds, float(mixing.eps), out.buffer),
        )
        return out

    def mix_streams(
        self,
        x: Array,
        streams: tuple[int, int],
        weights: Array | None,
        start: int = 0,
        add_to: Array | None = None,
    ) -> Array:
        (inputs, outputs), stride = streams, 0 if weights is None else weights.shape[1]
        size = x.shape[1] // inputs
        if weights is not None:
            check_columns(weights, start, start + inputs * outputs)
        require_sizes(
            (x, len(x) * inputs * size),
            (weights, len(x) * stride),
            (add_to, len(x) * outputs * size),
        )
        self._check(ByPart())
        out = self._results.array(len(x), outputs * size) if add_to is None else add_to
        out.quantised = None
        given = x.buffer, inputs, outputs, size, buffer_of(weights), stride, start
        self._by_value(_MIX, out, *given, int(add_to is not None))
        return out

    def _by_value(self, kernel: Variant, out: Array, *arguments: Argument) -> None:
        """With a thread for each value of the result, which is the kernel's last argument."""
        self._launch(kernel, (len(out), -(-out.shape[1] // kernel.threads)), *arguments, out.buffer)
