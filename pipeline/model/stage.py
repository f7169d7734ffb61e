"""A range of layers on one backend, and what they remember of each sequence."""

from ..batch import Batch
from ..kernels.interface import Floats
from .blocks import load_block, new_state
from .experts import StoreMaker
from .loader import Loader
from .rope import Rotations
from .state import LayerState, Sequences


class Stage:
    """Stages keep their states apart, so each may be at another batch."""

    def __init__(
        self, load: Loader, layers: range, cache_type: str, stores: StoreMaker | None = None
    ) -> None:
        self.layers = layers
        self._ops = load.ops
        self._final_block = load.config.layers - 1 - layers.start  # it may lie past ours
        blocks = self._blocks = [load_block(load, i, cache_type, stores) for i in layers]
        self.sequences = Sequences(layers, lambda: [new_state(load, one.mixer) for one in blocks])

    def forward(self, batch: Batch, x: Floats) -> Floats:
        """`[tokens, hidden]` in and out, but only the wanted rows leave the model's last layer."""
        states = self.sequences.begin(batch)
        if batch.spans:
            x = self._compute(batch, x, states)
        self.sequences.finish(batch)
        return x

    def _compute(self, batch: Batch, x: Floats, states: list[list[LayerState]]) -> Floats:
        """`states` is by span, then by layer."""
        commits = dict(batch.commits)
        spans, positions = [], list[int]()
        for span, layers in zip(batch.spans, states, strict=True):
            end = span.start + span.tokens
            spans.append((layers, span, len(positions), commits.get(span.sequence) == end))
            positions += range(span.start, end)

        ops = self._ops
        rotations = Rotations(ops, positions)
        rows = ops.upload(x)
        for index, (mixer, feed_forward) in enumerate(self._blocks):
            runs = [
                layers[index].claim(span, rows, row, final) for layers, span, row, final in spans
            ]
            keep = batch.wanted_rows() if index == self._final_block else None
            rows = feed_forward.forward(mixer.forward(rows, rotations, runs, keep))
        return ops.download(rows)
