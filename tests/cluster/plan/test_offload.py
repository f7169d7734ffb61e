"""What the planning function puts on a GPU."""

import random
from dataclasses import replace

import pytest
from msgspec import structs

from cli.plan import as_text, read_machines
from pipeline import ContextParams
from pipeline.cluster.plan import DoesNotFit
from pipeline.cluster.plan.choose import choose
from pipeline.cluster.plan.layout import CACHE_GROWTH, GPU_SCRATCH
from pipeline.cluster.plan.local_profile import LocalProfiler
from pipeline.cluster.plan.machines import Goal, Gpu, Speeds
from pipeline.cluster.plan.planner import less_reserved, machines_of
from pipeline.cluster.protocol import Timings
from pipeline.errors import InputError
from tests.cluster.plan.synthetic import GIB, MIB, layer, links_of, machine, model_of

DENSE = model_of([layer()] * 24)
MOE = model_of([layer(10 * MIB, experts=320 * MIB, expert_count=32, experts_used=4)] * 12)
FAST = Speeds(5e11, 5e13)


def planned(model, *machines, **goal):
    return choose(model, machines, links_of(machines), Goal(**{"context": 512} | goal))


def with_gpu(size, memory=64 * GIB, name="a", **flags):
    """`size` is what the GPU has beyond its scratch."""
    scratch = planned(DENSE, machine("a", gpu=Gpu(64 * GIB))).layout.parts[0].on_gpu
    scratch -= DENSE.size + 24 * layer().cache(512 + 1024)
    return machine(name, memory, gpu=Gpu(int(size + scratch), FAST, **flags))


def shard(model, one):
    """Its layers on the GPU, those with their experts, and whether each kind of weight streams."""
    _, weights, experts, layers, with_experts, *_ = planned(model, one).plan.assignments[0]
    return layers, with_experts, bool(weights), bool(experts)


def test_a_gpu_takes_as_many_layers_as_fit_and_the_ends_only_with_all():
    sizes = 50, 1100, 2500, 2800
    assert [shard(DENSE, with_gpu(size * MIB))[0] for size in sizes] == [0, 10, 23, 24]
    assert "14 of its 24 layers are on its CPU" in planned(DENSE, with_gpu(1100 * MIB)).notes[0]
    assert not planned(DENSE, with_gpu(3 * GIB)).notes


def test_experts_leave_the_gpu_before_any_layer_does():
    assert shard(MOE, with_gpu(8 * GIB)) == (12, 12, False, False)
    assert shard(MOE, with_gpu(8 * GIB, cpu_moe=True)) == (12, 0, False, False)
    assert shard(MOE, with_gpu(1400 * MIB)) == (12, 3, False, False)
    assert shard(MOE, with_gpu(1400 * MIB, GIB)) == (12, 3, False, True)
    assert shard(MOE, with_gpu(1400 * MIB, layers=99)) == (12, 3, False, False)
    assert shard(MOE, with_gpu(100 * MIB)) == (6, 0, False, False)
    assert shard(MOE, replace(with_gpu(GIB), expert_cache=500 * MIB)) == (12, 12, False, True)
    assert shard(MOE, replace(with_gpu(GIB), expert_cache=GIB)) == (12, 0, False, True)
    assert "routed experts of 9 of its layers" in planned(MOE, with_gpu(1400 * MIB)).notes[0]
    sizes = 0, 400 * MIB, 1400 * MIB, 8 * GIB
    rates = [planned(MOE, with_gpu(size)).layout.decode_rate for size in sizes]
    assert rates == sorted(set(rates))


def test_gpu_layers_is_obeyed_and_only_one_side_streams():
    assert shard(DENSE, with_gpu(GIB, 2 * GIB, layers=8)) == (8, 8, False, False)
    divided = planned(DENSE, with_gpu(GIB, GIB, layers=8)).plan.assignments[0]
    assert 500 * MIB < divided.weight_budget < 800 * MIB
    whole = planned(DENSE, with_gpu(GIB, layers=99)).plan.assignments[0]
    assert (whole.gpu_layers, whole.weight_budget) == (24, (1024 - 200 - 24 * 6) * MIB)
    with pytest.raises(DoesNotFit, match=r"--gpu-layers 8 needs .* on the GPU of rank 0"):
        planned(DENSE, with_gpu(700 * MIB, layers=8))


