"""Workers that come while a ring serves: it changes only once they are ready."""

import logging
import time
from types import SimpleNamespace

import psutil
import pytest

from pipeline import Ring
from pipeline.address import parse_address
from pipeline.cluster.launch import local
from pipeline.cluster.plan import Planner
from pipeline.comm.keys import create_key_file
from pipeline.comm.network import AddressBook
from pipeline.engine.lifecycle import recovery
from pipeline.engine.lifecycle.builder import RingBuilder
from pipeline.model.embedding_and_lm_head import EmbeddingAndLmHead
from pipeline.placement import place_layers
from tests.processes import eventually, free_peers

PROMPT = "the user is in the room " * 9
SAMPLED = {"temp": 1, "seed": 3, "max_tokens": 20, "ignore_eos": True}
ENDLESS = SAMPLED | {"max_tokens": 100_000}


@pytest.fixture
def teardowns(monkeypatch):
    """For each whole ring that is ended, how many tokens each of its requests had been given."""
    ended, tear_down = [], RingBuilder.tear_down

    def counted(self, error):
        if self.is_whole:
            requests = self.request_queue.scheduled
            ended.append([len(one.tokens) - one.prompt_length for one in requests])
        tear_down(self, error)

    monkeypatch.setattr(RingBuilder, "tear_down", counted)
    return ended


def member(ring, address):
    return next(one for one in ring._engine.status().members if one.address == address)


@pytest.mark.slow
def test_a_worker_that_cannot_serve_never_costs_the_ring_anything(
    launch, tiny, alone, tmp_path, teardowns, caplog
):
    peers = free_peers(3)

    def worker(*flags, **settings):
        place = ("--rank", 1, "--peers", ",".join(peers), "--cache-dir", tmp_path / "cache")
        return launch("-t", 1, *place, *flags, **settings)

    def turned_away(process, reason):
        eventually(lambda: reason in member(ring, peers[1]).reason, lambda: ring._engine.status())
        assert ring.generate(PROMPT, **SAMPLED).cached_tokens > 0
        assert (ring._engine.status().state, teardowns) == ("serving", [])
        process.kill()
        process.wait()

    raises = "from pipeline.errors import RingError\ndef fail(*a, **k): raise RingError({!r})\n"
    first, _ = worker("-m", tiny), launch.rank(tiny, 2, peers)
    options = {"layer_split": "1/3/3", "threads": 1, "prefix_cache": "on", "peer_timeout": 4}
    with Ring(tiny, peers=peers, **options) as ring:
        first.kill()
        eventually(lambda: ring.recoveries, lambda: ring._engine.status())
        ring.generate(PROMPT, **SAMPLED)
        turned_away(worker("--cache-limit", "1KiB"), "--cache-limit is 1")
        turned_away(worker("--quant", "q4_0"), "--quant differs")
        turned_away(worker("--max-memory", "1KiB"), "does not fit")
        setup = "import pipeline.model.loader as m; m.Loader.matrix = fail"
        turned_away(worker(setup=raises.format("no device memory") + setup), "no device memory")
        setup = "import pipeline.model.shard as m; m.ModelShard.forward = fail"
        turned_away(worker(setup=raises.format("a lost device") + setup), "a lost device")
        setup = "import pipeline.cluster.plan.local_profile as m; m.LocalProfiler.time_link = fail"
        turned_away(worker(setup=raises.format("no route") + setup), "no route")
        assert "going on without" in caplog.text

        worker()
        eventually(lambda: len(ring.ranks()) == 3, lambda: ring._engine.status())
        assert (len(teardowns), ring.recoveries) == (1, 1)
        expected = alone.generate(PROMPT, **SAMPLED)
        assert ring.generate(PROMPT, **SAMPLED).logprobs == expected.logprobs


def test_a_worker_gets_and_loads_its_weights_while_requests_run(
    launch, tiny, alone, tmp_path, teardowns, monkeypatch
):
    peers, gate = free_peers(2), tmp_path / "gate"
    held_up = (
        "import os, sys, time; from pipeline.cluster.weights.cache import Store\n"
        "def write(*args, real=Store.write):\n"
        "    print('a piece has come', file=sys.stderr)\n"
        f"    while not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
        "    real(*args)\n"
        "Store.write = write"
    )
    first = launch.rank(tiny, 1, peers)
    with Ring(
        tiny, peers=peers, layer_split="3/4", threads=1, peer_timeout=4, chunk_size=8
    ) as ring:
        first.kill()
        eventually(lambda: ring.recoveries, lambda: ring._engine.status())
        running = ring.stream(PROMPT, **ENDLESS)
        place = ("--rank", 1, "--peers", ",".join(peers), "--cache-dir", tmp_path / "cache")
        bare = launch("-t", 1, *place, setup=held_up).await_log("a piece has come")
        expected = alone.generate(PROMPT, **SAMPLED)
        assert ring.generate(PROMPT, **SAMPLED).logprobs == expected.logprobs
        assert "being made ready" in member(ring, peers[1]).reason
        gate.touch()
        bare.await_log("loaded layers 3 to 6")
        assert not teardowns

        def embed(self, tokens, real=EmbeddingAndLmHead.embed):
            time.sleep(0.1 * (len(tokens) > 1 and not teardowns))
            return real(self, tokens)

        monkeypatch.setattr(EmbeddingAndLmHead, "embed", embed)
        prefill = ring.stream([5] * 160, **ENDLESS)
        eventually(lambda: ring._engine.monitor.requests()[0] == 2, lambda: "a second request")
        monkeypatch.setattr(recovery, "_LONGEST_WAIT_S", 0)
        eventually(lambda: len(ring.ranks()) == 2, lambda: ring._engine.status())
        running.cancel()
        prefill.cancel()
        assert min(teardowns[0]) > 0  # the prefill was let finish
        assert running.result().logprobs[:20] == expected.logprobs
        assert (len(teardowns), bare.err.count("loaded layers")) == (1, 1)


