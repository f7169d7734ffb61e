"""A range of layers on one backend."""

from ..batch import Batch
from ..kernels.interface import Floats
from .blocks import StoreMaker, load_block, new_state
from .loader import Loader
from .rope import Rotations
from .state import LayerState


class Stage:
    def __init__(
        self, load: Loader, layers: range, cache_type: str, stores: StoreMaker | None = None
    ) -> None:
        config = load.config
        self._ops = load.ops
        self._final_block = config.layers - 1 - layers.start  # the model's; it may lie past ours
        self._blocks = [load_block(load, i, cache_type, stores) for i in layers]
        self._load = load
        self.depth = len(layers)

    def new_states(self) -> list[LayerState]:
        return [new_state(self._load, block.mixer) for block in self._blocks]

    def forward(self, batch: Batch, x: Floats, states: list[list[LayerState]]) -> Floats:
        """`[tokens, hidden]` in and out, but only the wanted rows leave the model's last layer.

        `states` is by span, then by layer.
        """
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
