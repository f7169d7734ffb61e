"""The planning function. It is pure: no clock, no file and no socket."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from pipeline.errors import InputError, RingError
from pipeline.kernels.interface import PAGE_TOKENS
from pipeline.options import shown_size
from pipeline.placement import MAX_GROUP, Plan, check_ranks

from .costs import ModelCosts
from .groups import grouped, lay_out_groups, slowest_exchange
from .layout import Layout, Part, Predictor
from .machines import NO_LINK, Goal, Links, Machine
from .search import Search

_RESERVES = (4096, 2048, 1024, 512)  # tokens of cache that are set aside when there is no -c
_CACHE_SHARE = 1 / 8  # of all the memory, which such a reserve may take
_FOR_CONTEXT = 1.05  # how much slower a plan may be that has room for the whole context
_CLEAR_GAIN = 1.1  # that earns another ring a hint, or is worth streaming for
_HALVINGS = 7  # in the search for the longest context that all machines hold
_UNSURE_S = 1e-3  # of each rank's predicted step, however small the model
_WIRED_S = 1e-3  # an exchange that takes longer is over Wi-Fi, whose stalls no timing shows
_MOST_TRIED = 8  # of the fastest machines as one group, where the others may be left out


class DoesNotFit(RingError):
    """Not even streaming fits the model in these machines, which lack `missing` bytes."""

    def __init__(self, message: str, missing: int) -> None:
        super().__init__(message)
        self.missing = missing

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.missing)


class Choice(NamedTuple):
    """The chosen layout, with the context that it holds and notes for the user."""

    layout: Layout
    context: int  # the tokens whose cache the layout counts
    context_that_fits: int
    notes: tuple[str, ...]
    longest: int  # tokens that would fit once layers had left the GPUs
    other: "Choice | None" = None  # the best with groups if this has none, and the other way round
    output_cut: int | None = None  # as in an Assignment
    left_out: tuple[tuple[str, str], ...] = ()  # as in a Plan

    @property
    def plan(self) -> Plan:
        parts = self.layout.parts
        names = tuple(part.machine.name for part in parts)
        assignments = tuple(
            part.assignment._replace(
                output_cut=None if 0 < rank < len(parts) - 1 else self.output_cut
            )
            for rank, part in enumerate(parts)
        )
        rates = self.layout.prefill_rate, self.layout.decode_rate
        rooms = tuple((part.cache, part.spare) for part in parts)
        on_gpus = self.context_that_fits if self.context_that_fits < self.longest else 0
        plan = Plan(names, assignments, self.notes, *rates, rooms, self.longest, on_gpus)
        return plan._replace(left_out=self.left_out)


def choose(
    model: ModelCosts, machines: Sequence[Machine], links: Links, goal: Goal, hint: bool = True
) -> Choice:
    """The best layout, with the first machine as head. With `hint`, notes suggest better rings."""
    lone = replace(goal, group=1)
    if goal.group > 1 and len(machines) > 1:
        try:
            return _choose(model, machines, links, replace(goal, choose_members=False), False)
        except DoesNotFit:
            if machines[0].loaded is None:  # at the start. After a loss, going on matters more
                raise
        choice = _choose(model, machines, links, lone, False)
        note = "the ranks that are left cannot hold the model as groups, so each has its own layers"
        return choice._replace(notes=(note, *choice.notes))
    choice = _choose(model, machines, links, lone, hint)
    if not goal.may_group or not (best := best_groups(model, machines, links, goal)):
        return choice
    gain = choice.layout.seconds / best.layout.seconds
    saved_s = 1 / choice.layout.decode_rate - 1 / best.layout.decode_rate
    is_clear = gain >= _CLEAR_GAIN and saved_s > _UNSURE_S * len(choice.layout.parts)
    is_cut = best.longest < (goal.context or model.context)
    is_roomy = best.longest >= choice.longest / _CLEAR_GAIN
    is_roomy &= not (is_cut and len(best.layout.parts) < len(choice.layout.parts))
    if not (is_clear and is_roomy and _is_wired(best, links)):
        return choice._replace(other=best)
    size = len(best.plan.groups()[0])
    note = (
        f"groups of {size} should be {gain:.1f}x as fast as a plain ring; "
        "--tensor-parallel 1 keeps that"
    )
    left_out = _left_out(model, best.layout, machines, links)
    notes = note, *_on_members(best.layout, machines, left_out), *best.notes
    return best._replace(notes=notes, other=choice, left_out=left_out)


def best_groups(
    model: ModelCosts, machines: Sequence[Machine], links: Links, goal: Goal
) -> Choice | None:
    """The fastest layout with groups, if there can be one. A GPU is too quick for any exchange."""
    able = [one for one in machines if one.can_group and not (one.gpu and one.gpu.layers != 0)]
    if not model.sliced or machines[0] not in able[:1]:
        return None
    rings = []
    if goal.choose_members:
        fastest = [able[0], *sorted(able[1:], key=lambda one: -one.speeds.memory)]
        rings = [(fastest[:size], size) for size in range(2, min(len(able), _MOST_TRIED) + 1)]
    if goal.choose_members or len(able) == len(machines):
        sizes = {min(-(-len(able) // count), MAX_GROUP) for count in range(1, len(able))}
        rings += [(able, size) for size in sorted(sizes)]
    choices = []
    for ring, size in rings:
        if all(_can_exchange(group, links) for group in grouped(ring, size)):
            with suppress(DoesNotFit, InputError):
                aim = replace(goal, group=size, choose_members=False, counts=None)
                choices.append(_choose(model, ring, links, aim, False))
    return min(choices, key=lambda choice: choice.layout.seconds, default=None)


def _can_exchange(group: Sequence[Machine], links: Links) -> bool:
    return len(group) < 2 or slowest_exchange(group, links).delay_s < NO_LINK.delay_s


def _is_wired(choice: Choice, links: Links) -> bool:
    machines = choice.layout.machines
    groups = [machines[one.start : one.stop] for one in choice.plan.groups() if len(one) > 1]
    return all(slowest_exchange(group, links).delay_s < _WIRED_S for group in groups)


def _choose(
    model: ModelCosts, machines: Sequence[Machine], links: Links, goal: Goal, hint: bool
) -> Choice:
    """The best layout for groups of `goal.group`."""
    ring, limit = tuple(machines), goal.context or model.context
    if not goal.choose_members:
        check_ranks(len(model.layers), -(-len(ring) // goal.group), model.illegal_cuts)

    def search(context: int, from_disk: bool, free: bool = goal.choose_members) -> Layout:
        if goal.group > 1:
            return lay_out_groups(model, ring, links, replace(goal, context=context))
        predictor = Predictor(model, links, replace(goal, context=context, from_disk=from_disk))
        return Search(predictor).among(ring) if free else Search(predictor).in_order(ring)

    def at(context: int) -> Layout:
        """Layers stream only if they must, or if that spares the ring a much slower machine."""
        if goal.group > 1:
            return search(context, False)
        streamed = None if _might_hold(model, ring, context) else search(context, True)
        if streamed and not streamed.missing:
            return streamed
        resident = search(context, False)
        if not resident.missing and (goal.counts or not _is_bound_by_memory(model, resident)):
            return resident
        streamed = streamed or search(context, True)
        if resident.missing:
            return min(resident, streamed, key=lambda layout: layout.missing)
        return streamed if streamed.cost * _CLEAR_GAIN < resident.cost else resident

    def with_cpus(layout: Layout, fits: int) -> int:
        may_grow = goal.least_context <= fits < limit
        return max(fits, _context_on_cpus(model, layout, links, goal)) if may_grow else fits

    def roomiest(layout: Layout, context: int, fits: int) -> tuple[Layout, int]:
        """The context comes before speed: every machine that can help to hold it takes part."""
        if not (whole := search(limit, False)).is_short_of_memory:
            return whole, limit
        able = [m for m in ring if m not in layout.machines and not _unfit(model, m, layout, links)]
        everyone = (*layout.machines, *able)[: model.most_stages]
        if len(everyone) == len(layout.parts):
            return layout, context
        low, high, tokens = context, limit, context
        for _ in range(_HALVINGS):
            from_disk = layout.streams_layers
            predictor = Predictor(model, links, replace(goal, context=tokens, from_disk=from_disk))
            tried = Search(predictor).in_order(everyone)
            if tried.missing or (tried.is_short_of_memory and not layout.is_short_of_memory):
                high = tokens
            elif (room := _context_that_fits(model, tried, tokens, limit)) >= fits:
                layout, context, low, fits = tried, tokens, room, room
            else:
                low = fits
            if layout.is_short_of_memory or high <= low * _FOR_CONTEXT:
                break
            tokens = math.isqrt(low * high)
        return layout, context

    context = goal.context or max(_reserve(model, ring), goal.least_context)
    layout = at(context)
    if layout.missing and not goal.context and context > _RESERVES[-1]:
        layout = at(context := _RESERVES[-1])
    if layout.missing:
        raise _does_not_fit(model, layout, context, goal)
    fits = _context_that_fits(model, layout, context, limit)
    if fits < limit and not layout.is_short_of_memory and _might_hold(model, ring, limit):
        roomy = search(limit, False)
        if not roomy.is_short_of_memory and roomy.seconds < layout.seconds * _FOR_CONTEXT:
            layout, context, fits = roomy, limit, limit
    longest = with_cpus(layout, fits)
    if longest < limit and len(layout.parts) < len(ring):
        layout, context = roomiest(layout, context, fits)
        longest = with_cpus(layout, fits := _context_that_fits(model, layout, context, limit))

    left_out = _left_out(model, layout, ring, links)
    notes = [*_on_members(layout, ring, left_out), *_on_windows(model, layout, goal)]
    for rank, part in enumerate(layout.parts):
        notes += _on_gpu(model, rank, part) + _on_streaming(rank, part)
    if longest < limit:
        notes.append(
            f"the memory holds the cache of {longest:,} of the model's {limit:,} tokens, which "
            "bounds a sequence; -c N plans for N"
        )
    if hint and len(ring) > 1 and not (goal.choose_members or goal.counts):
        notes += _hint(layout, search(context, layout.streams_layers, free=True), goal)
    return Choice(layout, context, fits, tuple(notes), longest, left_out=left_out)


def _context_on_cpus(model: ModelCosts, layout: Layout, links: Links, goal: Goal) -> int:
    """What fits without the GPUs whose layers are the plan's to choose. 0 if there are none."""
    ring = [replace(m, gpu=None) if m.gpu and m.gpu.layers is None else m for m in layout.machines]
    if ring == list(layout.machines):
        return 0
    goal = replace(goal, least_context=0, choose_members=False)
    try:
        return _choose(model, ring, links, goal, hint=False).context_that_fits
    except DoesNotFit:
        return 0


