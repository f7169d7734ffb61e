"""Layouts in which consecutive ranks share their layers, and their predicted speed.

A group's step is its slowest member's, and four exchanges for each layer. Members keep their
slices in memory, so a layout that would stream counts as missing that much.
"""

from collections.abc import Sequence
from itertools import combinations

from pipeline.comm.probe import LinkSpeed
from pipeline.placement import Share

from .costs import ModelCosts, Sums
from .layout import PROMPT, CostModel, Layout, Part, Predictor, part_of, slowest_of
from .machines import Goal, Links, Machine

_STEPS = 12  # in an average member's share. Coarse, so that noise seldom changes the slices
_TOWARDS_MEMORY = 0.0, 0.25, 0.5, 0.75, 1.0  # how far shares go by memory, and not by speed
_EXPOSED = 0.25  # of the shorter of a prefill's exchanges and its arithmetic


def grouped(ring: Sequence[Machine], size: int) -> list[Sequence[Machine]]:
    return [ring[first : first + size] for first in range(0, len(ring), size)]


def slowest_exchange(group: Sequence[Machine], links: Links) -> LinkSpeed:
    speeds = [links.exchange(a.name, b.name) for a, b in combinations(group, 2)]
    return LinkSpeed(min(one.bytes_per_s for one in speeds), max(one.delay_s for one in speeds))


def lay_out_groups(model: ModelCosts, ring: Sequence[Machine], links: Links, goal: Goal) -> Layout:
    """Each `goal.group` machines in turn are one stage. Shares go by speed as far as they fit."""
    if goal.shares:
        return _layout(model, ring, goal.shares, links, goal)
    rates, sizes = [one.best_rate for one in ring], [one.all_memory for one in ring]
    sizes[0] = max(sizes[0] - model.ends, 1)
    layouts = []
    for blend in _TOWARDS_MEMORY:
        shares = [
            (1 - blend) * rate / sum(rates) + blend * max(size, 1) / sum(sizes)
            for rate, size in zip(rates, sizes, strict=True)
        ]
        layouts.append(_layout(model, ring, shares, links, goal))
        if not layouts[-1].missing:
            break
    return min(layouts, key=lambda layout: layout.missing)


def _layout(
    model: ModelCosts, ring: Sequence[Machine], shares: Sequence[float], links: Links, goal: Goal
) -> Layout:
    predictor, groups = Predictor(model, links, goal), grouped(ring, goal.group)
    pace = predictor.pace(len(groups), 1)
    by_group = [shares[first : first + goal.group] for first in range(0, len(ring), goal.group)]
    totals = [sum(own) * len(model.layers) / sum(shares) for own in by_group]
    if not goal.shares:  # the output matrix counts as some of the first group's layers
        extra = model.output * len(model.layers) / (model.size - model.ends)
        totals = [total * (1 + extra / len(model.layers)) for total in totals]
        totals[0] = max(totals[0] - extra, 1e-9)
    parts: list[Part] = []
    steps, prefills = [], []
    windows = model.place(len(groups), totals)
    for group, own, layers in zip(groups, by_group, windows, strict=True):
        is_first, scale = not parts, _STEPS * len(own) / sum(own)
        weights = tuple(max(round(share * scale), 1) for share in own)
        loads = []
        for member, machine in enumerate(group):
            share = Share(member, weights) if len(group) > 1 else None
            costs = CostModel(model.of(share), goal)
            rows = costs.layer_table(pace, frozenset())[layers.start : layers.stop]
            sums = Sums(*rows.sum(axis=0))
            loads.append(costs.load(machine, sums, is_first, pace, rows))
            part = part_of(machine, (layers,), sums, loads[-1])
            assignment = part.assignment._replace(share=share)
            if share:
                assignment = assignment._replace(expert_budget=None)
                part = part._replace(spare=min(part.spare, -part.on_disk or part.spare))
            parts.append(part._replace(assignment=assignment))
        step = slowest_of(group, [float(load.step) for load in loads])
        prefill = slowest_of(group, [float(load.prefill) for load in loads])
        if len(group) > 1:
            link = slowest_exchange(group, links)
            # The least member hears the most, and the greatest says its part to all the others.
            least, most = min(weights) / sum(weights), max(weights) / sum(weights)
            row_s = max(1 - least, most * (len(group) - 1)) / link.bytes_per_s
            gathered = row_s * sum(model.layers[layer].gathered for layer in layers)
            delays = (4 * len(layers) + 1) * link.delay_s
            logits = 2 * link.delay_s + pace.batch * 4 * model.vocabulary * row_s
            step += delays + pace.batch * gathered + is_first * logits
            both = prefill, pace.chunks * delays + PROMPT * gathered
            prefill = max(both) + _EXPOSED * min(both)
        steps.append(step)
        prefills.append(prefill)
    return predictor.combine([group[0] for group in groups], parts, steps, prefills, pace)
