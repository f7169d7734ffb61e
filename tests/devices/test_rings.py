"""Rings with a stand-in for a GPU: what goes where, and faults. All must give the CPU's bits."""

from functools import cache

import pytest

from pipeline import Ring, RingError
from pipeline.cluster.plan import choose, layout
from pipeline.cluster.plan.costs import model_costs
from pipeline.cluster.plan.layout import CACHE_GROWTH
from pipeline.kernels.gpus import Gpu
from pipeline.model.checkpoint import open_checkpoint
from pipeline.placement import Assignment
from tests.devices.stand_in import setup
from tests.in_process import TOKENS, Model, saved
from tests.processes import GREEDY, eventually, free_peers

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("card")]

USUAL = {"quant": "q8_0", "threads": 1, "draft": "none"}
KIB = 1 << 10


def moe():
    """3 layers of 6 experts, and a shared one."""
    return str(saved("granite-moe-shared"))


def reply(ring, prompt=20):
    done = ring.generate(TOKENS[:prompt], temp=1, seed=3, max_tokens=8, ignore_eos=True)
    return done.tokens, done.logprobs


@cache
def on_cpu(prompt=20):
    with Ring(moe(), **USUAL, device="cpu") as ring:
        return reply(ring, prompt)


def backends(ring):
    return [rank.backend for rank in ring.ranks()]


def placed(ring):
    own = ring._engine.start().plan.assignments[0]
    return own.gpu_layers, own.gpu_experts


@pytest.mark.parametrize(
    ("flags", "backend", "streams"),
    [
        ({}, "gpu", False),
        ({"cpu_moe": True}, "gpu+native", False),
        ({"gpu_layers": 1}, "gpu+native", False),
        ({"expert_slots": 4, "expert_prefetch": "on"}, "gpu+native", True),
        ({"expert_slots": 4, "expert_prefetch": "on", "device": "opencl"}, "gpu", True),
    ],
)
def test_experts_run_wherever_the_flags_put_them(card, flags, backend, streams):
    card()
    with Ring(moe(), **USUAL, **flags) as ring:
        assert reply(ring) == on_cpu()
        assert (backends(ring), bool(ring.ranks()[0].experts)) == ([backend], streams)


def test_layers_stream_into_a_gpu(card):
    card()
    budget = Assignment((range(3),), weight_budget=60 * KIB)
    streamed = Model(moe(), quant="q8_0", assignments=[budget])
    assert (streamed.shards[0].streams, streamed.shards[0].backend) == (True, "gpu")
    whole = Model(moe(), quant="q8_0", device="cpu")
    assert (streamed.logits(TOKENS[:9], 4) == whole.logits(TOKENS[:9], 4)).all()


def test_a_gpu_that_is_too_small_takes_nothing_away(card):
    card(memory=64 * KIB)
    with Ring(moe(), **USUAL) as ring:
        assert (reply(ring), backends(ring)) == (on_cpu(), ["native"])


def test_the_plan_moves_experts_off_a_gpu_as_a_sequence_grows(card, monkeypatch):
    model = model_costs(open_checkpoint(moe()), "q8_0", "f16")
    cache = CACHE_GROWTH * sum(layer.cache(64) for layer in model.layers)
    memory = model.size - model.layers[2].experts + cache + 16 * model.vocabulary + KIB
    card()
    monkeypatch.setattr(Gpu, "memory", lambda *_, **__: int(memory / 0.95))
    monkeypatch.setattr(choose, "_RESERVES", (64,))
    monkeypatch.setattr(layout, "GPU_SCRATCH", 0)
    monkeypatch.setattr(layout, "_GPU_COPIES", 0)
    monkeypatch.setattr(layout, "_POOL_STEP", 0)
    with Ring(moe(), **USUAL) as ring:
        assert (reply(ring), placed(ring), backends(ring)) == (on_cpu(), (3, 2), ["gpu+native"])
        assert (reply(ring, 60), ring.recoveries) == (on_cpu(60), 0)
        assert placed(ring) < (3, 2)


def test_a_draft_model_runs_on_the_gpu_or_says_why_not(card, cue, caplog):
    card()
    with Ring(moe(), **USUAL | {"draft": moe()}) as ring:
        assert reply(ring) == on_cpu()
        assert ring._engine.start().speculator._drafter.shard.backend == "gpu"
        cue.write_text("lost 3")
        assert (reply(ring, 60), backends(ring)) == (on_cpu(60), ["native"])
    card()
    cue.write_text("memory 0")
    with Ring(moe(), **USUAL | {"draft": moe()}, gpu_layers=0) as ring:
        assert reply(ring) == on_cpu()
    assert "the draft model runs on the CPU: opencl:0 is out of memory" in caplog.text


def test_a_kernel_that_differs_is_named_and_auto_goes_on_without_it(card, cue, caplog):
    card(driver="faulty")
    cue.write_text("wrong 0")
    with pytest.raises(RingError, match=r"the kernel \w+.* does not give the results of the CPU"):
        Ring(moe(), **USUAL, device="opencl").__enter__()
    with Ring(moe(), **USUAL, on_failure="fail") as ring:
        assert (reply(ring), backends(ring), placed(ring)) == (on_cpu(), ["native"], (None, None))
        assert ring.recoveries == 0
    assert [line.endswith("going on with the CPU") for line in caplog.messages] == [True]
    assert "the kernel" in caplog.text


