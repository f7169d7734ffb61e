"""What every store of experts does, and the one that has them all in memory."""

from collections.abc import Callable
from itertools import accumulate, cycle
from typing import Protocol, TypeAlias

from pipeline.kernels.interface import Array, Matrix, StoredMatrix
from pipeline.kernels.interface.base import Activation, Mlp
from pipeline.kernels.interface.experts import ExpertBiases, Routes
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.files.disk_reader import rows_of
from pipeline.model.files.tensor import row_bytes
from pipeline.model.loader import Loader


class ExpertStore(Protocol):
    """Where a layer's routed experts live and run. It holds no state of any sequence."""

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        """As Ops.run_experts."""

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        """Takes the layer's router, with which an earlier residual stream gives a guess."""


StoreMaker: TypeAlias = Callable[[Loader, int, ExpertsConfig], ExpertStore]


class StoredExperts:
    """A layer's experts in their files. Only the biases are loaded, and nothing is counted so."""

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig) -> None:
        hidden, width, at = load.config.hidden, config.width, f"blk.{layer}.ffn_"
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        self.count = config.count
        self.activation = Activation(config.activation, config.clamp)
        self.biases = ExpertBiases(
            *(load.array(f"{at}{name}_exps.bias") for name in shapes if config.biases)
        )
        self.stacks = [
            load.stored(f"{at}{name}_exps.weight", config.count * rows, columns)
            for name, (rows, columns) in shapes.items()
        ]
        load.ops.prepare(self.stacks[:2], self.stacks[2:])
        load.ops.prepare_experts(self.stacks[0])

    def matrices(self, expert: int) -> list[StoredMatrix]:
        """One expert's gate, up and down."""
        heights = (stack.rows // self.count for stack in self.stacks)
        return [rows_of(s, expert * n, n) for s, n in zip(self.stacks, heights, strict=True)]

    @property
    def bytes_each(self) -> int:
        return sum(m.rows * row_bytes(m.type, m.columns) for m in self.matrices(0))


class ResidentExperts:
    """An ExpertStore with its experts in memory. `held` are the ids to load, if not all."""

    def __init__(
        self, load: Loader, layer: int, config: ExpertsConfig, held: range | None = None
    ) -> None:
        stored = StoredExperts(load, layer, config)
        held = range(config.count) if held is None else held
        experts: list[Mlp | None] = [None] * config.count
        ops = load.ops
        sizes = [ops.matrix_bytes(matrix) for matrix in stored.matrices(0)]
        memory, offsets = ops.memory(len(held) * sum(sizes)), accumulate(cycle(sizes), initial=0)

        def loaded(source: StoredMatrix) -> Matrix:
            matrix = ops.matrix_in(source, memory, next(offsets))
            for first, rows in source.pieces(ops.fill_rows):
                ops.fill(matrix, first, rows)
            return matrix

        for expert in held:
            load.check()
            gate, up, down = map(loaded, stored.matrices(expert))
            experts[expert] = Mlp(gate, up, down, stored.activation)
        load.bytes += len(held) * stored.bytes_each
        self._ops = ops
        self._experts = ops.expert_set(experts, stored.biases)

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        return self._ops.run_experts(h, self._experts, routes, add_to, only)

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        """Resident experts have nothing to read ahead."""
