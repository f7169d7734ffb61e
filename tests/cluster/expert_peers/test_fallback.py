"""A peer that is away, lost or of no use changes no token."""

import signal

import pytest

from pipeline import Ring
from pipeline.cluster.experts.link import Link
from tests.cluster.expert_peers.peers import (
    GREEDY,
    PROMPT,
    await_connected,
    bits,
    peer_reports,
    solo,
    start_peer,
    warnings,
)
from tests.processes import free_peers


def runs(ring, model, mode):
    done = ring.generate(PROMPT, **GREEDY)
    assert (done.expert_mode, bits(done)) == (mode, solo(model))


def before_job(monkeypatch, number, act):
    """So that the fault falls between a job and its answer, whatever the machine's speed."""
    send, jobs = Link.send, iter(range(1 << 30))
    monkeypatch.setattr(Link, "send", lambda *a: (next(jobs) == number and act(), send(*a))[1])


@pytest.mark.parametrize("residency", ["both", "peer"])
@pytest.mark.slow_unless(residency=["peer"])
def test_away_at_the_start_then_killed_then_back(
    moe, launch, tmp_path, caplog, monkeypatch, residency
):
    (address,) = free_peers(1)
    options = {"rpc_engine": address, "expert_residency": residency, "connect_timeout": 0.1}
    with Ring(moe, threads=1, **options) as ring:
        runs(ring, moe, "solo")
        peer = start_peer(launch, address, tmp_path)
        await_connected(ring)
        runs(ring, moe, "combined")
        before_job(monkeypatch, 1, peer.kill)
        runs(ring, moe, "solo")
        start_peer(launch, address, tmp_path)
        await_connected(ring)
        runs(ring, moe, "combined")
    away, lost = warnings(caplog)
    assert f"{address} cannot be reached" in away
    assert "Falling back to solo" in away
    assert f"{address} is lost" in lost
    assert ("from disk" in lost) == (residency == "peer")


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
@pytest.mark.slow_unless(fault=["SIGKILL"])
def test_a_peer_lost_within_a_decode_step(moe, launch, tmp_path, caplog, fault):
    (address,) = free_peers(1)
    fails = (
        "import os, signal; from pipeline.kernels.expert_exchange import Answerer\n"
        f"Answerer.answer = lambda *_: os.kill(os.getpid(), signal.{fault})"
    )
    flags = ("--role", "worker", "--listen", address, "--cache-dir", tmp_path)
    launch(*flags, setup=fails).await_log("waiting")
    with Ring(moe, threads=1, rpc_engine=address, peer_timeout=2, draft="none") as ring:
        await_connected(ring)
        runs(ring, moe, "solo")
    assert f"{address} " in warnings(caplog)[0]


def test_a_frozen_peer_among_two(moe, peers, launch, tmp_path, caplog, monkeypatch):
    (address,) = free_peers(1)
    peer = start_peer(launch, address, tmp_path).await_log("waiting")
    with Ring(moe, threads=1, rpc_engine=[address, peers[0]], peer_timeout=1) as ring:
        await_connected(ring)
        before_job(monkeypatch, 0, lambda: peer.send_signal(signal.SIGSTOP))
        assert bits(ring.generate(PROMPT, **GREEDY)) == solo(moe)
        assert any(f"{address} " in text for text in warnings(caplog))
        peer.send_signal(signal.SIGCONT)
        await_connected(ring)
        before = peer_reports(ring)[0]["round_trips"]
        runs(ring, moe, "combined")
        assert peer_reports(ring)[0]["round_trips"] > before


def test_a_peer_that_hangs_in_a_job(moe, launch, tmp_path, caplog):
    (address,) = free_peers(1)
    hangs = (
        "import time, pipeline.system.watchdog as w; w._LEAST_S = 0.5; w.STUCK_TIMEOUTS = 0\n"
        "from pipeline.cluster.experts.service import ExpertShard\n"
        "ExpertShard.run = lambda *_: time.sleep(999)"
    )
    flags = ("--role", "worker", "--listen", address, "--cache-dir", tmp_path)
    launch(*flags, setup=hangs).await_log("waiting")
    with Ring(moe, threads=1, rpc_engine=address, peer_timeout=4) as ring:
        await_connected(ring)
        runs(ring, moe, "solo")
    assert "has made no progress" in warnings(caplog)[0]


def test_a_peer_that_refuses_says_why(moe, launch, tmp_path, caplog):
    (address,) = free_peers(1)
    start_peer(launch, address, tmp_path, "--quant", "q4_0").await_log("waiting")
    with Ring(moe, threads=1, rpc_engine=address) as ring:
        runs(ring, moe, "solo")
    (warning,) = warnings(caplog)
    assert "--quant differs: q4_0 here, none on the head" in warning


def test_a_pattern_that_matches_nothing(moe, tiny, peers, caplog):
    with Ring(moe, threads=1, rpc_engine=peers[0], combined_ot_pattern="ffn_*_exps") as ring:
        runs(ring, moe, "solo")
    with Ring(tiny, threads=1, rpc_engine=peers[0]) as ring:
        runs(ring, tiny, "solo")
    typo, dense = warnings(caplog)
    assert "matches nothing" in typo
    assert "no routed experts" in dense
