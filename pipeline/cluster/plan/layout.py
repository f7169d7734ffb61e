"""A layout is a ring with its layers assigned. This module predicts its memory and speed.

The CostModel prices many sets of layers at once: each figure is an array, with an entry for each.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.kernels.gpu.base import GpuBase
from pipeline.model.streaming.layout import BUFFER_BYTES, least_budget
from pipeline.placement import Assignment, legal_windows

from .costs import ModelCosts, Numbers, Sums
from .machines import Goal, Gpu, Links, Machine, Speeds

CACHE_GROWTH = 1.25  # a GPU's pools grow by an eighth, and one is copied as it does
PROMPT = ANSWER = DEPTH = 256  # tokens in the request that is planned for
MIB = 1 << 20
_SCRATCH = 16 * MIB  # Python's objects, the sockets' buffers and the pieces of a load
GPU_SCRATCH = 256 * MIB  # its kernels and graphs, and what its driver rounds up
_GPU_COPIES = 8  # of a chunk's activations, whose buffers are rounded up and kept by size
_POOL_STEP = 1024  # tokens
_LEAST_EXPERTS = 4
_WHILE_READING = 1.1  # the drive's threads and transfers slow the products by this much
_UNHIDDEN = 0.35  # of the shorter of a prefill's reading and its arithmetic
_HOP_LAYERS = 6  # a batch's way through a rank's threads and sockets, in a layer's overheads
_HANDOVER_LAYERS = 2  # likewise, from a GPU to the CPU's experts and back
_SAMPLING_BYTES = 48  # choosing a token takes as long as reading this much for each logit

PER_MISSING_BYTE = 1e12  # in seconds, so that a ring that fits beats any that does not
PER_UNSTORED_BYTE = 1.0  # likewise; if there is no other way, that rank's cache says what it lacks
_HANDOVER = 0.15  # of the time, a shared drive idles if its ranks barely read far enough ahead
_REQUESTS = 10  # that a move of weights has in which to pay for itself


class Pace(NamedTuple):
    """How the work is cut on a ring of some size."""

    ranks: int
    laps: int
    batches: int  # of decoding streams, in flight at once
    batch: float  # streams in each
    chunk: int  # prompt tokens in a batch

    @property
    def chunks(self) -> int:
        return -(-PROMPT // self.chunk)


class Offload(NamedTuple):
    """The part of a rank that is on its GPU. Sizes are bytes."""

    sums: Sums
    expert_layers: Numbers  # those of its first layers whose routed experts are there too
    experts: Numbers  # in its memory
    is_whole: Numbers  # 1 if it has every layer, and so the head's ends
    used: Numbers
    spare: Numbers  # below 0 only under --gpu-layers


class _Needs(NamedTuple):
    """What a rank wants beside its layers, in bytes."""

    scratch: float  # on the GPU
    ends: float
    expert_bound: float  # by its own flags; 0 for none
    least_experts: float


class Memory(NamedTuple):
    """How a rank would use its memory and disk, in bytes."""

    scratch: float
    weights: Numbers  # in memory, with the head's ends and the buffers that stream
    weight_budget: Numbers  # 0 if all are in memory
    expert_budget: Numbers  # likewise
    on_disk: Numbers
    spare: Numbers  # below 0 if even streaming does not fit
    streamed: Numbers  # dense weights that each batch reads from disk
    pool: Numbers  # how far ahead of their use they are read
    unstored: Numbers  # of the weights that it must be sent, those that its cache cannot keep
    missed: Numbers  # the share of the experts needed that come from disk
    is_short: NDArray[np.bool_]  # weights are on disk for want of memory
    gpu: Offload | None


class Load(NamedTuple):
    """A rank's predicted times in seconds, and its memory."""

    step: Numbers  # that a batch of decoding streams spends on this rank
    disk: Numbers  # for which that batch keeps its drive busy
    prefill: Numbers  # for all of the prompt
    memory: Memory