@pytest.mark.slow
def test_a_worker_that_returns_at_another_address_is_listed_once(
    launch, tiny, tmp_path, monkeypatch
):
    def listed():
        return [one.address for one in ring._engine.status().members[1:]]

    def join(address):
        announced.append(address)
        return launch("-m", tiny, "--role", "worker", "--listen", address, "--cluster-key", key)

    create_key_file(key := str(tmp_path / "key"))
    (own, old, neighbour, new), announced = free_peers(4), []
    finder = SimpleNamespace(addresses=announced.copy, close=lambda: None)
    monkeypatch.setattr("pipeline.cluster.discovery.Finder", lambda params: finder)
    monkeypatch.setattr(Planner, "_fixed_layers", lambda self, ring: place_layers(7, len(ring)))
    monkeypatch.setattr(AddressBook, "_ring_address", lambda *_: parse_address(own))
    first, _ = join(old), join(neighbour)
    with Ring(tiny, discover=True, discover_wait=0.1, cluster_key=key, peer_timeout=4) as ring:
        eventually(lambda: len(ring.ranks()) == 3, listed)
        first.kill()
        eventually(lambda: len(ring.ranks()) == 2, listed)
        assert listed() == [neighbour, old]
        announced.append(neighbour.replace("127.0.0.1", "localhost"))  # which is no third worker
        join(new)
        eventually(lambda: len(ring.ranks()) == 3, listed)
        assert listed() == [neighbour, new]


@pytest.mark.slow
def test_a_local_worker_that_dies_is_started_again(tiny, alone, caplog, monkeypatch):
    monkeypatch.setattr(local, "_FIRST_PAUSE_S", 0.1)
    caplog.set_level(logging.INFO, "pipeline.cluster.launch.local")
    others = set(psutil.Process().children())
    with Ring(tiny, local=2, threads=1, peer_timeout=4) as ring:
        for deaths in 1, 2:
            (worker,) = set(psutil.Process().children()) - others
            worker.kill()
            eventually(
                lambda deaths=deaths: (ring.recoveries, len(ring.ranks())) == (deaths, 2),
                lambda: ring._engine.status(),
            )
        expected = alone.generate(PROMPT, **SAMPLED)
        assert ring.generate(PROMPT, **SAMPLED).logprobs == expected.logprobs
    assert caplog.text.count("starting rank 1 again") == 2
    assert set(psutil.Process().children()) <= others


def test_a_worker_that_is_left_out_is_told_why_and_use_all_takes_it_in(launch, tiny):
    peers = free_peers(2)
    worker = launch.rank(tiny, 1, peers, "--name", "attic")
    flags = "--optimize", "latency", "--tensor-parallel", 1, "--name", "desk", "-p", "hi", "-n", 3
    why = "the ring is faster without it; --use-all"
    launch.rank(tiny, 0, peers, *flags).ends(0, f"attic ({peers[1]}) is left out: {why}")
    worker.await_log(f"left out by the head, desk ({peers[0]}): {why}")
    head = launch.rank(tiny, 0, peers, *flags, "--use-all")
    head.ends(0, "desk  runs layers 0 to", "attic runs layers", "6 on CPU (", "predicted: prefill")


def test_machines_keep_their_names_through_a_recovery(launch, tiny):
    peers = free_peers(3)
    workers = [launch.rank(tiny, rank, peers, "--name", "box") for rank in (1, 2)]
    with Ring(tiny, peers=peers, layer_split="1/1/1", threads=1, name="box") as ring:
        workers[0].kill()
        eventually(lambda: ring.recoveries, str)
        members = [(one.name, one.state, one.rank) for one in ring._engine.status().members]
    assert members == [("box", "in_ring", 0), ("box-2", "in_ring", 1), ("box-1", "lost", None)]
