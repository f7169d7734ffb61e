"""A model's own draft layer, which guesses what follows a token from the hidden row before it."""

from collections.abc import Callable

import numpy as np

from pipeline.batch import Batch, Span
from pipeline.kernels.interface import Floats
from pipeline.placement import Assignment

from .checkpoint import Checkpoint
from .config import OUTPUT_NORM
from .files.copies import Copies
from .files.draft_weights import EMBEDDING_NORM, FINAL_NORM, HIDDEN_NORM, JOIN
from .files.weights import Weights
from .loader import Loader
from .manifest import verify_download
from .shard import Backends, ModelShard


def draft_checkpoint(model: Checkpoint, weights: Weights, cache_dir: str | None) -> Checkpoint:
    """One whose last layer is the draft layer of `weights`, and which has no other's tensors."""
    copies = Copies(model.name, model.weights.source.label, cache_dir)
    return Checkpoint(model.name, weights, lambda: weights, copies)


class DraftLayer:
    """Runs `layer(join(norm(embedding), norm(hidden)))`, with sequences of its own.

    A hidden row is one that has passed the model's final norm, or else this layer's. The model's
    own embedding and output matrix serve, so that neither is held twice.
    """

    def __init__(
        self,
        model: Checkpoint,
        draft: Checkpoint,
        backends: Backends,
        quant: str | None,
        on_gpu: bool = False,
        cache_type: str = "f16",
    ) -> None:
        config, layer, names = model.config, model.config.layers, list(draft.weights.recipes)
        draft.fetch(names)
        verify_download(draft, names)
        assignment = Assignment((range(layer, layer + 1),), gpu_layers=int(on_gpu))
        self.shard = ModelShard(draft, backends, assignment, quant, cache_type)
        load, at = Loader(draft, backends.assign(assignment).layers[layer], quant), f"blk.{layer}."
        self._ops, self._eps = load.ops, config.norm_eps
        self._join = (load.matrix(at + JOIN, config.hidden, 2 * config.hidden),)
        load.ops.prepare(self._join)
        self._model_norm = model.vector(OUTPUT_NORM, config.hidden)
        self._embedding_norm, self._hidden_norm, self._final_norm = (
            draft.vector(at + name, config.hidden)
            for name in (EMBEDDING_NORM, HIDDEN_NORM, FINAL_NORM)
        )

    def hidden(self, rows: Floats) -> Floats:
        """From rows that have left the model's last layer."""
        return rows / self._size(rows) * self._model_norm

    def forward(self, span: Span, embedded: Floats, hidden: Floats) -> Floats:
        """The hidden rows that follow the span's wanted tokens."""
        ops, parts = self._ops, ((embedded, self._embedding_norm), (hidden, self._hidden_norm))
        both = np.hstack([x / self._size(x) * weight for x, weight in parts])
        x = np.array(ops.download(ops.linear(ops.upload(both), self._join)))
        x = self.shard.forward(Batch(0, (span,)), x)
        return x / self._size(x) * self._final_norm

    def logits(self, hidden: Floats, of_model: Callable[[Floats], Floats]) -> Floats:
        """`of_model` applies the model's final norm, perhaps on several ranks. That is undone."""
        weight = self._model_norm
        x = np.divide(hidden, weight, out=np.zeros_like(hidden), where=np.abs(weight) > 1e-9)
        return of_model(x) * self._size(x)

    def release(self, sequence: int) -> None:
        self.shard.forward(Batch(0, (), released=(sequence,)), np.empty((0, 0), np.float32))

    def _size(self, x: Floats) -> Floats:
        """What an RMS norm divides each row by."""
        return np.asarray(np.sqrt(np.square(x).mean(1, keepdims=True) + self._eps), np.float32)
