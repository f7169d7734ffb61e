"""The planning function, on machines and models that are only figures."""

import re
from dataclasses import replace
from itertools import combinations, pairwise, permutations

import numpy as np
import pytest

from pipeline.cluster.plan import DoesNotFit
from pipeline.cluster.plan.choose import choose
from pipeline.cluster.plan.costs import Sums
from pipeline.cluster.plan.layout import CostModel, Predictor
from pipeline.cluster.plan.machines import NO_LINK, Goal, Links
from pipeline.cluster.plan.search import Partitioner
from pipeline.errors import InputError
from pipeline.model.streaming.layout import estimate, least_budget
from tests.cluster.plan.synthetic import GIB, MIB, layer, links_of, machine, model_of, random_case

MODEL = model_of([layer()] * 24)
MOE = model_of([layer(10 * MIB, experts=320 * MIB, expert_count=32, experts_used=4)] * 12)


def planned(machines, model=MODEL, links=None, **goal):
    choice = choose(model, machines, links or links_of(machines), Goal(**{"context": 512} | goal))
    parts = choice.layout.parts
    windows = [w for lap in zip(*(p.assignment.windows for p in parts), strict=True) for w in lap]
    assert all(windows)
    assert [n for w in windows for n in w] == list(range(len(model.layers)))
    for part in parts:
        assert part.weights + part.cache + part.scratch <= part.machine.memory
    return choice


def brute_force(model, machines, links, goal):
    predictor, layers = Predictor(model, links, goal), len(model.layers)
    rings = [machines]
    if goal.choose_members:
        others = (o for size in range(len(machines)) for o in permutations(machines[1:], size))
        rings = [(machines[0], *rest) for rest in others]
    for ring in rings:
        for cuts in combinations(range(1, layers), len(ring) - 1):
            counts = [b - a for a, b in pairwise((0, *cuts, layers))]
            for laps in range(1, (min(counts) if goal.from_disk and cuts else 1) + 1):
                yield predictor.layout(ring, counts, laps)


@pytest.mark.parametrize("throughput", [False, True])
@pytest.mark.parametrize("choose_members", [False, True])
@pytest.mark.parametrize(("memory", "slack"), [(6, 1.005), (1.2, 1.005), (0.15, 1.03)])
def test_no_other_layout_is_faster(throughput, choose_members, memory, slack):
    for seed in range(4):
        model, machines, links = random_case(seed, 3, 9, memory)
        goal = Goal(throughput, choose_members, 1024)
        found = choose(model, machines, links, goal, hint=False).layout
        goal = replace(goal, from_disk=found.streams_layers)
        best = min(layout.cost for layout in brute_force(model, machines, links, goal))
        assert best <= found.cost * (1 + 1e-9) <= best * slack


@pytest.mark.parametrize("throughput", [False, True])
def test_the_search_among_many_machines_comes_near_the_best_ring(throughput):
    for seed in range(3):
        model, machines, links = random_case(seed, 5, 12, 2.5)
        goal = Goal(throughput, True, 1024)
        predictor = Predictor(model, links, goal)
        partitioner = Partitioner(predictor)
        rings = [(machines[0], *rest) for n in range(5) for rest in permutations(machines[1:], n)]
        best = min(predictor.layout(ring, partitioner.cuts(ring)[0]).cost for ring in rings)
        assert choose(model, machines, links, goal).layout.cost <= 1.1 * best


def test_64_machines_and_126_layers():
    model, machines, links = random_case(0, 64, 126, 3)
    named = planned(machines, model, links).layout
    chosen = planned(machines, model, links, choose_members=True).layout
    assert named.machines == tuple(machines)
    assert len(chosen.parts) < 64
    assert chosen.seconds < named.seconds


def test_one_stream_wants_the_fast_machine_and_many_want_both():
    machines = [machine("slow"), machine("fast", speed=2)]
    assert planned(machines).layout.counts == [1, 23]
    assert planned(machines, throughput=True).layout.counts in ([7, 17], [8, 16])
    assert planned([machine("a"), machine("b")]).layout.counts == [12, 12]


