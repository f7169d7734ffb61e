"""Hyper-connections: how a layer's parts read several residual streams, and write back to them."""

from typing import Protocol

import numpy as np

from pipeline.kernels.interface import Array, Matrix, Norm, StreamMixing
from pipeline.model.config.streams import (
    LAST_SITE,
    SITES,
    GatedStreamsConfig,
    SinkhornConfig,
    StreamsConfig,
)
from pipeline.model.loader import Loader

from .base import LayerPart


class Connection(Protocol):
    """Between the streams and one part. The one that collapses them at the end is only read."""

    def read(self, x: Array) -> tuple[Array, Array]:
        """The part's input, and the weights for `write`."""

    def write(self, x: Array, y: Array, weights: Array) -> Array:
        """The streams with the part's result. May reuse `x`."""


class SinkhornConnection:
    """Its weights are those for reading, those for writing, and the square that mixes."""

    def __init__(self, config: SinkhornConfig, load: Loader, at: str) -> None:
        ops, count, width = load.ops, config.count, config.count * load.config.hidden
        self._ops, self._count = ops, count
        bias, scales = load.floats(f"{at}_base"), load.floats(f"{at}_scale")
        self._matrix = (load.matrix(f"{at}_fn", len(bias), width, exact=True),)
        self._norm = Norm(ops.upload(np.ones(width, "f4")), load.config.norm_eps)
        scales = scales.repeat([count, count, count * count][: len(scales)])
        self._mixing = StreamMixing(
            count, ops.upload(scales), ops.upload(bias), config.rounds, config.eps
        )
        ops.prepare(self._matrix)

    def read(self, x: Array) -> tuple[Array, Array]:
        ops = self._ops
        weights = ops.stream_weights(ops.linear(x, self._matrix, self._norm), self._mixing)
        return ops.mix_streams(x, (self._count, 1), weights), weights

    def write(self, x: Array, y: Array, weights: Array) -> Array:
        ops, count = self._ops, self._count
        mixed = ops.mix_streams(x, (count, count), weights, 2 * count)
        return ops.mix_streams(y, (1, count), weights, count, mixed)


class GatedConnection:
    """Its weights are the gates' short vector, and then the logits for writing."""

    def __init__(self, config: GatedStreamsConfig, load: Loader, at: str) -> None:
        self._ops, self._count, self._rank = load.ops, config.count, config.rank
        self._hidden, width = load.config.hidden, config.count * load.config.hidden
        self._norm = load.norm(f"{at}_norm.weight", width)
        self._down: tuple[Matrix, ...] = (load.matrix(f"{at}_down.weight", config.rank, width),)
        if not at.endswith(LAST_SITE):
            self._down += (load.matrix(f"{at}_inject.weight", config.count, width),)
        self._up = (load.matrix(f"{at}_up.weight", width, config.rank),)
        load.ops.prepare(self._down, self._up)

    def read(self, x: Array) -> tuple[Array, Array]:
        ops, count = self._ops, self._count
        normed = ops.normed_parts(x, self._hidden, self._norm)
        weights = ops.linear(normed, self._down, scale=1 / count)
        gates = ops.linear(ops.combine(ops.columns(weights, 0, self._rank), None, "silu"), self._up)
        gated = ops.combine(gates, normed, "sigmoid", 1 / count)
        return ops.mix_streams(gated, (count, 1), None), weights

    def write(self, x: Array, y: Array, weights: Array) -> Array:
        weights = self._ops.combine(weights, None, "sigmoid", 2)
        return self._ops.mix_streams(y, (1, self._count), weights, self._rank, x)


class Streams(LayerPart):
    """A layer's connections."""

    def __init__(self, config: StreamsConfig, load: Loader, layer: int) -> None:
        def connection(site: str) -> Connection:
            if isinstance(config, SinkhornConfig):
                return SinkhornConnection(config, load, f"blk.{layer}.{site}")
            assert isinstance(config, GatedStreamsConfig)
            return GatedConnection(config, load, f"blk.{layer}.{site}")

        self._ops, self._config = load.ops, config
        self.for_mixer, self.for_feed_forward = map(connection, SITES)
        by_mean = isinstance(config, SinkhornConfig) and config.collapses_by_mean
        self._collapse = connection(LAST_SITE) if config.is_last and not by_mean else None

    def zeros_like(self, h: Array) -> Array:
        return self._ops.combine(h, None, "sum", 0.0)

    def finish(self, x: Array, y: Array, weights: Array) -> Array:
        """Writes the feed-forward part's result."""
        ops, count, x = self._ops, self._config.count, self.for_feed_forward.write(x, y, weights)
        if self._collapse:
            return ops.mix_streams(self._collapse.read(x)[0], (1, count), None)
        if self._config.is_last:
            return ops.combine(ops.mix_streams(x, (count, count), None), None, "sum", 1 / count)
        return x
