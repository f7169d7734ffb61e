"""A layout is a ring with its layers assigned. This module predicts its memory and speed."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from pipeline.placement import Assignment

from .costs import ModelCosts, Numbers, Sums
from .load import ANSWER, PROMPT, CostModel, Load, Pace
from .machines import Goal, Links, Machine

PER_MISSING_BYTE = 1e12  # in seconds, so that a ring that fits beats any that does not
PER_UNSTORED_BYTE = 1.0  # likewise; if there is no other way, that rank's cache says what it lacks
_HANDOVER = 0.15  # of the time, a shared drive idles if its ranks barely read far enough ahead
_REQUESTS = 10  # that a move of weights has in which to pay for itself


class Part(NamedTuple):
    """One rank of a layout. Sizes are bytes."""

    machine: Machine
    assignment: Assignment
    weights: int  # in memory: with the head's ends, and the buffers that stream
    cache: int
    scratch: int
    spare: int  # below 0 if it does not fit
    on_disk: int  # of its weights
    read: int  # from disk, for each decode step
    step_s: float
    is_short: bool  # weights are on disk for want of memory
    on_gpu: int  # of its weights, cache and scratch


class Layout(NamedTuple):
    """A ring's ranks with their layers, and its predicted speed."""

    parts: tuple[Part, ...]
    decode_rate: float  # tokens a second, over all the goal's streams
    prefill_rate: float
    seconds: float  # that the goal's work takes
    cost: float  # what planning minimises: those seconds, moves of weights and missing memory

    @property
    def machines(self) -> tuple[Machine, ...]:
        return tuple(part.machine for part in self.parts)

    @property
    def counts(self) -> list[int]:
        return [len(part.assignment.layers) for part in self.parts]

    @property
    def laps(self) -> int:
        return len(self.parts[0].assignment.windows)

    @property
    def missing(self) -> int:
        return sum(max(-part.spare, 0) for part in self.parts)

    @property
    def streams_layers(self) -> bool:
        return any(part.assignment.weight_budget for part in self.parts)

    @property
    def is_short_of_memory(self) -> bool:
        return any(part.spare < 0 or part.is_short for part in self.parts)


class LinkCosts(NamedTuple):
    """The seconds that a ring's links take."""

    step: float  # all together, for a batch of decoding streams
    busiest: float  # one link, for that batch
    fill: float  # all together, for a chunk of the prompt
    prefill: float  # the slowest link, for all of the prompt