def test_the_heads_output_matrix_and_uneven_layers_count():
    machines = [machine("a"), machine("b")]
    large_ends = model_of(MODEL.layers, ends=3 * GIB)
    assert planned(machines, large_ends, throughput=True).layout.counts[0] <= 9
    uneven = model_of([layer(300 * MIB)] * 6 + [layer()] * 18, ends=MIB)
    assert planned(machines, uneven).layout.counts == [6, 18]


def test_a_longer_context_moves_layers_off_a_small_machine():
    machines = [machine("big"), machine("small", 2 * GIB, speed=1.3)]
    short, long = (planned(machines, context=n).layout for n in (512, 32768))
    assert (short.counts[1], long.counts[1]) == (19, 8)
    assert long.parts[1].cache == 8 * 32768 * 4096


def test_a_slow_machine_is_left_out_only_if_that_is_allowed():
    machines = [machine("a", 2 * GIB), machine("far"), machine("b", 2 * GIB)]
    links = links_of(machines, far=(1e6, 0.05))
    named = planned(machines, links=links)
    assert named.plan.members == ("a", "far", "b")
    assert re.fullmatch(r"the ring should be \d\.\dx as fast without far; .*", *named.notes)
    chosen = planned(machines, links=links, choose_members=True)
    assert chosen.plan.members == ("a", "b")
    why = "the ring is faster without it; --use-all on the head takes it in"
    assert (chosen.notes, chosen.plan.left_out) == ((f"far is left out: {why}",), (("far", why),))
    assert planned(machines[::2]).notes == ()


def test_the_order_avoids_a_link_that_does_not_work():
    machines = [machine(name, 900 * MIB, disk=1e7) for name in "abcd"]
    links = Links("a", {("b", "c"): NO_LINK})
    choice = planned(machines, links=links, choose_members=True)
    assert choice.plan.members in (tuple("abdc"), tuple("acdb"))
    assert "faster in the order" in choice.notes[0]


def test_a_smaller_datatype_makes_a_slow_link_worth_having():
    machines = [machine("a"), machine("b", speed=1.5)]
    links = links_of(machines, rate=4e5)
    sizes = [
        len(planned(machines, links=links, choose_members=True, value_bytes=(n, n)).layout.parts)
        for n in (4.0, 0.5)
    ]
    assert sizes == [1, 2]


def test_the_missing_memory_is_just_what_makes_it_fit():
    machines = [machine("a"), machine("b", 50 * MIB)]
    with pytest.raises(DoesNotFit, match=r"MiB of memory is missing.*rank 1 \(b\) has 50") as error:
        planned(machines)
    missing = error.value.missing
    planned([machines[0], machine("b", 50 * MIB + missing)])
    with pytest.raises(DoesNotFit):
        planned([machines[0], machine("b", 50 * MIB + missing - 1)])
    with pytest.raises(DoesNotFit, match="Lower -c"):
        planned([machine("a", 4 * GIB)], context=1 << 17)
    with pytest.raises(InputError, match="24 layers, too few for 25 ranks"):
        planned([machine(str(n)) for n in range(25)])


def test_a_model_starts_although_its_whole_context_would_not_fit():
    model = model_of(MODEL.layers, context=1 << 17)
    choice = planned([machine("a", 4 * GIB)], model, context=0)
    fits = choice.context_that_fits
    assert not choice.layout.streams_layers
    assert f"{fits:,} of the model's 131,072" in choice.notes[0]
    assert not planned([machine("a", 4 * GIB)], model, context=fits).layout.streams_layers
    assert planned([machine("a", 4 * GIB)], model, context=fits + 64).layout.streams_layers
    # Where it costs no speed, the layers go to where the whole context has room.
    choice = planned([machine("a", 14 * GIB), machine("b", 3 * GIB)], model, context=0)
    assert (choice.context_that_fits, choice.notes) == (1 << 17, ())


def test_ranks_that_stream_take_laps_if_their_drives_can_work_at_once():
    own = [machine(name, 900 * MIB) for name in "ab"]
    layout = planned(own).layout
    assert layout.laps > 1
    assert all(part.assignment.weight_budget for part in layout.parts)
    shared = planned([replace(m, drive="one") for m in own]).layout
    assert shared.decode_rate <= own[0].disk / sum(part.read for part in shared.parts)
    assert layout.decode_rate > 1.5 * shared.decode_rate
    assert planned([replace(m, prefetch=False) for m in own]).layout.laps == 1
    assert planned(own, links=links_of(own, delay=2.0)).layout.laps == 1


