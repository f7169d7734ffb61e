"""Plans for batches, and decode steps that are recorded once and then replayed as one graph."""

from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.interface import PAGE_TOKENS, Floats, Run
from pipeline.kernels.interface.recurrent import ScanRun
from pipeline.kernels.interface.step import Graphs, HostStep, Runs, Step

from .base import GpuBase, RowIndex
from .device import Buffer, Launch
from .memory import Array, Pool, power_of_two_for

SEGMENT = 8 * PAGE_TOKENS  # as in src/attention.h
_MOST_TOKENS = 64  # in a recorded step. In a larger one, launches cost little beside the work
_MOST_GRAPHS = 32  # for a stage


class Shape(NamedTuple):
    """A batch's sizes that launches depend on. The last two are rounded up, to change seldom."""

    tokens: int
    runs: int
    segments: int  # of the longest sequence
    table_size: int

    @property
    def tables_at(self) -> int:
        return 4 * self.runs


class Plan(NamedTuple):
    """One layer's view of a batch's numbers, which lie as src/plan.h says."""

    numbers: Array
    shape: Shape
    table_at: int
    pool: Pool


def _numbers(layers: Sequence[Runs], keep: Sequence[int]) -> tuple[Shape, NDArray[np.int32]]:
    """The runs, each layer's table, and then `keep`."""
    paged = next((runs for runs in layers if isinstance(runs[0], Run)), layers[0])
    numbers, counts, row, pages = array("i"), [], 0, 0
    for run in paged:
        start = run.start if isinstance(run, Run) else 0
        if start < 0 or run.tokens < 1:
            raise ValueError("a run is out of range")
        numbers.extend((row, start, run.tokens, pages))
        counts.append(-(-(start + run.tokens) // PAGE_TOKENS))
        row, pages = row + run.tokens, pages + counts[-1]
    segments = power_of_two_for(-(-max(counts) * PAGE_TOKENS // SEGMENT))
    shape = Shape(row, len(counts), segments, max(power_of_two_for(pages), 8 * len(counts)))
    padding = array("i", bytes(4 * shape.table_size))
    for runs in layers:
        end = len(numbers) + shape.table_size
        for index, count in enumerate(counts):
            if isinstance(own := runs[index], ScanRun):
                numbers.append(own.state)
            elif len(table := own.pages[:count]) < count:
                raise ValueError("a run has too few pages")
            else:
                numbers.extend([page or 0 for page in table] if table[0] is None else table)
        numbers.extend(padding[: end - len(numbers)])
    numbers.extend(keep)
    return shape, np.frombuffer(numbers, np.int32)


def _plans(layers: Sequence[Runs], shape: Shape, numbers: Array) -> list[Plan]:
    firsts = (runs[0] for runs in layers)
    slots = (run.state if isinstance(run, ScanRun) else run.pages[-1] for run in firsts)
    return [
        Plan(numbers, shape, shape.tables_at + layer * shape.table_size, slot.pool)
        for layer, slot in enumerate(slots)
    ]


class _Recorded:
    """A step's launches. It becomes a graph when it is first replayed, as many never are."""

    def __init__(self, inputs: list[Array], launches: list[Launch], result: Array) -> None:
        self.inputs, self.launches = inputs, launches
        self.graph: Callable[[], None] | None = None
        self.result: tuple[Buffer, tuple[int, ...]] = result.buffer, result.shape


class GpuSteps(GpuBase):
    """Runs a stage's step on a GPU, and replays small steps whose shape it has seen."""

    def plan(self, runs: Sequence[Runs]) -> list[Plan]:
        shape, numbers = _numbers(runs, ())
        return _plans(runs, shape, self._upload(numbers))

    def run_step(
        self, compute: Callable[[Step], Array], step: HostStep, graphs: Graphs | None
    ) -> Floats:
        shape, numbers = _numbers(step.runs, step.keep or ())
        values = [np.asarray(part, np.float32) for part in (step.x, *step.rotations)]
        key = shape, None if step.keep is None else len(step.keep)
        if shape.tokens > _MOST_TOKENS:
            graphs = None
        if graphs is not None and (recorded := graphs.pop(key, None)) and recorded.launches:
            graphs[key] = recorded  # as the most recent
            for target, part in zip(recorded.inputs, (numbers, *values), strict=True):
                self._write(target, part)
            recorded.graph = recorded.graph or self.device.graph(recorded.launches)
            recorded.graph()
            buffer, result_shape = recorded.result
            return self.download(Array(result_shape, buffer, []))

        inputs = [self._upload(numbers), *map(self._upload, values)]
        keep = None
        if step.keep is not None:
            keep = RowIndex(inputs[0], len(numbers) - len(step.keep), len(step.keep))
        self._results, self._recording = self._scratch, None if graphs is None else []
        try:
            result = compute(Step(inputs[1], inputs[2:], _plans(step.runs, shape, inputs[0]), keep))
            self._flush()
            launches = self._recording
        finally:
            self._results, self._recording, self._pending = self._lasting, None, None
            inputs[1].quantised = None
        if graphs is not None and launches:
            graphs[key] = _Recorded(inputs, launches, result)
            self._recorded.add(graphs[key])
            if len(graphs) > _MOST_GRAPHS:
                del graphs[next(iter(graphs))]
        return self.download(result)

    @cached_property
    def _recorded(self) -> WeakSet[_Recorded]:
        return WeakSet()

    def _forget_steps(self) -> None:
        """A pool is about to move, and recorded steps would keep and use its old buffer."""
        for recorded in self._recorded:
            recorded.launches, recorded.graph = [], None
