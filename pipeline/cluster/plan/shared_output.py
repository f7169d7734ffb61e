"""Sharing the output matrix between a ring's two ends, so that one split suits all its work.

Many streams use that matrix for every token, and a prompt hardly at all. If the head had all of it,
it would need fewer layers for the first than for the second.
"""

from contextlib import suppress
from dataclasses import replace

from .choose import Choice, DoesNotFit, choose
from .costs import ModelCosts
from .machines import Goal, Links

_LEAST_WEIGHTS = 1 << 25  # of the matrix. Half of a smaller one is quicker run than sent
_BLOCK = 32
_LINK_SHARE = 0.25  # of the time that the head is spared, which one row of logits may take to come


def with_shared_output(
    choice: Choice, model: ModelCosts, links: Links, goal: Goal, output_in_layers: float
) -> Choice:
    """A ring whose last rank has half of the output matrix too, where that pays; else `choice`.

    If `goal` has counts of layers, they are an even split that this may change.
    """
    parts, machines = choice.layout.parts, choice.layout.machines
    if len(parts) < 2 or not _is_plain(choice) or output_in_layers < 1:
        return choice
    cut = model.vocabulary // (2 * _BLOCK) * _BLOCK
    half, rate = model.output // 2, links.between(machines[-1].name, machines[0].name).bytes_per_s
    is_quick = 4 * cut / rate < _LINK_SHARE * half / machines[0].speeds.memory
    if model.vocabulary * model.hidden < _LEAST_WEIGHTS or not (is_quick or goal.counts):
        return choice
    last = model.layers[-1]._replace(dense=model.layers[-1].dense + half)
    halved = model._replace(layers=(*model.layers[:-1], last), output=half)
    aim = replace(goal, choose_members=False, may_group=False)
    if goal.counts:
        layers = model.place(len(parts), None, output_in_layers / 2)
        aim = replace(aim, counts=tuple(map(len, layers)))
    with suppress(DoesNotFit):
        shared = choose(halved, machines, links, aim, hint=False)
        is_faster = goal.counts or shared.layout.seconds < choice.layout.seconds
        if is_faster and _is_plain(shared) and shared.longest >= choice.longest:
            return shared._replace(notes=choice.notes, other=choice.other, output_cut=cut)
    return choice


def _is_plain(choice: Choice) -> bool:
    """One lap of lone ranks, with all their weights in the memory of their CPUs."""
    return not choice.layout.is_short_of_memory and all(
        not (part.machine.gpu or part.assignment.share) and len(part.assignment.windows) == 1
        for part in choice.layout.parts
    )
