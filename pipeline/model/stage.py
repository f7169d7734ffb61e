"""A range of layers on one backend, with the state of each sequence that passes through it."""

import numpy as np

from ..batch import Batch
from ..kernels.interface import Floats
from .blocks import load_block
from .config import ROPE_FREQS
from .loader import Loader
from .rope import Rope
from .state import KVState


class Stage:
    def __init__(self, load: Loader, layers: range, cache_type: str) -> None:
        config, checkpoint = load.config, load.checkpoint
        self._ops = load.ops
        self._final_block = config.layers - 1 - layers.start  # the model's; it may lie past ours
        self._blocks = [load_block(load, i, cache_type) for i in layers]
        divisors = checkpoint.floats(ROPE_FREQS) if checkpoint.has(ROPE_FREQS) else None
        self._ropes = {mixer.rope: Rope(*mixer.rope, divisors) for mixer, _ in self._blocks}
        self._states: dict[int, list[KVState]] = {}  # by sequence, then by layer

    @property
    def cache_bytes(self) -> int:
        return sum(state.size for states in self._states.values() for state in states)

    def forget_all(self) -> None:
        self._states.clear()

    def forward(self, batch: Batch, x: Floats) -> Floats:
        """`[tokens, hidden]` in and out, but only the wanted rows leave the model's last layer."""
        for sequence in batch.released:
            self._states.pop(sequence, None)
        if not batch.spans:
            return x
        for span in batch.spans:
            if span.sequence not in self._states:
                self._states[span.sequence] = [block.mixer.new_state() for block in self._blocks]
        spans = [(self._states[span.sequence], span.start, span.tokens) for span in batch.spans]
        positions = [i for _, start, tokens in spans for i in range(start, start + tokens)]

        ops = self._ops
        places = np.array(positions, np.float64)
        rotations = {key: ops.upload(rope.rotation(places)) for key, rope in self._ropes.items()}
        rows = ops.upload(x)
        for index, (mixer, feed_forward) in enumerate(self._blocks):
            runs = [states[index].claim(start, tokens) for states, start, tokens in spans]
            keep = batch.wanted_rows() if index == self._final_block else None
            rows = feed_forward.forward(mixer.forward(rows, rotations[mixer.rope], runs, keep))
        return ops.download(rows)