def windows_for(counts: Sequence[int], laps: int) -> list[tuple[range, ...]]:
    """Each rank's windows, as even as they can be. No count may be under `laps`."""
    sizes = [c * (lap + 1) // laps - c * lap // laps for lap in range(laps) for c in counts]
    windows = [range(a, b) for a, b in pairwise(accumulate(sizes, initial=0))]
    return [tuple(windows[rank :: len(counts)]) for rank in range(len(counts))]


class Predictor(CostModel):
    """Predicts layouts for one model, set of links and goal. The goal's context must not be 0."""

    def __init__(self, model: ModelCosts, links: Links, goal: Goal) -> None:
        super().__init__(model, goal)
        self.links = links
        self._tables: dict[object, Numbers] = {}
        self._sizes = np.array([layer.dense + layer.experts for layer in model.layers], np.float64)

    def table(self, machine: Machine, pace: Pace) -> Numbers:
        key = (pace.batch, pace.chunk) if self.model.sparsity > 1 else (), machine.experts_away
        if key not in self._tables:
            self._tables[key] = self.layer_table(pace, machine.experts_away)
        return self._tables[key]

    def moving(self, machine: Machine) -> Numbers | None:
        """The cost of moving each layer to a machine. None at the first plan, when all load."""
        if machine.loaded is None:
            return None
        seconds = self._sizes * (1 / machine.disk + 1 / machine.speeds.load)
        if not machine.has_model:
            sending = self._sizes / self.links.between(self.links.head, machine.name).bytes_per_s
            sending[list(machine.stored)] = 0
            seconds += sending
        seconds[list(machine.loaded)] = 0
        return seconds / _REQUESTS

    def link_costs(self, ring: Sequence[Machine], pace: Pace) -> LinkCosts:
        if len(ring) == 1:
            return LinkCosts(0, 0, 0, 0)
        delay, for_step, for_prompt = 0.0, [], []
        for i, (sender, receiver) in enumerate(pairwise([*ring, ring[0]])):
            link = self.links.between(sender.name, receiver.name)
            row_s = self.model.hidden * self.goal.bytes_on_link(i, len(ring)) / link.bytes_per_s
            delay += pace.laps * link.delay_s
            for_step.append(pace.laps * pace.batch * row_s)
            # From the last layer, only the prompt's last row goes back to the head.
            for_prompt.append((pace.laps - (i == len(ring) - 1)) * PROMPT * row_s)
        fill = delay + sum(for_prompt) / pace.chunks
        return LinkCosts(delay + sum(for_step), max(for_step), fill, max(for_prompt))

    def layout(self, ring: Sequence[Machine], counts: Sequence[int], laps: int = 1) -> Layout:
        pace = self.pace(len(ring), laps)
        parts, loads, moves = [], [], 0.0
        for rank, windows in enumerate(windows_for(counts, laps)):
            machine = ring[rank]
            layers = [layer for window in windows for layer in window]
            rows = self.table(machine, pace)[layers]
            sums = Sums(*rows.sum(axis=0))
            loads.append(self.load(machine, sums, rank == 0, pace, rows))
            parts.append(_part(machine, windows, sums, loads[-1]))
            moves += PER_UNSTORED_BYTE * float(loads[-1].memory.unstored)
            if (moving := self.moving(machine)) is not None:
                moves += moving[layers].sum()

        link_costs, steps = self.link_costs(ring, pace), [float(load.step) for load in loads]
        prefills = [float(load.prefill) for load in loads]
        drives = _by_group([m.drive for m in ring], [float(load.disk) for load in loads])
        busiest = max(_slowest(ring, steps), drives, link_costs.busiest)
        round_trip = sum(steps) + link_costs.step
        step = max(round_trip, pace.batches * busiest)
        streaming = [part.machine for part in parts if part.assignment.weight_budget]
        shared = [machine.drive for machine in streaming if machine.drive and machine.prefetch]
        if len(set(shared)) < len(shared):
            step += _HANDOVER * step * (min(round_trip, drives) / max(round_trip, drives)) ** 2
        slowest = max(_slowest(ring, prefills), link_costs.prefill, drives * pace.chunks)
        prefill = sum(prefills) / pace.chunks + link_costs.fill + (1 - 1 / pace.chunks) * slowest
        seconds = ANSWER * step + (0 if self.goal.throughput else prefill)
        missing = sum(max(-part.spare, 0) for part in parts)
        cost = seconds + moves + PER_MISSING_BYTE * missing
        decode_rate = pace.batches * pace.batch / step
        return Layout(tuple(parts), decode_rate, PROMPT / prefill, seconds, cost)


def _part(machine: Machine, windows: tuple[range, ...], sums: Sums, load: Load) -> Part:
    memory = load.memory
    expert_budget = int(memory.expert_budget) or None
    if machine.expert_cache or machine.expert_slots:
        expert_budget = machine.expert_cache if sums.experts else None
    gpu = memory.gpu
    on_gpu = (int(gpu.sums.layers), int(gpu.expert_layers)) if gpu else (None, None)
    return Part(
        machine,
        Assignment(windows, int(memory.weight_budget) or None, expert_budget, *on_gpu),
        weights=int(memory.weights),
        cache=int(sums.cache),
        scratch=int(memory.scratch),
        spare=int(memory.spare),
        on_disk=int(memory.on_disk),
        read=int(memory.streamed + memory.missed * sums.experts_for_batch),
        step_s=float(load.step),
        is_short=bool(memory.is_short),
        on_gpu=int(gpu.used) if gpu else 0,
    )


def _by_group(groups: Sequence[str], seconds: Sequence[float]) -> float:
    """The busiest group's seconds. One with no name has a single member."""
    totals: defaultdict[str | int, float] = defaultdict(float)
    for rank, (group, time) in enumerate(zip(groups, seconds, strict=True)):
        totals[group or rank] += time
    return max(totals.values())


def _slowest(ring: Sequence[Machine], seconds: Sequence[float]) -> float:
    """The pace of ranks that all work at once, when some may share cores."""
    on_cores = [time * min(m.crowding, 1) for m, time in zip(ring, seconds, strict=True)]
    return max(*seconds, _by_group([m.host for m in ring], on_cores))
