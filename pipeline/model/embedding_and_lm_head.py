"""The two ends of a model: tokens in, and logits out.

The head holds them, but the other members of its group each have some rows of the output matrix.
So may the last rank of a plain ring.
"""

from collections.abc import Sequence

import numpy as np

from pipeline.kernels.group import Columns, Group
from pipeline.kernels.interface import Floats, Matrix
from pipeline.system import watchdog

from .config import EMBEDDING, OUTPUT_NORM, ModelConfig
from .loader import Loader
from .slices import output_name, row_edges
from .stage import product_operations, weights_used


class LmHead:
    """The final norm, and the matrix that gives the logits or this member's rows of it."""

    def __init__(self, load: Loader) -> None:
        self._ops, self._config = load.ops, load.config
        self._norm = load.norm(OUTPUT_NORM, load.config.hidden) if load.config.final_norm else None
        shape = load.config.vocabulary, load.config.hidden
        self._output = [load.matrix(output_name(load.checkpoint), *shape)]
        self._edges = row_edges(shape[0], load.share) if load.share else ()
        load.ops.prepare(self._output)

    def logits(self, x: Floats, group: Group | None = None) -> Floats:
        """In a group, all members call this with the same rows, and only the leader gets any.

        A row may end in the logits that the last rank has computed for it.
        """
        config, output = self._config, tuple(self._output)
        if x.shape[1] > config.width:
            return np.hstack([self._product(x, output[:1]), x[:, config.width :]])
        watchdog.begin(product_operations(config.vocabulary * config.hidden, len(x)))
        logits = self._product(x, output)
        if group:
            whole = np.empty((0 if group.own else len(x), config.vocabulary), np.float32)
            parts = [Columns(logits, whole, len(x), self._edges)]
            group.begin(parts, to=0)
            group.finish(parts, to=0)
            logits = whole
        return logits

    def states(self, x: Floats) -> Floats:
        """The rows after the final norm, which an embedding model pools."""
        ops, rows = self._ops, self._ops.upload(x[:, : self._config.hidden])
        return ops.download(ops.normed(rows, self._norm) if self._norm else rows)

    def _product(self, x: Floats, matrices: tuple[Matrix, ...]) -> Floats:
        ops, config = self._ops, self._config
        logits = ops.linear(ops.upload(x[:, : config.hidden]), matrices, self._norm)
        if config.logit_cap:
            logits = ops.combine(logits, None, "soft_cap", config.logit_cap)
        return _scaled(ops.download(logits), config.logit_scale)


class EmbeddingAndLmHead(LmHead):
    """The token embedding as well. Where the two are tied, no row is held twice."""

    def __init__(self, load: Loader) -> None:
        super().__init__(load)
        rows, hidden = load.config.vocabulary, load.config.hidden
        self._first, self._rest = load.matrix(EMBEDDING, rows, hidden), None
        self._cut = len(load.rows.get(EMBEDDING, range(rows)))
        if self._cut < rows:
            self._rest = load.other_rows(EMBEDDING, np.arange(self._cut, rows))
        if cut := load.output_cut:
            name = output_name(load.checkpoint)
            self._output.append(self._rest or load.other_rows(name, np.arange(cut, rows)))
        load.ops.prepare((self._first,))
        self._copies = load.config.width // hidden

    def embed(self, tokens: Sequence[int]) -> Floats:
        take = self._ops.take_rows
        if self._rest is None or max(tokens, default=0) < self._cut:
            x = take(self._first, tokens)
        else:
            x = take(self._rest, [max(token - self._cut, 0) for token in tokens])
            if early := [row for row, token in enumerate(tokens) if token < self._cut]:
                x[early] = take(self._first, [tokens[row] for row in early])
        x = _scaled(x, self._config.embedding_scale)
        return x if self._copies == 1 else np.tile(x, self._copies)


def _scaled(values: Floats, scale: float) -> Floats:
    if scale != 1:
        values *= scale
    return values


def output_in_layers(config: ModelConfig) -> float:
    """How many average layers multiply a token by as many weights as the output matrix does."""
    weights = sum(weights_used(block, config.hidden) for block in config.blocks)
    return config.vocabulary * config.hidden * config.layers / weights
