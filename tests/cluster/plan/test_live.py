"""The planner with real workers."""

import json
import signal
import subprocess
import sys

import pytest

from pipeline import ContextParams, Ring
from pipeline.cluster.plan import Planner, Unreachable
from pipeline.cluster.plan.local_profile import LocalProfiler
from pipeline.model.checkpoint import open_checkpoint
from tests.processes import PATIENCE, ROOT, Launcher, free_peers


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The addresses of a head and two workers with no model, and the workers' processes."""
    launch, peers = Launcher(tmp_path_factory.mktemp("workers")), free_peers(3)
    workers = [launch("--role", "worker", "--listen", peer, "-t", 1) for peer in peers[1:]]
    yield peers, [worker.await_log("waiting for the head") for worker in workers]
    launch.end_all()


def planner_for(model, peers, **options):
    params = ContextParams.of(model=model, peers=peers, threads=1, context=256, **options)
    return Planner(params, open_checkpoint(model), params.named_workers)


def program(name, *flags):
    command = [sys.executable, "-m", f"cli.{name}", "plan", *map(str, flags)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_run_follows_the_plan_that_is_shown(tiny, alone, cluster):
    peers, _ = cluster
    shown = program("ctl", "-m", tiny, "--peers", ",".join(peers), "-t", 1, "-c", 256, "--json")
    assert [rank["name"] for rank in shown["ranks"]] == peers
    assert len({rank["memory_bytes_per_s"] for rank in shown["ranks"]}) == 1  # one machine
    request = {"max_tokens": 8, "temp": 0, "ignore_eos": True}
    with Ring(tiny, peers=peers, threads=1, context=256) as ring:
        assert ring.generate("Hi", **request).tokens == alone.generate("Hi", **request).tokens
        assert ring._engine.start().plan.decode_rate > 0
        for report, rank in zip(ring.ranks(), shown["ranks"], strict=True):
            assert report.layers == rank["layers"]
            assert report.weight_bytes <= rank["weight_bytes"] <= 1.1 * report.weight_bytes


def test_links_between_workers_are_timed_and_a_replan_asks_nobody(tiny, cluster, monkeypatch):
    (head, first, second), _ = cluster
    planner = planner_for(tiny, cluster[0])
    planner.plan([head, first, second])
    assert {(head, first), (first, second)} <= planner.links.known.keys()
    monkeypatch.delattr(LocalProfiler, "call")
    planner.forget(first)
    plan = planner.plan([head, second])
    assert [n for one in plan.assignments for n in one.layers] == list(range(7))
    with pytest.raises(AttributeError, match="call"):  # one that returns is asked again
        planner.plan([head, first, second])


def test_a_fixed_split_times_nothing_and_keeps_the_shares_of_those_left(tiny, cluster, monkeypatch):
    (head, _, second), _ = cluster
    monkeypatch.delattr(LocalProfiler, "time_machine")
    planner = planner_for(tiny, cluster[0], layer_split="1/4/2")
    plans = planner.plan(cluster[0]), planner.plan([head, second]), planner.plan([head])
    counts = [[len(one.layers) for one in plan.assignments] for plan in plans]
    assert counts == [[1, 4, 2], [2, 5], [7]]
    assert plans[0].decode_rate is None


def test_a_member_that_is_absent_or_frozen_is_named(tiny, cluster):
    (head, first, second), (_, process) = cluster
    (absent,) = free_peers(1)
    with pytest.raises(Unreachable, match="no rank listens") as error:
        planner_for(tiny, [head, first, absent]).plan([head, first, absent])
    assert error.value.address == absent

    def stop():
        raise KeyError

    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(Unreachable, match=r"0\.2 s") as error:
            planner_for(tiny, [head, second], peer_timeout=0.2).plan([head, second])
        assert error.value.address == second
        with pytest.raises(KeyError):
            planner_for(tiny, cluster[0], peer_timeout=1e6).plan(cluster[0], stop)
    finally:
        process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_the_bench_runs_the_plan_and_other_splits(tiny):
    machines = "--machine", "threads=1", "--machine", "threads=1 link=1gbit,1ms"
    study = program("bench", "-m", tiny, *machines, "--step", 7, "-n", 2, "--runs", 1, "--json")
    assert [trial["layers"] for trial in study["splits"]] == [[1, 6], [6, 1]]
    assert sum(study["plan"]["layers"]) == 7
    assert study["provenance"]["threads"] == [1, 1]
    assert len(study["plan"]["speed"]) == 2
    assert study["predicted_decode"] < 1000  # since each token waits for that link
