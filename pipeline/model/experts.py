"""The stores in which a layer's routed experts live and run, and the sum of their results.

A token's experts are summed in the binary tree over their ids, so a subtree can run elsewhere. A
subtree is a range of ids that starts at a multiple of a power of two and is that long, or is cut
short by the last expert.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, cycle
from typing import Any, Protocol, TypeAlias, cast, runtime_checkable

import numpy as np

from pipeline.kernels.expert_exchange import Held
from pipeline.kernels.interface import (
    MAX_EXPERTS,
    Activation,
    Array,
    ExpertBiases,
    Floats,
    Matrix,
    Mlp,
    Ops,
    Routes,
    StoredMatrix,
)

from .config.feed_forward import ExpertsConfig, mlp_shapes
from .files.disk_reader import rows_of
from .files.tensor import row_bytes
from .loader import Loader


class ExpertStore(Protocol):
    """Where a layer's routed experts live and run. It holds no state of any sequence."""

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        """As Ops.run_experts."""

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        """Takes the layer's router, with which an earlier residual stream gives a guess."""


@runtime_checkable
class SharedStore(Protocol):
    """A store whose peers come and go, so that only some steps can be a graph's."""

    def replays(self) -> bool:
        """Whether the step at hand can. The answer is the same for all of a rank's layers."""


class SlicedExperts(Protocol):
    """A store that can hold a member's rows of every expert. A group gathers between its halves."""

    def gated(self, h: Array, routes: Routes) -> Array:
        """As Ops.gated_experts."""

    def project(self, hidden: Array, routes: Routes) -> Array:
        """As Ops.sum_experts."""


StoreMaker: TypeAlias = Callable[[Loader, int, ExpertsConfig], ExpertStore]


def mlp_of(matrices: Sequence[Matrix], activation: Activation) -> Mlp:
    """From matrices in the order of `mlp_shapes`."""
    *gate, up, down = matrices
    return Mlp(gate[0] if gate else None, up, down, activation)


class StoredExperts:
    """A layer's experts in their files. Only the biases are loaded, and nothing is counted so."""

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig) -> None:
        self.row_width, at = config.latent or load.config.hidden, f"blk.{layer}.ffn_"
        shapes = mlp_shapes(config.width, self.row_width, config.activation)
        self.count = config.count
        self.activation = Activation(config.activation, config.clamp)
        self.biases = ExpertBiases(
            **{name: load.array(f"{at}{name}_exps.bias") for name in shapes if config.biases}
        )
        self.stacks = [
            load.stored(f"{at}{name}_exps.weight", config.count * rows, columns)
            for name, (rows, columns) in shapes.items()
        ]
        load.ops.prepare(self.stacks[:-1], self.stacks[-1:])
        load.ops.prepare_experts(self.stacks[0])

    def matrices(self, expert: int) -> list[StoredMatrix]:
        """One expert's gate, if it has one, up and down."""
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
            experts[expert] = mlp_of(list(map(loaded, stored.matrices(expert))), stored.activation)
        load.bytes += len(held) * stored.bytes_each
        self._ops = ops
        self._experts = ops.expert_set(experts, stored.biases)
        self.in_c: Held | None = None  # for sharing them with peers
        if ops.backend == "native":
            context = cast(Any, ops).context
            self.in_c = Held(context, self._experts.handle, config.used, stored.row_width)

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        return self._ops.run_experts(h, self._experts, routes, add_to, only)

    def gated(self, h: Array, routes: Routes) -> Array:
        return self._ops.gated_experts(h, self._experts, routes)

    def project(self, hidden: Array, routes: Routes) -> Array:
        return self._ops.sum_experts(hidden, self._experts, routes)

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        """Resident experts have nothing to read ahead."""


class OffloadedExperts:
    """An ExpertStore for a GPU's ops that hands the work to a store on the CPU."""

    def __init__(self, gpu: Ops, cpu: Ops, store: ExpertStore) -> None:
        self._gpu, self._cpu, self._store = gpu, cpu, store

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        gpu, cpu = self._gpu, self._cpu
        h, add_to = cpu.upload(gpu.download(h)), cpu.upload(gpu.download(add_to))
        return gpu.upload(cpu.download(self._store.run(h, self._fetch(routes), add_to, only)))

    def gated(self, h: Array, routes: Routes) -> Array:
        return self._hand_over(cast(SlicedExperts, self._store).gated, h, routes)

    def project(self, hidden: Array, routes: Routes) -> Array:
        return self._hand_over(cast(SlicedExperts, self._store).project, hidden, routes)

    def _hand_over(self, half: Callable[[Array, Routes], Array], x: Array, routes: Routes) -> Array:
        gpu, cpu = self._gpu, self._cpu
        return gpu.upload(cpu.download(half(cpu.upload(gpu.download(x)), self._fetch(routes))))

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        self._store.foresee(lambda x: self._fetch(choose(self._gpu.upload(self._cpu.download(x)))))

    def _fetch(self, routes: Routes) -> Routes:
        gpu = self._gpu
        return self._cpu.upload_routes(gpu.download_ids(routes), gpu.download(routes.weights))


def subtrees(ids: range, count: int) -> list[range]:
    """The fewest that make up `ids`, in a layer of `count` experts."""
    found, start = [], ids.start
    while start < ids.stop:
        size = start & -start or MAX_EXPERTS
        while min(start + size, count) > ids.stop:
            size //= 2
        found.append(range(start, min(start + size, count)))
        start += size
    return found


def partial_sum(ops: Ops, store: ExpertStore, h: Array, routes: Routes, subtree: range) -> Floats:
    """A token with no expert there gets -0.0, the one value that changes no bit of any sum."""
    nothing = ops.upload(np.full(h.shape, -0.0, np.float32))
    return ops.download(store.run(h, routes, nothing, subtree))


def join(parts: Sequence[tuple[range, Floats]], add_to: Floats) -> Floats:
    """`add_to` plus the partial sums of disjoint subtrees, to the bit as if run together.

    May reuse any of the arrays.
    """

    def total(some: Sequence[tuple[int, Floats]]) -> Floats:
        if len(some) == 1:
            return some[0][1]
        bit = (some[0][0] ^ some[-1][0]).bit_length() - 1
        lower = sum(not start >> bit & 1 for start, _ in some)
        return _added(total(some[:lower]), total(some[lower:]))

    ordered = sorted(((ids.start, values) for ids, values in parts), key=lambda part: part[0])
    return _added(add_to, total(ordered)) if parts else add_to


def _added(to: Floats, values: Floats) -> Floats:
    return np.add(to, values, out=to if to.flags.writeable else None)