def _cache(model: ModelCosts, layers: Sequence[int], context: int) -> int:
    return sum(model.layers[layer].cache(context) for layer in layers)


def _reserve(model: ModelCosts, ring: Sequence[Machine]) -> int:
    """The tokens of cache to plan for without -c. A model's whole context need not fit."""
    room, layers = _CACHE_SHARE * sum(m.all_memory for m in ring), range(len(model.layers))
    tokens = next((n for n in _RESERVES if _cache(model, layers, n) <= room), _RESERVES[-1])
    return min(tokens, model.context)


def _might_hold(model: ModelCosts, ring: Sequence[Machine], context: int) -> bool:
    needed = sum(layer.dense + layer.cache(context) for layer in model.layers)
    return needed <= sum(machine.all_memory for machine in ring)


def _is_bound_by_memory(model: ModelCosts, layout: Layout) -> bool:
    layer = max(layer.dense for layer in model.layers)
    return len(layout.parts) > 1 and any(part.spare < 2 * layer for part in layout.parts)


def _context_that_fits(model: ModelCosts, layout: Layout, context: int, limit: int) -> int:
    for part in layout.parts:
        layers, own = part.assignment.layers, model.of(part.assignment.share)
        room = _cache(own, layers, context) + part.spare
        if _cache(own, layers, limit) > room:
            steps = range(0, limit, PAGE_TOKENS)
            over = bisect_left(steps, True, key=lambda n: _cache(own, layers, n) > room)
            limit = steps[over - 1]
    return max(limit, context)


