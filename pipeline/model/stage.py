"""A range of layers on one backend, and what they remember of each sequence.

Rough counts of the layers' arithmetic tell the watchdog how long a step may take.
"""

import math
from collections import deque
from itertools import pairwise
from typing import cast

import numpy as np

from pipeline.batch import Batch
from pipeline.kernels.group import Group
from pipeline.kernels.interface import Array, Floats, Graphs, HostStep, Step
from pipeline.system import watchdog

from .blocks import Block, Experts, Recurrent, load_block, new_state
from .config import BlockConfig
from .config.feed_forward import ExpertsConfig
from .experts import StoreMaker
from .loader import Loader
from .state.layer import LayerState, RecurrentState
from .state.sequences import Sequences

_READ_IN_TOKENS = 16  # reading a weight from memory takes about as long as using it this often
_DENSE_TILE, _EXPERT_TILE = 128, 512  # rows. A smaller tile would use each weight less often


class Stage:
    """Consecutive layers on one backend, with their state for each sequence.

    Stages keep their states apart, so each may be at another batch.
    """

    def __init__(self, load: Loader, layers: range, cache_type: str, stores: StoreMaker) -> None:
        self.layers = layers
        self._ops, self._hidden = load.ops, load.config.hidden
        self._weights = max(weights_used(load.config.blocks[i], self._hidden) for i in layers)
        self._final_block = load.config.layers - 1 - layers.start  # it may lie past ours
        self._blocks = blocks = list[Block]()
        for layer in layers:
            blocks.append(load_block(load, layer, cache_type, stores))
            load.layers += 1
        self._ropes = {mixer.rope.key: mixer.rope for mixer, _ in blocks if mixer.rope}
        self._recurrent = [i for i, one in enumerate(blocks) if isinstance(one.mixer, Recurrent)]
        replayable = all(one.feed_forward.stays_on_device for one in blocks)
        self._graphs: Graphs | None = {} if replayable else None
        self._replays = next(filter(None, (one.feed_forward.replays for one in blocks)), None)
        self._group: Group | None = None
        self.sequences = Sequences(layers, lambda: [new_state(load, one.mixer) for one in blocks])

    def join(self, group: Group | None) -> None:
        """Gather with these members from now on."""
        self._group = group
        if self._graphs:
            self._graphs.clear()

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
        spans, positions, pairs, wanted = [], list[int](), 0, 0
        logs: dict[int, list[tuple[RecurrentState, range]]] = {}  # by layer
        for span, layers in zip(batch.spans, states, strict=True):
            end = span.start + span.tokens
            final = commits.get(span.sequence) == end
            spans.append([state.claim(span, final) for state in layers])
            rows = range(len(positions), len(positions) + span.tokens)
            for index in () if final else self._recurrent:
                logs.setdefault(index, []).append((cast(RecurrentState, layers[index]), rows))
            positions += range(span.start, end)
            pairs += span.tokens * end  # every token is taken to attend to all before it
            wanted += span.wanted

        operations = product_operations(self._weights, len(positions)) + 4 * self._hidden * pairs

        def run_layers(step: Step) -> Array:
            x, rotations = step.x, dict(zip(self._ropes, step.rotations, strict=True))
            for index, block in enumerate(self._blocks):
                watchdog.begin(operations)
                mixer, feed_forward = block
                for state, rows in logs.get(index, ()):
                    state.log(x, rows)
                rotation = rotations[mixer.rope.key] if mixer.rope else None
                mixed = mixer.mix(x, rotation, step.plans[index])
                if index == self._final_block and step.keep is not None:
                    mixed, x = self._ops.select(mixed, step.keep), self._ops.select(x, step.keep)
                if self._group:
                    x = self._finish_in_group(self._group, block, mixed, x)
                else:
                    x = feed_forward.forward(mixer.output.add(mixed, x))
            watchdog.begin(operations * len(self.layers))  # a device may only have queued them
            return x

        drops_rows = self._final_block < len(self._blocks) and wanted < len(positions)
        step = HostStep(
            x,
            self._rotations(batch, positions),
            list(map(list, zip(*spans, strict=True))),
            batch.wanted_rows() if drops_rows else None,
        )
        is_coded = self._group and self._group.codec
        is_unusual = logs or is_coded or (self._replays and not self._replays())
        watchdog.begin(operations * len(self.layers))  # a graph replays without `run_layers`
        x = self._ops.run_step(run_layers, step, None if is_unusual else self._graphs)
        watchdog.begin(0)
        return x

    def _finish_in_group(self, group: Group, block: Block, mixed: Array, x: Array) -> Array:
        """Many rows go in tiles, so that one's gather is on the wire while another computes."""
        ops, rows = self._ops, len(x)
        most = _EXPERT_TILE if isinstance(block.feed_forward, Experts) else _DENSE_TILE
        count = max(-(-rows // most), 1 + (rows >= most // 2))
        if count == 1:
            tiles = [block.finish_in_group(mixed, x)]
        else:
            cuts = [range(*pair) for pair in pairwise(rows * i // count for i in range(count + 1))]
            tiles = [block.finish_in_group(ops.select(mixed, r), ops.select(x, r)) for r in cuts]
        waiting = deque((tile, ops.begin_gather(group, next(tile))) for tile in tiles)
        done = []
        while waiting:
            tile, gathering = waiting.popleft()
            try:
                parts = tile.send(ops.finish_gather(group, gathering))
                waiting.append((tile, ops.begin_gather(group, parts)))
            except StopIteration as end:
                done.append(end.value)
        return done[0] if count == 1 else ops.upload(np.concatenate([*map(ops.download, done)]))

    def _rotations(self, batch: Batch, positions: list[int]) -> list[Floats]:
        if len(positions) == 1 and not batch.rope_excess:
            return [rope.rotation_at(positions[0]) for rope in self._ropes.values()]
        at, excess = np.asarray(positions, np.float64), batch.excess_by_row()
        return [rope.rotation(at, excess) for rope in self._ropes.values()]


def share_read(block: BlockConfig, name: str) -> float:
    """The share of one of a layer's tensors that a token reads: of experts, only its own."""
    part = block.feed_forward
    return part.used / part.count if isinstance(part, ExpertsConfig) and "_exps." in name else 1.0


def weights_used(block: BlockConfig, hidden: int) -> float:
    """How many weights of a layer's matrices one token is multiplied by."""
    shapes = block.tensors(hidden).items()
    return sum(math.prod(one) * share_read(block, name) for name, one in shapes if len(one) > 1)


def product_operations(weights: float, tokens: int) -> float:
    return 2 * weights * (tokens + _READ_IN_TOKENS)
