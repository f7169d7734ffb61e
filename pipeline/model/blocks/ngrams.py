"""Hashed n-gram embeddings, which join the residual streams before a delta net reads them."""

import numpy as np

from pipeline.kernels.interface import Array, Floats, Ids, ScanSpec, StoredMatrix
from pipeline.model.config.ngrams import NGRAM_TABLE, NgramDeltaNetConfig
from pipeline.model.loader import Loader
from pipeline.model.state.layer import LayerState, RecurrentState
from pipeline.model.state.tokens import NO_TOKEN
from pipeline.model.table import Table

from .base import Mixer, StepValues, load_mixer, looked_up
from .recurrent import load_scan


class NgramDeltaNet(Mixer):
    """The embedding gives a value, and a key for each stream. How well that matches the stream
    gates the value, and the result is added along with a short convolution of itself."""

    def __init__(
        self, config: NgramDeltaNetConfig, load: Loader, layer: int, cache_type: str
    ) -> None:
        ops, at, hidden, ngrams = load.ops, f"blk.{layer}.ple_", load.config.hidden, config.ngrams
        width, columns = ngrams.streams * hidden, len(ngrams.sizes) * ngrams.dim
        self._ops, self._layer, self._hidden, self._ngrams = ops, layer, hidden, ngrams
        self._delta_net = load_scan(config, load, layer, cache_type)
        self.output, self.history = self._delta_net.output, len(ngrams.multipliers) - 1
        self._table = Table(load, NGRAM_TABLE)
        self._key = (load.matrix(f"{at}key.weight", width, columns),)
        self._value = (load.matrix(f"{at}value.weight", hidden, columns),)
        self._norms = [
            load.norm(f"{at}norm_{name}.weight", width) for name in ("key", "query", "conv")
        ]
        rows = np.full((ngrams.streams, hidden), hidden**-0.5, "<f4").view(np.uint8)
        self._sums = ops.matrix(
            StoredMatrix("sums", "F32", len(rows), hidden, lambda a, b: rows[a:b])
        )
        taps = np.zeros((ngrams.span, width), np.float32)
        taps[:: len(ngrams.multipliers)] = load.floats(f"{at}conv1d.weight").T
        self._spec = ScanSpec(
            "silu_conv",
            1,
            1,
            0,
            width,
            len(taps),
            False,
            ops.upload(taps),
            None,
            None,
            None,
            None,
            None,
        )
        self._pool = ops.scan_pool(self._spec)
        ops.prepare(self._key, self._value, (self._sums,))

    def new_states(self) -> list[LayerState]:
        own = RecurrentState(self._ops, self._pool, self._spec.channels, lambda rows: rows)
        return [*self._delta_net.new_states(), own]

    def look_up(self, ids: Ids) -> Floats:
        ngrams, ids = self._ngrams, np.array(ids, np.int32)
        earlier = ids[:, 1:]
        is_cut = (earlier == ngrams.separator) | (earlier == NO_TOKEN)
        earlier[np.logical_or.accumulate(is_cut, axis=1)] = ngrams.separator
        hashes = np.bitwise_xor.accumulate(ids * np.array(ngrams.multipliers, np.int64), axis=1)
        sizes = np.array(ngrams.sizes, np.int64)
        rows = (
            hashes[:, 1:].repeat(len(sizes) // self.history, axis=1) % sizes
            + sizes.cumsum()
            - sizes
        )
        return self._table.rows(rows.ravel().tolist()).reshape(len(ids), -1)

    def enter(self, streams: Array, step: StepValues) -> Array:
        ops, hidden, count = self._ops, self._hidden, self._ngrams.streams
        (of_key, of_query, of_conv), embedding = self._norms, step.inputs[looked_up(self._layer)]
        keys = ops.normed_parts(ops.linear(embedding, self._key), hidden, of_key)
        products = ops.combine(keys, ops.normed_parts(streams, hidden, of_query), "product")
        scores = ops.combine(ops.linear_by_head(products, self._sums, count), None, "root")
        gates = ops.combine(scores, None, "sigmoid")
        gated = ops.mix_streams(ops.linear(embedding, self._value), (1, count), gates)
        rows = ops.normed_parts(gated, hidden, of_conv)
        step.log((self._layer, 1), rows)
        convolved = ops.scan(rows, self._spec, step.plans[self._layer, 1])
        return ops.combine(streams, ops.combine(gated, convolved, "sum"), "sum")

    def mix(self, x: Array, step: StepValues) -> Array:
        return self._delta_net.mix(x, step)


load_mixer.register(NgramDeltaNetConfig, NgramDeltaNet)