def test_memory_that_a_gpu_shares_with_the_cpu_counts_once():
    assert shard(DENSE, with_gpu(2 * GIB, 2 * GIB)) == (19, 19, False, False)
    assert shard(DENSE, with_gpu(2 * GIB, 2 * GIB, shares_memory=True)) == (0, 0, True, False)
    assert shard(DENSE, with_gpu(2 * GIB, 4 * GIB, shares_memory=True)) == (19, 19, False, False)
    assert shard(MOE, with_gpu(3 * GIB, 3 * GIB, shares_memory=True)) == (12, 0, False, True)


def test_layers_go_to_the_machine_with_the_gpu():
    plan = planned(DENSE, machine("a"), with_gpu(2 * GIB, name="b")).plan
    assert plan.assignments[1].gpu_layers == 19


@pytest.mark.parametrize("seed", range(120))
def test_a_gpu_of_any_size_takes_nothing_away_and_is_never_overfilled(seed):
    rng = random.Random(seed)
    routed = {"experts": 320 * MIB, "expert_count": 32, "experts_used": 4}
    kinds = [
        layer(rng.randint(10, 200) * MIB, window=rng.choice([0, 128]), **routed if seed % 2 else {})
        for _ in range(2)
    ]
    model = model_of(rng.choices([*kinds, layer()], k=10), context=1 << 16)
    cpus = [machine(name, model.size * 2 ** rng.uniform(-2, 1)) for name in "ab"[: 1 + seed % 3]]
    goal = {"context": 0, "counts": (4, 6) if seed % 3 == 2 else None}
    try:
        before = planned(model, *cpus, **goal).plan
    except DoesNotFit:
        before = None
    gpus = [Gpu(int(2 ** rng.uniform(27, 33)), FAST, rng.random() < 0.4) for _ in cpus]
    ring = [replace(one, gpu=gpu) for one, gpu in zip(cpus, gpus, strict=True)]
    try:
        choice = planned(model, *ring, **goal)
    except DoesNotFit:
        assert before is None
        return
    assert before is None or choice.plan.context >= before.context
    for rank, part in enumerate(choice.layout.parts):
        own, gpu = part.assignment, part.machine.gpu
        layers = [model.layers[at] for at in own.layers]
        there = layers[: own.gpu_layers]
        held = sum(one.dense + CACHE_GROWTH * one.cache(choice.context) for one in there)
        held += sum(one.experts for one in layers[: own.gpu_experts])
        held += model.ends * (rank == 0 and there == layers)
        assert not there or held + GPU_SCRATCH <= part.on_gpu <= gpu.memory
        on_host = part.weights + part.cache + part.scratch - held * (not gpu.shares_memory)
        assert on_host <= part.machine.memory + 1


def test_a_long_sequence_moves_layers_off_the_gpu():
    model, one = DENSE._replace(context=1 << 16), with_gpu(4 * GIB)
    first = planned(model, one, context=0).plan
    assert (first.assignments[0].gpu_layers, first.context) == (24, 1 << 16)
    assert 4096 < first.gpu_context < 1 << 14
    later = planned(model, one, context=0, least_context=1 << 15).plan
    assert (later.assignments[0].gpu_layers, later.gpu_context >= 1 << 15) == (15, True)


def test_ranks_divide_a_gpu_that_they_share_and_auto_spares_a_slow_one():
    plain = LocalProfiler(ContextParams(model="m")).describe()
    ranks = {at: structs.replace(plain, device_pool={gpu: 8000}) for at, gpu in enumerate("xxy")}
    assert [m.gpu.memory for m in machines_of(ranks, {}, None)] == [3800, 3800, 7600]
    less = less_reserved(ranks, 0, 4000, 2000)
    assert [m.gpu.memory for m in machines_of(less, {}, None)] == [2850, 2850, 7600]

    def layers(speeds, **more):
        timed = Timings(speeds=speeds, processor=Speeds(), disk=1e9, drive="")
        return machines_of({0: structs.replace(ranks[0], **more)}, {0: timed}, None)[0].gpu.layers

    slow = Speeds(1e9, 1e10)
    assert layers(slow, gpu_is_optional=True) == 0
    assert layers(slow) is layers(FAST, gpu_is_optional=True) is None


def test_a_file_describes_a_machine_with_a_gpu(tmp_path):
    machines = [machine("a", gpu=Gpu(GIB, FAST, True)), machine("b")]
    (file := tmp_path / "machines.toml").write_text(text := as_text(machines, links_of(machines)))
    assert read_machines(str(file))[0] == machines
    file.write_text(text.replace("shares_memory", "shared"))
    with pytest.raises(InputError, match="gpu: it has the unknown key 'shared'"):
        read_machines(str(file))
