"""No plan cuts between layers that share state."""

import random

import pytest

from pipeline.cluster.plan.choose import choose
from pipeline.cluster.plan.machines import Goal, Gpu, Speeds
from pipeline.errors import InputError
from pipeline.placement import check_split, place_layers
from tests.cluster.plan.synthetic import GIB, MIB, layer, links_of, machine, model_of

ILLEGAL = frozenset({3, 4, 5, 7, 8, 9, 11, 12, 13, 14, 15})
MODEL = model_of([layer()] * 16)._replace(illegal_cuts=ILLEGAL)


def planned(machines, **goal):
    return choose(MODEL, machines, links_of(machines), Goal(context=512, **goal))


@pytest.mark.parametrize("seed", range(12))
def test_every_window_begins_at_a_legal_layer(seed):
    rng = random.Random(seed)
    count, memory = rng.randint(2, 7), rng.choice([500 * MIB, 900 * MIB, 8 * GIB])
    machines = [machine(str(i), memory, rng.uniform(0.3, 3)) for i in range(count)]
    goal = {"choose_members": count > 5 or seed % 3 == 0, "throughput": seed % 2 == 1}
    plan = planned(machines, window=rng.choice([None, None, 2]), **goal).plan
    windows = [
        w for lap in zip(*(one.windows for one in plan.assignments), strict=True) for w in lap
    ]
    assert all(windows)
    assert [number for window in windows for number in window] == list(range(16))
    assert not {window.start for window in windows} & ILLEGAL


def test_the_best_legal_cut_is_taken_and_not_the_nearest_to_the_best():
    machines = [machine("a", 1400 * MIB), machine("b", 1100 * MIB, speed=10)]
    assert planned(machines).layout.counts == [6, 10]


@pytest.mark.parametrize("asked", [None, 9])
def test_a_gpu_takes_no_part_of_a_run_of_such_layers(asked):
    gpu = Gpu(1800 * MIB, Speeds(1e12, 1e14), layers=asked)
    choice = planned([machine("a", gpu=gpu)])
    assert choice.plan.assignments[0].gpu_layers in (6, 10)
    assert not asked or "6 layers on its GPU, not the 9" in choice.notes[0]


def test_shares_go_to_the_nearest_legal_cuts_and_numbers_of_layers_are_refused():
    assert place_layers(16, 2, [1, 1.2], illegal=ILLEGAL) == [range(6), range(6, 16)]
    assert [len(one) for one in place_layers(16, 5, illegal=ILLEGAL)] == [1, 1, 4, 4, 6]
    check_split(16, [6, 4, 6], ILLEGAL)
    check_split(16, [1, 1], ILLEGAL)
    with pytest.raises(InputError, match=r"before layer 9.* layer 6 or 10\. .* is 2/8/6"):
        check_split(16, [2, 7, 7], ILLEGAL)
    with pytest.raises(InputError, match="at most 5 parts, too few for 6 ranks"):
        planned([machine(str(i)) for i in range(6)])