def label(rank: int, machine: Machine) -> str:
    return machine.label or (f"rank {rank} ({machine.name})" if machine.name else f"rank {rank}")


def _does_not_fit(model: ModelCosts, layout: Layout, context: int, goal: Goal) -> DoesNotFit:
    rank, part = min(enumerate(layout.parts), key=lambda pair: pair[1].spare)
    ends = f" (the embedding and output matrix take {shown_size(model.ends)})" if rank == 0 else ""
    advice = "Raise --max-memory, free some memory or add a machine"
    gpu = part.machine.gpu
    if gpu and part.on_gpu > gpu.memory:
        return DoesNotFit(
            f"--gpu-layers {gpu.layers} needs {shown_size(part.on_gpu)} on the GPU of "
            f"{label(rank, part.machine)}, with the cache of {context:,} tokens, and it has "
            f"{shown_size(gpu.memory)}. Lower it, or leave it to the plan.",
            layout.missing,
        )
    if goal.context and part.cache > -part.spare:
        advice = "Lower -c, try --cache-type q8_0, raise --max-memory or add a machine"
    elif rank and not goal.choose_members:
        advice = "Raise its --max-memory, free some memory there or leave it out"
    how = "even streamed from disk"
    if goal.group > 1:
        how, advice = (
            "since a group's members keep it in memory",
            f"{advice}, or drop --tensor-parallel",
        )
    return DoesNotFit(
        f"the model does not fit, {how}: {shown_size(layout.missing)} of memory "
        f"is missing in all. Beyond its idle process, {label(rank, part.machine)} has "
        f"{shown_size(part.machine.all_memory)}, and needs {shown_size(part.weights)} for weights"
        f"{ends}, {shown_size(part.cache)} for the cache of {context:,} tokens and "
        f"{shown_size(part.scratch)} to work in. {advice}.",
        layout.missing,
    )


