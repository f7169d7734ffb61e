"""A range of layers on one backend, and what they remember of each sequence.

Rough counts of the layers' arithmetic tell the watchdog how long a step may take.
"""

import math
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import TypeAlias, cast

import numpy as np

from pipeline.batch import Batch
from pipeline.errors import StateError
from pipeline.kernels.group import Group
from pipeline.kernels.interface import Array, Floats, Gathering, Graphs, HostStep, Rows, Step
from pipeline.placement import illegal_cut
from pipeline.system import watchdog

from .blocks import AnyBlock, load_block
from .blocks.base import Steps, StepValues, looked_up
from .config import BlockConfig
from .config.feed_forward import ExpertsConfig
from .experts import StoreMaker
from .image_inputs import check_images, deepstack_name, image_inputs
from .loader import Loader
from .state.combined import EmptyState
from .state.layer import LayerState, RecurrentState
from .state.sequences import Sequences
from .state.tokens import TokenState

Hold: TypeAlias = Callable[[int], AbstractContextManager[None]]  # takes a layer

_IN_MEMORY = nullcontext()
_READ_IN_TOKENS = 16  # reading a weight from memory takes about as long as using it this often


class Stage:
    """Consecutive layers on one backend, with their state for each sequence.

    Stages keep their states apart, so each may be at another batch.
    """

    def __init__(self, load: Loader, layers: range, cache_type: str, stores: StoreMaker) -> None:
        config = load.config
        if config.illegal_cuts & {layers.start, layers.stop}:
            raise illegal_cut(config.layers, config.illegal_cuts, layers.start, layers.stop)
        self.layers = layers
        self._ops, self._config, self._hidden = load.ops, config, config.hidden
        self._weights = max(weights_used(config.blocks[i], self._hidden) for i in layers)
        self._blocks = blocks = dict[int, AnyBlock]()
        for layer in layers:
            blocks[layer] = load_block(load, layer, cache_type, stores)
            load.layers += 1
        parts = [part for block in blocks.values() for part in block if part]
        self._ropes = {rope.key: rope for one in blocks.values() for rope in one.mixer.ropes}
        self._inputs = {name: make for part in parts for name, make in part.inputs.items()}
        self._graphs: Graphs | None = {} if all(part.stays_on_device for part in parts) else None
        self._replays = next(filter(None, (part.replays for part in parts)), None)
        self._group: Group | None = None

        # The states that ops run on come first, then the tokens that some layers go by, and last
        # one for each layer that has none.
        kept = {layer: block.mixer.new_states() for layer, block in blocks.items()}
        self._keys = [(layer, n) for layer in layers for n in range(len(kept[layer]))]
        self._recurrent = [
            (index, (layer, n))
            for index, (layer, n) in enumerate(self._keys)
            if isinstance(kept[layer][n], RecurrentState)
        ]
        self._with_history = [layer for layer in layers if blocks[layer].mixer.history]
        stateless = [layer for layer in layers if not kept[layer]]

        def new_states() -> list[LayerState]:
            states = [state for block in blocks.values() for state in block.mixer.new_states()]
            states += [TokenState(blocks[layer].mixer.history) for layer in self._with_history]
            return states + [EmptyState() for _ in stateless]

        owners = [layer for layer, _ in self._keys] + self._with_history + stateless
        self.sequences = Sequences(owners, new_states)

    def join(self, group: Group | None) -> None:
        """Gather with these members from now on."""
        self._group = group
        if self._graphs:
            self._graphs.clear()

    def forward(self, batch: Batch, x: Floats, hold: Hold | None = None) -> Floats:
        """`[tokens, width]` in and out, but only the wanted rows leave the model's last layer.

        With `hold`, a layer's weights are there only within that context.
        """
        if self._config.needs_ids and batch.spans:
            _check_ids(batch, self._config.vocabulary)
        if batch.images:
            check_images(batch.images, batch.tokens, self._hidden, self.layers)
        states = self.sequences.begin(batch)
        if batch.spans:
            x = self._compute(batch, x, states, hold)
        self.sequences.finish(batch)
        return x

    def _compute(
        self, batch: Batch, x: Floats, states: list[list[LayerState]], hold: Hold | None
    ) -> Floats:
        """`states` is by span."""
        ops, commits = self._ops, dict(batch.commits)
        spans, positions, pairs, wanted = [], list[int](), 0, 0
        logs: dict[tuple[int, int], list[tuple[RecurrentState, range]]] = {}
        for span, own in zip(batch.spans, states, strict=True):
            end = span.start + span.tokens
            final = commits.get(span.sequence) == end
            spans.append([state.claim(span, final) for state in own])
            rows = range(len(positions), len(positions) + span.tokens)
            for index, key in () if final else self._recurrent:
                logs.setdefault(key, []).append((cast(RecurrentState, own[index]), rows))
            positions += range(span.start, end)
            pairs += span.tokens * end  # every token is taken to attend to all before it
            wanted += span.wanted

        operations = product_operations(self._weights, len(positions)) + 4 * self._hidden * pairs
        last = len(self._config.blocks) - 1
        inputs = (
            {name: make(batch, x) for name, make in self._inputs.items()} if self._inputs else {}
        )
        if batch.images:
            inputs |= image_inputs(batch.images, len(positions), self._hidden, self.layers)
        has_images = len(inputs) > len(self._inputs)
        if self._with_history:
            inputs |= self._look_up(batch, states)

        def run_layers(step: Step) -> Array:
            x, values = (
                step.x,
                StepValues(
                    dict(zip(self._keys, step.plans, strict=True)),
                    dict(zip(self._ropes, step.rotations, strict=True)),
                    dict(zip(inputs, step.inputs, strict=True)),
                    {},
                    logs,
                ),
            )
            for layer, block in self._blocks.items():
                with hold(layer) if hold else _IN_MEMORY:
                    watchdog.begin(operations)
                    mixed, x = block.mix(x, values)
                    if layer == last and step.keep is not None:
                        mixed, x, values = self._select(step.keep, mixed, x, values)
                    if self._group:
                        x = self._finish_in_group(self._group, block, mixed, x, values)
                    else:
                        x = block.finish(mixed, x, values)
                    if has_images and deepstack_name(layer) in inputs:
                        x = ops.combine(x, values.inputs[deepstack_name(layer)], "sum")
                    if hold:
                        ops.download(x)  # a device may only have queued the layer
            watchdog.begin(operations * len(self.layers))  # or all of them
            return x

        keep = batch.wanted_rows() if last in self._blocks and wanted < len(positions) else None
        keeps_embedding = self._config.keeps_embedding
        step = HostStep(
            np.ascontiguousarray(x[:, : -self._hidden]) if keeps_embedding else x,
            self._rotations(batch, positions),
            list(map(list, zip(*spans, strict=True)))[: len(self._keys)],
            keep,
            list(inputs.values()),
        )
        is_coded = self._group and self._group.codec
        is_unusual = bool(logs or hold or has_images or is_coded)
        is_unusual = is_unusual or bool(self._replays and not self._replays())
        watchdog.begin(operations * len(self.layers))  # a graph replays without `run_layers`
        y = ops.run_step(run_layers, step, None if is_unusual else self._graphs)
        watchdog.begin(0)
        if keeps_embedding:
            return np.hstack([y, (x if keep is None else x[keep])[:, -self._hidden :]])
        return y

    def _look_up(self, batch: Batch, states: list[list[LayerState]]) -> dict[str, Floats]:
        inputs = {}
        ids = np.split(batch.ids, np.cumsum([span.tokens for span in batch.spans])[:-1])
        for index, layer in enumerate(self._with_history, len(self._keys)):
            rows = [
                cast(TokenState, own[index]).extend(new.tolist())
                for own, new in zip(states, ids, strict=True)
            ]
            inputs[looked_up(layer)] = self._blocks[layer].mixer.look_up(np.concatenate(rows))
        return inputs

    def _select(
        self, rows: Rows, mixed: Array, x: Array, values: StepValues
    ) -> tuple[Array, Array, StepValues]:
        """What a block's `finish` takes, for some of the tokens."""
        select = self._ops.select
        inputs = {name: select(one, rows) for name, one in values.inputs.items()}
        return select(mixed, rows), select(x, rows), values._replace(inputs=inputs)

    def _finish_in_group(
        self, group: Group, block: AnyBlock, mixed: Array, x: Array, values: StepValues
    ) -> Array:
        """Many rows go in tiles, so that one's gather is on the wire while another computes."""
        ops, rows, most = self._ops, len(x), block.feed_forward.tile_rows
        count = max(-(-rows // most), 1 + (rows >= most // 2))
        if count == 1:
            tiles = [block.finish_in_group(mixed, x, values)]
        else:
            cuts = [range(*pair) for pair in pairwise(rows * i // count for i in range(count + 1))]
            tiles = [block.finish_in_group(*self._select(cut, mixed, x, values)) for cut in cuts]
        waiting: deque[tuple[Steps, Gathering | None]] = deque((tile, None) for tile in tiles)
        done = []
        while waiting:
            tile, gathering = waiting.popleft()
            try:
                parts = tile.send(ops.finish_gather(group, gathering)) if gathering else next(tile)
                waiting.append((tile, ops.begin_gather(group, parts)))
            except StopIteration as end:
                done.append(end.value)
        return done[0] if count == 1 else ops.upload(np.concatenate([*map(ops.download, done)]))

    def _rotations(self, batch: Batch, positions: list[int]) -> list[Floats]:
        if (images := batch.images) and images.positions:
            if len(set(images.positions[0])) == len(positions) == 1:  # text, after an image
                positions = [images.positions[0][0]]
            else:
                axes = np.asarray(images.positions, np.float64)
                return [one.rotation_on_axes(axes, images.sections) for one in self._ropes.values()]
        if len(positions) == 1 and not batch.rope_excess:
            return [rope.rotation_at(positions[0]) for rope in self._ropes.values()]
        at, excess = np.asarray(positions, np.float64), batch.excess_by_row()
        return [rope.rotation(at, excess) for rope in self._ropes.values()]


def _check_ids(batch: Batch, vocabulary: int) -> None:
    if len(batch.ids) != batch.tokens or max(batch.ids) >= vocabulary:
        raise StateError("this model needs a batch to hold the id of each of its tokens")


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