@pytest.mark.parametrize("counts", [None, (10, 14)])
@pytest.mark.parametrize("window", [1, 2, 5, 24])
def test_a_given_window_is_kept(counts, window):
    choice = planned([machine("a"), machine("b")], window=window, counts=counts)
    largest = max(len(w) for one in choice.plan.assignments for w in one.windows)
    assert (choice.layout.laps == 1) == (window == 24)
    assert tuple(choice.layout.counts) == (counts or (12, 12))
    if counts and window == 1:
        assert largest == 2
        assert "windows hold up to 2 layers" in choice.notes[0]
    else:
        assert largest <= window
        assert not choice.notes


@pytest.mark.parametrize("laps", [1, 2, 4])
@pytest.mark.parametrize("prefetch", [True, False])
def test_what_streams_is_predicted_as_the_streamer_has_it(laps, prefetch):
    cost_model, sizes = CostModel(MODEL, Goal(from_disk=True)), [100 * MIB] * 12
    sums = Sums(*np.array([12, sum(sizes), *[0] * (len(Sums._fields) - 2)], float))
    for memory in range(0, 1200, 150):
        found = cost_model.memory(machine("a", memory * MIB, prefetch=prefetch), sums, False, laps)
        assert found.weight_budget >= least_budget(sizes)
        theirs = estimate(sizes, int(found.weight_budget), laps, 0.5, prefetch)
        assert found.streamed == pytest.approx(theirs.streamed, rel=0.15)


def test_experts_stream_before_dense_weights_do():
    def budgets(memory=64 * GIB, **flags):
        return planned([machine("a", memory, **flags)], MOE).plan.assignments[0][1:3]

    assert budgets() == (None, None)
    weights, experts = budgets(2 * GIB)
    assert weights is None
    assert 1.5 * GIB < experts < 2 * GIB - 320 * MIB
    weights, experts = budgets(420 * MIB)
    assert weights < 120 * MIB
    assert experts == 48 * MIB
    assert budgets(expert_cache=GIB) == (None, GIB)
    assert budgets(GIB, expert_slots=8) == (None, None)
    assert budgets(2 * GIB, experts_away=frozenset(range(12))) == (None, None)
    with pytest.raises(DoesNotFit):
        budgets(GIB, expert_cache=GIB)


def test_only_the_active_experts_cost_time():
    dense = model_of([layer(50 * MIB)] * 12)
    rates = [planned([machine("a")], model).layout.decode_rate for model in (MOE, dense)]
    assert rates[0] == pytest.approx(rates[1])


def test_a_worker_gets_no_more_than_its_disk_can_keep():
    machines = [machine("a"), machine("b", speed=3, has_model=False, storage=550 * MIB)]
    assert planned(machines).layout.counts == [19, 5]


def test_after_a_loss_few_weights_move():
    held = {"a": range(8), "c": range(16, 24)}
    head, worker = (
        machine(name, loaded=frozenset(layers), stored=frozenset(layers), has_model=name == "a")
        for name, layers in held.items()
    )
    links = links_of([head, worker], rate=1e7)
    assert planned([head, worker], links=links).layout.counts == [16, 8]
    # What its disk has kept from an earlier plan need not travel again.
    worker = replace(worker, stored=frozenset(range(24)))
    assert planned([head, worker], links=links).layout.counts == [12, 12]


@pytest.mark.parametrize("memory", [2.5, 4, 8, 40])
@pytest.mark.parametrize("may_group", [False, True])
def test_no_worker_is_left_out_while_the_context_is_cut(memory, may_group):
    model = model_of([layer()] * 16, context=1 << 17)  # whose cache takes 8 GiB
    machines = [machine("a", memory * GIB), *(machine(n, 2 * GIB, speed=0.3) for n in "bc")]
    machines.append(machine("full", 50 * MIB))
    links, goal = links_of(machines), Goal(choose_members=True, may_group=may_group)
    chosen, alone = (choose(model, ring, links, goal) for ring in (machines, machines[:1]))
    left = dict(chosen.left_out)
    assert "has no room for a layer" in left.pop("full")
    assert chosen.longest == model.context or not left
    assert chosen.longest > alone.longest or (alone.longest, len(left)) == (model.context, 2)
    assert not chosen.layout.is_short_of_memory
