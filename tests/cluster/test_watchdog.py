"""Computing threads that hang, by sleeping or spinning, and those that are only slow."""

import threading
import time

import pytest

from pipeline import Ring, RingError
from pipeline.cluster.plan import Planner
from pipeline.engine.output.tasks import Generating
from pipeline.model.blocks.mlp import DenseMlp
from pipeline.model.shard import ModelShard
from pipeline.placement import Assignment
from pipeline.system import watchdog
from tests.processes import GREEDY, eventually, free_peers

PROMPT = "the user is in the room"
SAMPLED = {"temp": 1, "seed": 3, "max_tokens": 8, "ignore_eos": True}
HASTY = {"_LEAST_S": 0.8, "STUCK_TIMEOUTS": 0, "_LOOK_EVERY_S": 0.05}
SPIN = "while True: hashlib.sha256(bytes(1 << 20))"  # which lets go of the GIL, as a kernel does


def layers_do(statement):
    """A rank's set-up, after which its layers do this."""
    hurry = "; ".join(f"watchdog.{name} = {value}" for name, value in HASTY.items())
    return (
        "import hashlib, time; from pipeline.errors import DeviceError\n"
        f"from pipeline.system import watchdog; {hurry}\n"
        "from pipeline.model.blocks.mlp import DenseMlp\n"
        f"def forward(*_):\n    {statement}\n"
        "DenseMlp.forward = forward"
    )


@pytest.fixture
def hasty(monkeypatch):
    for name, value in HASTY.items():
        monkeypatch.setattr(watchdog, name, value)


def test_workers_that_hang_or_break_are_done_without(launch, tiny, alone, caplog):
    faults = {
        SPIN: "is lost: its computing thread has made no progress",
        "time.sleep(999)": "is lost: its computing thread has made no progress",
        "raise DeviceError('the device is lost')": "the device is lost",
        "1 / 0": "ZeroDivisionError",
    }
    peers = free_peers(5)
    for rank, fault in enumerate(faults, start=1):
        launch.rank(tiny, rank, peers, setup=layers_do(fault))
    with Ring(tiny, peers=peers, layer_split="1/1/1/1/1", threads=1, peer_timeout=4) as ring:
        expected = alone.generate(PROMPT, **SAMPLED)
        assert ring.generate(PROMPT, **SAMPLED).logprobs == expected.logprobs
    for address, words in zip(peers[1:], faults.values(), strict=True):
        assert any(address in line and words in line for line in caplog.messages)


@pytest.mark.slow
def test_a_local_worker_that_hangs_is_replaced(tiny, alone, tmp_path, monkeypatch, caplog):
    once = f"import os, tests.patches\nif not os.path.exists({str(tmp_path / 'used')!r}):\n"
    once += (
        f"    os.mkdir({str(tmp_path / 'used')!r}); tests.patches.run_setup({layers_do(SPIN)!r})"
    )
    (tmp_path / "sitecustomize.py").write_text(once)
    monkeypatch.syspath_prepend(tmp_path)
    with Ring(tiny, local=2, threads=1, peer_timeout=4) as ring:
        expected = alone.generate(PROMPT, **SAMPLED)
        assert ring.generate(PROMPT, **SAMPLED).logprobs == expected.logprobs
        assert "has made no progress" in caplog.text
        eventually(lambda: len(ring.ranks()) == 2, lambda: ring._engine.status())
        assert ring.generate(PROMPT, **SAMPLED).logprobs == expected.logprobs
        assert ring.recoveries == 1


@pytest.mark.slow
def test_a_head_that_spins_ends_the_run_and_tells_its_worker(launch, tiny):
    peers, words = free_peers(2), "its computing thread has made no progress"
    worker = launch.rank(tiny, 1, peers, "--once")
    head = launch.rank(tiny, 0, peers, *GREEDY, "--layer-split", "1/1", setup=layers_do(SPIN))
    head.ends(1, f"rank 0 ({peers[0]}): {words}")
    worker.ends(1, words)


def test_a_ring_of_one_that_hangs_as_it_samples_fails_its_requests(tiny, hasty, monkeypatch):
    freed = threading.Event()
    with Ring(tiny, threads=1) as ring:
        monkeypatch.setattr(Generating, "take", lambda *_: freed.wait())
        with pytest.raises(RingError, match=": its computing thread has made no progress"):
            ring.generate(PROMPT)
        assert ring._engine.status().state == "broken"
        freed.set()


@pytest.mark.parametrize(
    ("pauses", "speed"),
    [([0.2] * 7, 1e30), ([1.5], 1e4)],
    ids=["many layers", "a huge layer"],
)
@pytest.mark.slow_unless(speed=[1e30])
def test_a_slow_step_is_not_a_hang(tiny, alone, hasty, monkeypatch, pauses, speed):
    def forward(*args, real=DenseMlp.forward):
        time.sleep(next(left, 0))
        return real(*args)

    expected, left = alone.generate(PROMPT, **SAMPLED), iter(pauses)
    monkeypatch.setattr(watchdog, "_SLOWEST_OPERATIONS_PER_S", speed)
    monkeypatch.setattr(DenseMlp, "forward", forward)
    with Ring(tiny, threads=1) as ring:
        assert ring.generate(PROMPT, **SAMPLED).logprobs == expected.logprobs


@pytest.mark.slow
def test_a_slow_disk_and_a_long_load_are_not_hangs(tiny, alone, hasty, monkeypatch):
    def plan(*args, real=Planner.plan):
        streamed = Assignment((range(7),), weight_budget=400_000)
        return real(*args)._replace(assignments=(streamed,))

    def ends(*args, real=ModelShard.load_ends):
        time.sleep(1.2)
        return real(*args)

    expected = alone.generate(PROMPT, temp=0, max_tokens=1)
    monkeypatch.setattr(watchdog, "_LEAST_S", 0.4)
    monkeypatch.setattr(Planner, "plan", plan)
    monkeypatch.setattr(ModelShard, "load_ends", ends)
    with Ring(tiny, threads=1, disk_rate=150_000, prefetch="off") as ring:
        assert ring.generate(PROMPT, temp=0, max_tokens=1).logprobs == expected.logprobs
        assert ring.ranks()[0].streaming["bytes_read"]