@pytest.mark.parametrize(("fault", "backend"), [("memory", "gpu"), ("full", "native")])
def test_no_memory_at_load(card, cue, caplog, fault, backend):
    card()
    cue.write_text(f"{fault} 0")
    with Ring(moe(), **USUAL) as ring:
        assert (reply(ring), backends(ring)) == (on_cpu(), [backend])
    assert "out of memory; going on with half as much of opencl:0" in caplog.text


def test_no_memory_at_load_on_a_named_device_ends_in_that_error(card, cue):
    card()
    cue.write_text("full 0")
    with pytest.raises(RingError, match="opencl:0 is out of memory"):
        Ring(moe(), **USUAL, device="opencl").__enter__()


@pytest.mark.parametrize(
    ("fault", "device", "backend"),
    [
        ("memory 2", "opencl", "gpu"),
        ("full 2", "auto", "native"),
        ("lost 7", "auto", "native"),
        ("lost 8", "auto", "native"),  # in the output matrix, after the batch is back
        ("stuck 7", "auto", "native"),
    ],
)
def test_the_head_recovers_in_mid_reply(card, cue, fault, device, backend):
    card()
    with Ring(moe(), **USUAL, device=device) as ring:
        cue.write_text(fault)
        assert (reply(ring), backends(ring), ring.recoveries) == (on_cpu(), [backend], 1)


@pytest.mark.parametrize(
    ("fault", "flags", "error"),
    [
        ("lost 7", {"device": "opencl"}, "opencl:0 is lost"),
        ("stuck 7", {"device": "opencl"}, "opencl:0 is stuck"),
        ("memory 2", {"on_failure": "fail"}, "opencl:0 is out of memory"),
        ("hang 7", {"peer_timeout": 0.4}, "progress"),
    ],
)
def test_a_head_that_cannot_recover_names_the_fault(card, cue, fault, flags, error):
    card()
    with Ring(moe(), **USUAL, **flags) as ring:
        cue.write_text(fault)
        with pytest.raises(RingError, match=error):
            reply(ring)


@pytest.mark.parametrize(
    ("fault", "device", "afterwards"),
    [
        ("memory 1", "auto", ["native", "gpu"]),
        ("lost 4", "auto", ["native", "native"]),
        ("spin 4", "auto", ["native", "native"]),
        ("spin 4", "opencl", ["native"]),
        ("hang 4", "auto", ["native"]),
    ],
)
def test_a_workers_fault_changes_no_token(launch, cue, fault, device, afterwards):
    peers = free_peers(2)
    launch.rank(moe(), 1, peers, "--device", device, setup=setup(cue=str(cue)))
    with Ring(moe(), **USUAL, peers=peers, layer_split="1/2", peer_timeout=2) as ring:
        assert backends(ring) == ["native", "gpu"]
        cue.write_text(fault)
        assert (reply(ring), ring.recoveries, backends(ring)) == (on_cpu(), 1, afterwards)


def test_a_head_whose_kernel_never_returns_names_it_and_exits(launch, cue):
    flags = "--quant", "q8_0", "--device", "opencl", *GREEDY, "-n", 400
    run = launch("-m", moe(), *flags, setup=setup(cue=str(cue))).await_output()
    cue.write_text("spin 0")
    run.ends(1, "is stuck: it has finished nothing for 0.5 s")


def test_workers_take_a_gpu_each_and_one_that_fails_at_load_is_planned_as_a_cpu(launch, cue):
    def faulty():
        return launch.rank(moe(), 2, peers, setup=setup(cards=2, cue=str(cue), driver="faulty"))

    peers, wanted = free_peers(3), (on_cpu(), ["native", "gpu", "native"])
    cue.write_text("wrong 0")
    launch.rank(moe(), 1, peers, setup=setup(cards=2)).await_log("computing on opencl:0")
    first = faulty().await_log("computing on opencl:1")
    with Ring(moe(), **USUAL, peers=peers, layer_split="1/1/1", peer_timeout=2) as ring:
        assert (reply(ring), backends(ring)) == wanted
        first.await_log("the kernel").kill()
        eventually(lambda: ring.recoveries, lambda: "its loss")
        faulty().await_log("the kernel")  # which now joins a ring that serves
        eventually(lambda: len(ring.ranks()) == 3, lambda: "its return")
        assert (reply(ring), backends(ring)) == wanted


def test_experts_are_shared_between_gpus_and_survive_the_peers(card, launch, cue, caplog):
    [address] = free_peers(1)
    launch("--role", "worker", "--listen", address, "-t", 1, setup=setup(cue=f"{cue}2"))
    card()
    for residency in "both", "peer":
        with Ring(moe(), **USUAL, rpc_engine=address, expert_residency=residency) as ring:
            assert (reply(ring), backends(ring)) == (on_cpu(), ["gpu"])
            assert ring.ranks()[0].expert_peers[0]["round_trips"]
            assert (
                ring._engine.start()._builder.active_ring.runner.peers.links[0].lease.backend
                == "gpu"
            )
            if residency == "peer":
                assert not caplog.messages
                cue.with_name("cue2").write_text("lost 3")
                assert reply(ring) == on_cpu()
                assert "opencl:0 is lost" in caplog.text
