"""Ranks that die, freeze, go wrong or are told to stop."""

import signal
import subprocess
import time

import psutil
import pytest
import torch

from tests import tiny_models
from tests.processes import GREEDY, eventually, free_peers

ASK = (*GREEDY, "-n", 5, "--json")
FAIL = ("--on-failure", "fail")


def running_ring(launch, tiny, *flags):
    peers = free_peers(3)
    workers = [launch.rank(tiny, rank, peers) for rank in (1, 2)]
    return peers, [launch.rank(tiny, 0, peers, *GREEDY, *flags).await_output(), *workers]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("victim", [1, 2])
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow_unless(victim=[1])
def test_a_lost_worker_is_named_and_the_other_serves_the_next_head(launch, tiny, victim, blow):
    # A death is noticed from the closed connection, so its timeout can be longer than the test.
    timeout = 2 if blow == signal.SIGSTOP else 1000
    peers, ranks = running_ring(launch, tiny, "--peer-timeout", timeout, *FAIL)
    ranks[victim].send_signal(blow)
    ranks[0].ends(1, f"rank {victim} ({peers[victim]}) is lost")
    ranks[victim].kill()
    ranks[victim].wait()
    launch.rank(tiny, victim, peers)
    assert len(launch.rank(tiny, 0, peers, *ASK).json()["tokens"]) == 5


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow_unless(blow=[signal.SIGKILL])
def test_workers_notice_a_lost_head(launch, tiny, blow):
    peers, (head, *workers) = running_ring(launch, tiny, "--peer-timeout", 1.5, *FAIL)
    head.send_signal(blow)
    for worker in workers:
        worker.await_log(f"the head, rank 0 ({peers[0]}), is lost")
    if blow == signal.SIGSTOP:
        head.send_signal(signal.SIGCONT)
        head.ends(1, f"rank 0 ({peers[0]})", "is lost")
    assert len(launch.rank(tiny, 0, peers, *ASK).json()["tokens"]) == 5


@pytest.mark.parametrize("quant", [[], ["--quant", "q8_0"]])
@pytest.mark.parametrize("layer", [0, 1, 2])
@pytest.mark.slow_unless(layer=[1])
def test_a_nan_names_its_rank(launch, tmp_path, layer, quant):
    model = tiny_models.build("llama")
    with torch.no_grad():
        model.model.layers[layer].input_layernorm.weight[3] = torch.nan
    head = launch(
        "-m",
        tiny_models.save_safetensors(model, tmp_path),
        "--local",
        3,
        "--name",
        "m",
        *GREEDY,
        *quant,
    )
    head.ends(
        1, f"error: {('m', 'm-1', 'm-2')[layer]} (", f"layers {layer} to {layer} produced a NaN"
    )
    assert not head.out.strip()


@pytest.mark.slow
def test_a_slow_load_is_waited_for(launch, tiny):
    slow = (
        "import time, pipeline.model.loader as m; load = m.Loader.matrix\n"
        "m.Loader.matrix = lambda *a, **k: time.sleep(0.12) or load(*a, **k)"
    )
    peers = free_peers(2)
    launch.rank(tiny, 1, peers, setup=slow).await_log("waiting for the head")
    head = launch.rank(tiny, 0, peers, *ASK, "--peer-timeout", 1, "--connect-timeout", 2)
    assert len(head.json()["tokens"]) == 5
    assert f"waiting for rank 1 ({peers[1]}) to load" in head.err


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        ("batch.id != 2 and send(self, batch, x)", "number 3 or of another run, and 2 is due"),
        ("send(self, batch, x[:, 1:])", "do not have the shape"),
    ],
)
def test_a_lost_or_damaged_batch_fails_the_run(launch, tiny, tamper, message):
    faulty = (
        "from pipeline.cluster.transport.stage_link import StageLink; send = StageLink.send\n"
        f"StageLink.send = lambda self, batch, x: {tamper}"
    )
    peers = free_peers(3)
    launch.rank(tiny, 1, peers, setup=faulty)
    launch.rank(tiny, 2, peers)
    head = launch.rank(tiny, 0, peers, *ASK, "--chunk-size", 2)
    head.ends(1, f"rank 1 ({peers[1]}) sent a bad batch", message)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow_unless(number=[signal.SIGINT])
def test_a_signal_stops_any_rank_even_in_the_middle_of_a_batch(launch, tiny, number):
    stuck = (
        "import sys, time, pipeline.model.shard as m\n"
        "m.ModelShard.forward = lambda *a: print('computing', file=sys.stderr) or time.sleep(999)"
    )
    peers = free_peers(2)
    worker = launch.rank(tiny, 1, peers, setup=stuck)
    head = launch.rank(tiny, 0, peers, *GREEDY, *FAIL)
    worker.await_log("computing").send_signal(number)
    worker.ends(0)
    head.ends(1, "rank 1")
    for flags, log in (["--local", 2], "computing"), (["--peers", ",".join(peers)], "waiting for"):
        head = launch("-m", tiny, *flags, *GREEDY, setup=stuck).await_log(log)
        head.send_signal(number)
        head.ends(128 + number)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow_unless(number=[signal.SIGKILL])
def test_local_leaves_no_orphans(launch, tiny, number):
    head = launch("-m", tiny, "--local", 3, *GREEDY).await_output()
    workers = psutil.Process(head.pid).children()
    assert len(workers) == 2
    head.send_signal(number)
    eventually(lambda: not any(map(alive, workers)), lambda: "the workers' exit")


def test_an_idle_ring_sleeps_and_still_notices_a_loss(launch, tiny):
    flags = ("--local", 2, "-t", 2, "--chat", "-n", 3, *FAIL)
    head = launch("-m", tiny, *flags, stdin=subprocess.PIPE)
    head.stdin.write(b"hello\n")
    head.stdin.flush()
    eventually(lambda: head.out.endswith("\n"), lambda: head.err)
    ranks = [psutil.Process(head.pid), *psutil.Process(head.pid).children()]
    before = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(1.5)
    used = [sum(rank.cpu_times()[:2]) - was for rank, was in zip(ranks, before, strict=True)]
    assert max(used) < 0.1  # a spinning thread would use all 1.5 s
    ranks[1].kill()
    head.ends(1, "-1 (127.0.0.1")