def _on_gpu(model: ModelCosts, rank: int, part: Part) -> list[str]:
    """What the plan, and no flag, has kept off a rank's GPU."""
    gpu, assignment = part.machine.gpu, part.assignment
    if not gpu:
        return []
    layers, count = assignment.layers, assignment.gpu_layers or 0
    if gpu.layers is not None and count < min(gpu.layers, len(layers)):
        return [
            f"{label(rank, part.machine)} has {count} layers on its GPU, not the {gpu.layers} of "
            "--gpu-layers, since those after them share state"
        ]
    kept = []
    if count < len(layers) and gpu.layers is None:
        kept.append(f"{len(layers) - count} of its {len(layers)} layers")
    routed = sum(model.layers[at].experts > 0 for at in layers[assignment.gpu_experts : count])
    if routed and not gpu.cpu_moe:
        kept.append(f"the routed experts of {routed} {'more' if kept else 'of its layers'}")
    has = f"{label(rank, part.machine)} has {shown_size(gpu.memory)} on its GPU"
    return [f"{has}, so {' and '.join(kept)} are on its CPU"] if kept else []


def _on_streaming(rank: int, part: Part) -> list[str]:
    if not part.is_short:
        return []
    weight_budget, expert_budget = part.assignment.weight_budget, part.assignment.expert_budget
    kept = [f"{shown_size(weight_budget)} for its layers"] if weight_budget else []
    kept += [f"{shown_size(expert_budget)} for its experts"] if expert_budget else []
    return [
        f"{label(rank, part.machine)} has only {' and '.join(kept)}, so {shown_size(part.on_disk)} "
        "of its weights stream from disk"
    ]


def _unfit(model: ModelCosts, machine: Machine, layout: Layout, links: Links) -> str:
    """Why a machine can have no part in this ring, however fast it is."""
    layer = min(layer.dense for layer in model.layers)
    if machine.all_memory < layer + layout.parts[-1].scratch:
        return f"its {shown_size(machine.all_memory)} of free memory has no room for a layer"
    if machine.storage < layer:
        return "its cache of weights has no room for a layer"
    ends = layout.machines[-1].name, layout.machines[0].name
    if any(links.between(one, machine.name) == NO_LINK for one in ends):
        return "its link to the ring does not work; pipeline-ctl doctor says why"
    return ""


def _left_out(
    model: ModelCosts, layout: Layout, machines: Sequence[Machine], links: Links
) -> tuple[tuple[str, str], ...]:
    chosen = {machine.name for machine in layout.machines}
    faster = "the ring is faster without it; --use-all on the head takes it in"
    left = (machine for machine in machines if machine.name not in chosen)
    return tuple((one.name, _unfit(model, one, layout, links) or faster) for one in left)


def _on_members(
    layout: Layout, machines: Sequence[Machine], left_out: Sequence[tuple[str, str]]
) -> list[str]:
    labels = {machine.name: machine.label or machine.name for machine in machines}
    notes = [f"{labels[name]} is left out: {why}" for name, why in left_out]
    chosen = [machine.name for machine in layout.machines]
    if chosen != [name for name in labels if name in chosen]:
        notes.append(
            f"the ring is faster in the order {', '.join(map(labels.__getitem__, chosen))}"
        )
    return notes


def _on_windows(model: ModelCosts, layout: Layout, goal: Goal) -> list[str]:
    if not goal.window:
        return []
    if len(layout.parts) == 1:
        return ["--n-layer-window changes nothing on a ring of one rank"]
    largest = max(len(window) for part in layout.parts for window in part.assignment.windows)
    if largest <= goal.window:
        return []
    why = "every rank needs a layer in every lap"
    return [
        f"{'some layers share state' if model.illegal_cuts else why}, so windows hold up to "
        f"{largest} layers, not the {goal.window} of --n-layer-window"
    ]


def _hint(layout: Layout, other: Layout, goal: Goal) -> list[str]:
    gain = layout.seconds / other.seconds
    if other.missing or gain < _CLEAR_GAIN:
        return []
    names = [one.label or one.name for one in other.machines]
    left = [name for one in layout.machines if (name := one.label or one.name) not in names]
    how = f"without {', '.join(left)}" if left else f"in the order {', '.join(names)}"
    objective = "throughput" if goal.throughput else "latency"
    return [f"the ring should be {gain:.1f}x as fast {how}; --optimize {objective} allows that"]
