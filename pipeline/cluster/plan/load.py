"""What a set of layers asks of one machine. Each figure is an array, with an entry for each set."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...model.streaming.layout import BUFFER_BYTES, least_budget
from .costs import ModelCosts
from .machines import Goal, Machine, Speeds

Numbers: TypeAlias = NDArray[np.float64]

PROMPT = ANSWER = DEPTH = 256  # tokens in the request that is planned for
MIB = 1 << 20
_SCRATCH = 16 * MIB  # Python's objects, the sockets' buffers and the pieces of a load
_LEAST_EXPERTS = 4
_WHILE_READING = 1.1  # the drive's threads and transfers slow the products by this much
_UNHIDDEN = 0.35  # of the shorter of a prefill's reading and its arithmetic
_HOP_LAYERS = 6  # a batch's way through a rank's threads and sockets, in a layer's overheads
_SAMPLING_BYTES = 48  # choosing a token takes as long as reading this much for each logit


class Sums(NamedTuple):
    """Totals over a set of layers."""

    layers: Numbers
    dense: Numbers
    experts: Numbers
    ops: Numbers  # for a token, with attention at DEPTH
    cache_read: Numbers  # by a token at DEPTH
    cache: Numbers  # held at the planned context
    experts_for_batch: Numbers  # bytes read
    experts_for_chunk: Numbers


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


def pace_of(model: ModelCosts, goal: Goal, ranks: int, laps: int = 1) -> Pace:
    streams = goal.streams if goal.throughput else 1
    batches, chunk = 1 if goal.from_disk else min(ranks, streams), _largest_chunk(model, goal)
    if ranks > 1 and not (goal.chunk or goal.from_disk):  # about what the scheduler takes
        chunk = min(chunk, max(24, round(math.sqrt(4.5 * model.sparsity * PROMPT / (ranks - 1)))))
    return Pace(ranks, laps, batches, streams / batches, min(chunk, PROMPT))


def _largest_chunk(model: ModelCosts, goal: Goal) -> int:
    return goal.chunk or (512 if goal.from_disk else min(int(128 * model.sparsity), 512))


def layer_table(
    model: ModelCosts, goal: Goal, pace: Pace, away: frozenset[int] = frozenset()
) -> Numbers:
    """`[layers, fields of Sums]`. One sequence fills the context, and other streams are short."""
    others = goal.streams - 1 if goal.throughput else 0
    rows = []
    for number, layer in enumerate(model.layers):
        seen = min(DEPTH, layer.window or DEPTH)
        standby = min(2 * layer.experts_used / layer.expert_count, 1) if number in away else 0
        rows.append((
            1,
            layer.dense + int(layer.experts * standby),
            0 if standby else layer.experts,
            layer.ops + seen * layer.position_ops,
            seen * layer.position_bytes,
            layer.cache(goal.context) + others * layer.cache(min(goal.context, PROMPT + ANSWER)),
            layer.experts_read(pace.batch),
            layer.experts_read(pace.chunk),
        ))  # fmt: skip
    return np.array(rows, np.float64)


class Memory(NamedTuple):
    """Bytes."""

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


class Load(NamedTuple):
    """Seconds."""

    step: Numbers  # that a batch of decoding streams spends on this rank
    disk: Numbers  # for which that batch keeps its drive busy
    prefill: Numbers  # for all of the prompt
    memory: Memory


class Loads:
    """The arithmetic for one model."""

    def __init__(self, model: ModelCosts, goal: Goal) -> None:
        self._model, self._from_disk = model, goal.from_disk
        self._layer = max(layer.dense for layer in model.layers)
        self._expert = max(-(-layer.experts // layer.expert_count) for layer in model.layers)
        row = 4 * (model.widest + 3 * model.hidden)
        self._scratch = _SCRATCH + _largest_chunk(model, goal) * row
        self._logits = 16 * model.vocabulary * min(goal.streams if goal.throughput else 1, 32)

    def memory(self, machine: Machine, sums: Sums, is_head: bool, laps: int) -> Memory:
        """Dense weights are kept before experts, since every token reads all of them."""
        unstored = np.maximum(sums.dense + sums.experts - machine.storage, 0)
        scratch, ends = self._scratch + is_head * self._logits, is_head * self._model.ends
        room = machine.memory - scratch - ends - sums.cache
        pinned: Numbers | float = 0.0  # on a GPU, beyond the budgets
        device_spare: Numbers | float = np.inf
        if spill := machine.spill:
            # Of a divided rank, only the processor's layers stream, and the ends are with them.
            divided = spill.after < sums.layers
            share = divided * spill.after / sums.layers
            pinned = share * (sums.dense + sums.experts)
            device_spare = machine.memory - pinned - share * sums.cache
            sums = Sums(*(total * (1 - share) for total in sums))
            room = np.where(divided, spill.memory - scratch - ends - sums.cache, room)
        if machine.expert_slots:
            slots = machine.expert_slots * self._expert
            experts = np.minimum(sums.experts, slots + BUFFER_BYTES)
        elif machine.expert_cache:
            experts = np.minimum(sums.experts, machine.expert_cache)
        else:
            least = _LEAST_EXPERTS * self._expert + BUFFER_BYTES
            experts = np.minimum(sums.experts, np.maximum(room - sums.dense, least))
        dense, streamed, pool = sums.dense, 0 * sums.dense, 0 * sums.dense
        if self._from_disk:
            least_dense = least_budget([self._layer]) + sums.dense // 1000 + 1
            dense = np.minimum(sums.dense, np.maximum(room - experts, least_dense))
            streamed, pool = self._streaming(sums, dense, laps, machine.prefetch)
        missed = (1 - experts / np.maximum(sums.experts, 1)) * (sums.experts > 0)
        return Memory(
            scratch=scratch,
            weights=dense + experts + pinned + ends,
            weight_budget=dense * (dense < sums.dense),
            expert_budget=experts * (experts < sums.experts),
            on_disk=streamed + sums.experts - experts,
            spare=np.minimum(room - experts - dense, device_spare),
            streamed=streamed,
            pool=pool,
            unstored=unstored,
            missed=missed,
        )

    def _streaming(
        self, sums: Sums, budget: Numbers, laps: int, prefetch: bool
    ) -> tuple[Numbers, Numbers]:
        """The streaming layout's `estimate`, for many sets of layers at once."""
        room = np.where(budget < sums.dense, budget - np.minimum(BUFFER_BYTES, budget / 8), budget)
        wanted = 2 if prefetch else 1
        while_others_work = (laps > 1) * sums.layers * (1 - sums.layers / len(self._model.layers))
        slots = np.maximum(np.round(prefetch * while_others_work / laps), wanted)
        slots = np.maximum(np.minimum(slots, sums.layers * room // sums.dense), 1)
        slot = (sums.dense - room) / np.maximum(sums.layers - slots, 1)
        return np.minimum(slot * sums.layers, sums.dense), prefetch * slot * slots

    def load(self, machine: Machine, sums: Sums, is_head: bool, pace: Pace) -> Load:
        memory = self.memory(machine, sums, is_head, pace.laps)
        step, prefill = self._compute(machine.speeds, sums, memory, is_head, pace)
        if spill := machine.spill:
            share = np.minimum(spill.after / sums.layers, 1)
            slow_step, slow_prefill = self._compute(spill.speeds, sums, memory, is_head, pace)
            step = share * step + (1 - share) * slow_step
            prefill = share * prefill + (1 - share) * slow_prefill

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
        self, speeds: Speeds, sums: Sums, memory: Memory, is_head: bool, pace: Pace
    ) -> tuple[Numbers, Numbers]:
        model = self._model
        overhead = speeds.layer_s * (sums.layers + (pace.ranks > 1) * pace.laps * _HOP_LAYERS)
        for_experts = 1 / speeds.memory + memory.missed / speeds.load
        step = (
            overhead
            + (sums.dense + pace.batch * sums.cache_read) / speeds.memory
            + sums.experts_for_batch * for_experts
            + (pace.batch - 1) * sums.ops / speeds.compute
        )
        # A chunk's arithmetic hides about half of its reading.
        chunk = overhead + (sums.dense / speeds.memory + sums.experts_for_chunk * for_experts) / 2
        prefill = pace.chunks * chunk + PROMPT * sums.ops / speeds.compute
        if is_head:
            read = model.output + pace.batch * _SAMPLING_BYTES * model.vocabulary
            ops = (pace.batch - 1) * 2 * model.vocabulary * model.hidden
            step += read / speeds.memory + ops / speeds.compute
        return step, prefill