class CostModel:
    """Predicts what any set of one model's layers costs a machine."""

    def __init__(self, model: ModelCosts, goal: Goal) -> None:
        self.model, self.goal = model, goal
        self._streams = goal.streams if goal.throughput else 1
        self._chunk = goal.chunk or (512 if goal.from_disk else min(int(128 * model.sparsity), 512))
        self._layer = max(layer.dense for layer in model.layers)
        self._expert = max(-(-layer.experts // layer.expert_count) for layer in model.layers)
        row = 4 * (model.widest + 3 * model.vectors * model.hidden)
        self._scratch = _SCRATCH + self._chunk * row
        self._gpu_scratch = GPU_SCRATCH + _GPU_COPIES * (goal.chunk or GpuBase.chunk_tokens) * row
        self._logits = 16 * model.vocabulary * min(self._streams, 32)

    def pace(self, ranks: int, laps: int) -> Pace:
        goal, chunk = self.goal, self._chunk
        batches = 1 if goal.from_disk else min(ranks, self._streams)
        if ranks > 1 and not (goal.chunk or goal.from_disk):  # about what the scheduler takes
            best = math.sqrt(4.5 * self.model.sparsity * PROMPT / (ranks - 1))
            chunk = min(chunk, max(24, round(best)))
        return Pace(ranks, laps, batches, self._streams / batches, min(chunk, PROMPT))

    def layer_table(self, pace: Pace, away: frozenset[int]) -> Numbers:
        """`[layers, fields of Sums]`. One sequence fills the context, and others are short."""
        context, others = self.goal.context, self._streams - 1
        short = min(context, PROMPT + ANSWER)
        rows = []
        for number, layer in enumerate(self.model.layers):
            seen = min(DEPTH, layer.window or DEPTH)
            standby = min(2 * layer.experts_used / layer.expert_count, 1) if number in away else 0
            routed = layer.experts_read(1)
            rows.append((
                1,
                layer.dense + int(layer.experts * standby),
                0 if standby else layer.experts,
                layer.ops + seen * layer.position_ops,
                seen * layer.position_read,
                layer.cache(context) + others * layer.cache(short),
                layer.experts_read(pace.batch),
                layer.experts_read(pace.chunk),
                layer.ops * routed / (routed + layer.dense),
                _POOL_STEP * (layer.position_bytes + layer.lasting_bytes),
                number in self.model.illegal_cuts,
            ))  # fmt: skip
        return np.array(rows, np.float64)

    def memory(
        self, machine: Machine, sums: Sums, is_head: bool, laps: int, rows: Numbers | None = None
    ) -> Memory:
        """Fills the memory, with dense weights before experts, since every token reads them all.

        `rows` are those of the layer table that a single set's `sums` come from.
        """
        scratch, ends = self._scratch + is_head * self._logits, is_head * self.model.ends
        bound, least = machine.expert_cache or 0, _LEAST_EXPERTS * self._expert + BUFFER_BYTES
        if machine.expert_slots:
            bound = machine.expert_slots * self._expert + BUFFER_BYTES

        gpu, on_cpu, room = None, sums, machine.memory - scratch - ends - sums.cache
        if machine.gpu:
            needs = _Needs(self._gpu_scratch + is_head * self._logits, ends, bound, least)
            gpu = _offload(machine.gpu, machine.memory - scratch, sums, needs, rows)
            # A GPU streams layers only if it has them all. Otherwise the CPU's part does.
            kept = self._kept(gpu.sums.dense, gpu.sums.dense + gpu.spare)
            unkept = gpu.is_whole * (gpu.sums.dense - kept)
            gpu = gpu._replace(used=gpu.used - unkept, spare=gpu.spare + unkept)
            on_cpu = sums.without(gpu.sums)
            shared = gpu.used if machine.gpu.shares_memory else 0
            room = room + gpu.is_whole * ends + gpu.sums.cache - shared

        experts = np.minimum(on_cpu.experts, bound or np.maximum(room - on_cpu.dense, least))
        dense = self._kept(on_cpu.dense, room - experts)
        spare, may_stream = room - experts - dense, on_cpu
        is_short = (dense + experts < on_cpu.dense + on_cpu.experts) * (np.abs(spare) < 1)
        routed, pinned = on_cpu.experts, 0 * dense
        if machine.gpu and gpu:
            may_stream = Sums(*np.where(gpu.is_whole, sums, on_cpu))
            dense = np.where(gpu.is_whole, sums.dense - unkept, dense)
            pinned, is_short = (1 - gpu.is_whole) * gpu.sums.dense, is_short | (unkept > 0)
            if bound:
                routed, experts = sums.experts, experts + gpu.experts
            else:
                pinned = pinned + gpu.experts
            spare = _spare_for_cache(spare, gpu, sums.cache, machine.gpu.shares_memory)

        streamed, pool = 0 * dense, 0 * dense
        if self.goal.from_disk:
            streamed, pool = self._streaming(may_stream, dense, laps, machine.prefetch)
        return Memory(
            scratch=scratch,
            weights=dense + experts + pinned + ends,
            weight_budget=dense * (dense < may_stream.dense),
            expert_budget=experts * (experts < routed),
            on_disk=streamed + routed - experts,
            spare=spare,
            streamed=streamed,
            pool=pool,
            unstored=np.maximum(sums.dense + sums.experts - machine.storage, 0),
            missed=(routed - experts) / np.maximum(sums.experts, 1),
            is_short=is_short,
            gpu=gpu,
        )

    def _kept(self, dense: Numbers, room: Numbers) -> Numbers:
        """The memory that so many bytes of dense weights get."""
        if not self.goal.from_disk:
            return dense
        return np.minimum(dense, np.maximum(room, least_budget([self._layer]) + dense // 1000 + 1))

    def _streaming(
        self, sums: Sums, budget: Numbers, laps: int, prefetch: bool
    ) -> tuple[Numbers, Numbers]:
        """The streaming layout's `estimate`, for many sets of layers at once."""
        room = np.where(budget < sums.dense, budget - np.minimum(BUFFER_BYTES, budget / 8), budget)
        wanted = 2 if prefetch else 1
        while_others_work = (laps > 1) * sums.layers * (1 - sums.layers / len(self.model.layers))
        slots = np.maximum(np.round(prefetch * while_others_work / laps), wanted)
        slots = np.maximum(np.minimum(slots, sums.layers * room // sums.dense), 1)
        slot = (sums.dense - room) / np.maximum(sums.layers - slots, 1)
        return np.minimum(slot * sums.layers, sums.dense), prefetch * slot * slots

    def load(
        self, machine: Machine, sums: Sums, is_head: bool, pace: Pace, rows: Numbers | None = None
    ) -> Load:
        memory = self.memory(machine, sums, is_head, pace.laps, rows)
        hops = (pace.ranks > 1) * pace.laps * _HOP_LAYERS
        if machine.gpu and (gpu := memory.gpu):
            speeds, on_cpu = machine.gpu.speeds, sums.without(gpu.sums)
            handovers = (gpu.sums.layers - gpu.expert_layers) * (sums.experts > 0)
            more = hops + _HANDOVER_LAYERS * handovers
            step, prefill = np.add(
                self._compute(speeds, gpu.sums, 0, is_head * gpu.is_whole, pace),
                self._compute(machine.speeds, on_cpu, more, is_head * (1 - gpu.is_whole), pace),
            )
        else:
            step, prefill = self._compute(machine.speeds, sums, hops, is_head, pace)
        loading = memory.missed / machine.speeds.load
        step = step + sums.experts_for_batch * loading
        prefill = prefill + pace.chunks * sums.experts_for_chunk * loading / 2
        if is_head:
            step += pace.batch * _SAMPLING_BYTES * self.model.vocabulary / machine.speeds.memory

        step = step * np.where(memory.streamed > 0, _WHILE_READING, 1)
        step += machine.repacks * memory.streamed / machine.speeds.load
        reading = memory.streamed / machine.disk
        # An expert is known only once it is needed, so decode waits for it.
        waiting = memory.missed * sums.experts_for_batch / machine.disk
        chunk_reading = reading + memory.missed * sums.experts_for_chunk / machine.disk
        if machine.prefetch:
            ahead = pace.laps * memory.pool / machine.disk
            step = np.maximum(step, reading - ahead + step * pace.laps / sums.layers)
            both = prefill, pace.chunks * chunk_reading
            prefill = np.maximum(*both) + _UNHIDDEN * np.minimum(*both)
        else:
            step, prefill = step + reading, prefill + pace.chunks * chunk_reading
        return Load(step + waiting, reading + waiting, prefill, memory)

    def _compute(
        self, speeds: Speeds, sums: Sums, hops: Numbers | float, ends: Numbers | float, pace: Pace
    ) -> tuple[Numbers, Numbers]:
        """Step and prefill seconds on one device. `hops` adds so many layers' overheads, and
        `ends` is 1 if the device has the output matrix."""
        model, overhead = self.model, speeds.layer_s * (sums.layers + hops)
        read = sums.dense + pace.batch * sums.cache_read + sums.experts_for_batch
        ops = (pace.batch - 1) * (sums.ops + ends * 2 * model.vocabulary * model.hidden)
        step = overhead + (read + ends * model.output) / speeds.memory + ops / speeds.compute
        # A chunk's arithmetic hides about half of its reading.
        chunk = overhead + (sums.dense + sums.experts_for_chunk) / speeds.memory / 2
        return step, pace.chunks * chunk + PROMPT * sums.ops / speeds.compute


def _offload(
    gpu: Gpu, host_room: float, sums: Sums, needs: _Needs, rows: Numbers | None
) -> Offload:
    """What goes on a rank's GPU: first layers with their cache, then their routed experts.

    It is exact for one set of layers with its `rows`. Otherwise the layers count alike.
    """
    totals = None if rows is None else np.cumsum(np.vstack([0 * rows[0], rows]), axis=0)

    def first(count: Numbers) -> Sums:
        if totals is None:
            return Sums(*(total * (count / sums.layers) for total in sums))
        return Sums(*totals[int(count)])

    def most(size: Callable[[Sums], Numbers], room: Numbers | float) -> Numbers:
        if totals is None:
            return np.clip(sums.layers * room // np.maximum(size(sums), 1), 0, sums.layers)
        return np.asarray(np.sum(size(Sums(*totals[1:].T)) <= room), np.float64)

    def size(some: Sums) -> Numbers:
        return some.dense + np.maximum(CACHE_GROWTH * some.cache, some.cache + some.pool_step)

    least = np.minimum(sums.experts, needs.expert_bound or needs.least_experts)
    room: Numbers | float = gpu.memory - needs.scratch
    for_experts: Numbers | float = np.inf  # what the host leaves, if both draw on its memory
    if gpu.shares_memory:
        room = np.minimum(room, host_room - needs.scratch - least)
        for_experts = host_room - needs.scratch - needs.ends - size(sums)

    if gpu.layers is None:
        all_fit = size(sums) + needs.ends <= room
        count = np.where(all_fit, sums.layers, np.minimum(most(size, room), sums.layers - 1))
        count = count * (least <= for_experts)  # or layers must stream, which the CPU does best
    else:
        count = np.minimum(gpu.layers, sums.layers)
    while rows is not None and 0 < count < len(rows) and Sums(*rows[int(count)]).tied:
        count = count - 1
    layers, is_whole = first(count), 1.0 * (count == sums.layers)
    room = room - size(layers) - is_whole * needs.ends

    if gpu.cpu_moe:
        with_experts = 0 * count
    elif needs.expert_bound:
        with_experts = count * is_whole * (least <= room)
    else:
        with_experts = np.minimum(most(lambda some: some.experts, room), count)
        with_experts = with_experts * (sums.experts <= for_experts)
    routed = first(with_experts)
    experts = np.minimum(routed.experts, needs.expert_bound or np.inf)
    part = layers._replace(
        experts=routed.experts,
        ops=layers.ops - layers.expert_ops + routed.expert_ops,
        experts_for_batch=routed.experts_for_batch,
        experts_for_chunk=routed.experts_for_chunk,
        expert_ops=routed.expert_ops,
    )
    used = (count > 0) * (needs.scratch + size(layers) + is_whole * needs.ends + experts)
    spare = np.where(count > 0, room - experts, np.inf)
    return Offload(part, with_experts, experts, is_whole, used, spare)


def _spare_for_cache(on_host: Numbers, gpu: Offload, cache: Numbers, is_shared: bool) -> Numbers:
    """By how much a rank's cache may grow until either side is full, or what both lack."""
    share = gpu.sums.cache / np.maximum(cache, 1)
    rates = CACHE_GROWTH * share, 1 - share + is_shared * CACHE_GROWTH * share
    sides = [
        np.where(rate > 1e-9, spare / np.maximum(rate, 1e-9), np.inf)
        for spare, rate in zip((gpu.spare, on_host), rates, strict=True)
    ]
    lacking = np.minimum(on_host, 0) + np.minimum(gpu.spare, 0)
    return np.where(lacking <= -1, lacking, np.maximum(np.minimum(*sides), 0))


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
    def has_groups(self) -> bool:
        return any(part.assignment.share for part in self.parts)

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


def windows_for(
    counts: Sequence[int], laps: int, illegal: Collection[int] = ()
) -> list[tuple[range, ...]]:
    """Each rank's windows, as even as they can be. No count may be under `laps`."""
    sizes = [c * (lap + 1) // laps - c * lap // laps for lap in range(laps) for c in counts]
    windows = legal_windows(sizes, illegal)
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
            size = self.model.vectors * self.model.hidden * self.goal.bytes_on_link(i, len(ring))
            row_s = size / link.bytes_per_s
            delay += pace.laps * link.delay_s
            for_step.append(pace.laps * pace.batch * row_s)
            # From the last layer, only the prompt's last row goes back to the head.
            for_prompt.append((pace.laps - (i == len(ring) - 1)) * PROMPT * row_s)
        fill = delay + sum(for_prompt) / pace.chunks
        return LinkCosts(delay + sum(for_step), max(for_step), fill, max(for_prompt))

    def layout(self, ring: Sequence[Machine], counts: Sequence[int], laps: int = 1) -> Layout:
        pace = self.pace(len(ring), laps)
        parts, loads, moves = [], [], 0.0
        for rank, windows in enumerate(windows_for(counts, laps, self.model.illegal_cuts)):
            machine = ring[rank]
            layers = [layer for window in windows for layer in window]
            rows = self.table(machine, pace)[layers]
            sums = Sums(*rows.sum(axis=0))
            loads.append(self.load(machine, sums, rank == 0, pace, rows))
            parts.append(part_of(machine, windows, sums, loads[-1]))
            moves += PER_UNSTORED_BYTE * float(loads[-1].memory.unstored)
            if (moving := self.moving(machine)) is not None:
                moves += moving[layers].sum()

        steps, prefills = [float(one.step) for one in loads], [float(one.prefill) for one in loads]
        drives = _by_group([m.drive for m in ring], [float(load.disk) for load in loads])
        return self.combine(ring, parts, steps, prefills, pace, drives, moves)

    def combine(
        self,
        ring: Sequence[Machine],
        parts: Sequence[Part],
        steps: Sequence[float],
        prefills: Sequence[float],
        pace: Pace,
        drives: float = 0.0,
        moves: float = 0.0,
    ) -> Layout:
        """From each stage's seconds, and those of the busiest drive. A group goes by its leader."""
        link_costs = self.link_costs(ring, pace)
        busiest = max(slowest_of(ring, steps), drives, link_costs.busiest)
        round_trip = sum(steps) + link_costs.step
        step = max(round_trip, pace.batches * busiest)
        streaming = [part.machine for part in parts if part.assignment.weight_budget]
        shared = [machine.drive for machine in streaming if machine.drive and machine.prefetch]
        if len(set(shared)) < len(shared):
            step += _HANDOVER * step * (min(round_trip, drives) / max(round_trip, drives)) ** 2
        slowest = max(slowest_of(ring, prefills), link_costs.prefill, drives * pace.chunks)
        prefill = sum(prefills) / pace.chunks + link_costs.fill + (1 - 1 / pace.chunks) * slowest
        seconds = ANSWER * step + (0 if self.goal.throughput else prefill)
        missing = sum(max(-part.spare, 0) for part in parts)
        cost = seconds + moves + PER_MISSING_BYTE * missing
        decode_rate = pace.batches * pace.batch / step
        return Layout(tuple(parts), decode_rate, PROMPT / prefill, seconds, cost)


def part_of(machine: Machine, windows: tuple[range, ...], sums: Sums, load: Load) -> Part:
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


def slowest_of(ring: Sequence[Machine], seconds: Sequence[float]) -> float:
    """The pace of ranks that all work at once, when some may share cores."""
    on_cores = [time * min(m.crowding, 1) for m, time in zip(ring, seconds, strict=True)]
    return max(*seconds, _by_group([m.host for m in ring], on_cores))
