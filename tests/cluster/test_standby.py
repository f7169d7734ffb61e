"""Losing the head, with real processes on loopback. scripts/faults has the seeded cases."""

import signal
import subprocess
import sys

import pytest

from pipeline.comm.keys import create_key_file
from tests import tiny_models
from tests.networks import networks
from tests.processes import eventually, free_peers
from tests.server.serving import Served

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it stops processes")

ASK = {"messages": [{"role": "user", "content": "Why?"}], "max_tokens": 30}
QUICK = "from pipeline.cluster.worker import standby; standby._TURN_S = 1.5"

# A busy machine: the head has hung up by the time that its last messages are read.
READS_LATE = """
import time
from pipeline.cluster.worker.worker import Worker
tick = Worker._tick
def late(self):
    pause = 0.6 * bool(self._epoch and self._epoch.idle)
    time.sleep(pause)
    tick(self)
    time.sleep(pause / 2)
Worker._tick = late
"""
# A standby that has found no obstacle, and hears the head before it acts.
DECIDES_LATE = """
import time
from pipeline.cluster.worker.standby import Standby
def late(self, roster):
    while self._watch.roster:
        time.sleep(0.02)
    return ""
obstacle = Standby._obstacle
Standby._obstacle = lambda self, roster: obstacle(self, roster) or late(self, roster)
"""


@pytest.fixture
def start(launch, tiny, tmp_path):
    """A head, and workers of which the first `standbys` stand by."""

    def start(workers, standbys=1, model=tiny, timeout=2, flags=(), setup=""):
        peers, ranks = free_peers(workers + 1), []
        for rank, name in enumerate(("desk", "attic", "cellar")[: workers + 1]):
            own = ["--peers", ",".join(peers), "--rank", rank, "--name", name, "-t", 1]
            own += ["--cache-dir", tmp_path / name]
            if not rank:
                own += ["-m", tiny, "--serve", 0, "--peer-timeout", timeout, *flags]
            elif rank <= standbys:
                own += ["-m", model, "--standby", "--serve", 0]
            ranks.append(launch(*own, setup=QUICK + setup))
        head = Served(ranks[0]).await_health()
        for standby in ranks[1 : 1 + standbys] if model == tiny else ():
            standby.await_log("standing by for the head, desk")
        return head, *ranks[1:]

    return start


def answer(server, **fields):
    reply = server.http.post("/v1/chat/completions", json=ASK | fields).json()
    return reply["seed"], reply["choices"][0]["message"]["content"]


def cluster(server):
    return server.http.get("/v1/cluster").json()


def machines(server):
    return [(one["name"], one["state"]) for one in cluster(server)["ranks"]]


def test_a_standby_serves_as_the_dead_head_did(start):
    flags = (
        "--quant",
        "q8_0",
        "--temp",
        0.9,
        "--ignore-eos",
        "--system",
        "Be odd.",
        "--layer-split",
        "2/2/3",
    )
    head, attic, cellar = start(2, flags=flags)
    standby, (seed, text) = Served(attic), answer(head)
    (listed,) = cluster(head)["standbys"]
    assert (listed["name"], listed["url"]) == ("attic", standby.url)
    refusal = standby.http.post("/v1/chat/completions", json=ASK)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "standby")
    for secret, status in (listed["pass"], 200), ("0" * 32, 403):
        seen = standby.http.get(
            "/v1/cluster", headers={"origin": head.url, "x-pipeline-pass": secret}
        )
        assert (seen.status_code, "access-control-allow-origin" in seen.headers) == (
            status,
            status == 200,
        )

    head.process.kill()
    assert answer(standby.await_health(), seed=seed) == (seed, text)
    assert machines(standby) == [("attic", "in_ring"), ("cellar", "in_ring"), ("desk", "lost")]
    assert cluster(standby)["ranks"][1]["layers"][0][1] == 7
    assert "attic (127.0.0.1" in cellar.err.partition(" takes over")[0].splitlines()[-1]
    assert "Traceback" not in attic.err + cellar.err


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_a_head_that_was_frozen_finds_that_it_has_been_replaced(start, workers):
    head, attic, *_ = start(workers, timeout=1)
    seed, text = answer(head)
    head.process.send_signal(signal.SIGSTOP)
    standby = Served(attic).await_health()
    before = cluster(standby)["recoveries"]
    head.process.send_signal(signal.SIGCONT)
    head.process.ends(1, "attic (127.0.0.1", "has replaced it")
    assert (answer(standby, seed=seed)[1], cluster(standby)["recoveries"]) == (text, before)


@pytest.mark.slow
def test_a_standby_that_slept_or_whose_head_was_stopped_on_purpose_stays_a_worker(start):
    head, attic = start(1, timeout=1)
    attic.send_signal(signal.SIGSTOP)
    head.process.await_log("recovered in")
    attic.send_signal(signal.SIGCONT)
    eventually(lambda: machines(head)[1] == ("attic", "in_ring"), lambda: head.process.err)
    waits = attic.err.count("waiting for the head")
    head.process.terminate()
    head.process.ends(0)
    eventually(lambda: attic.err.count("waiting for the head") > waits, lambda: attic.err)
    assert cluster(Served(attic))["state"] == "standby"
    assert "taking over from" not in attic.err


@pytest.mark.slow
def test_a_standby_reads_a_heads_goodbye_before_it_takes_the_head_for_lost(start):
    head, attic = start(1, timeout=4, setup=READS_LATE)
    head.process.terminate()
    head.process.ends(0)
    eventually(lambda: attic.err.count("waiting for the head") == 2, lambda: attic.err)
    assert cluster(Served(attic))["state"] == "standby"
    assert "is lost" not in attic.err


@pytest.mark.slow
def test_a_goodbye_stops_a_takeover_that_is_being_prepared(start):
    head, attic = start(1, timeout=1, setup=DECIDES_LATE)
    head.process.send_signal(signal.SIGSTOP)
    attic.await_log("preparing to take over")
    head.process.terminate()
    head.process.send_signal(signal.SIGCONT)
    head.process.ends(0)
    attic.await_log("not taking over, since a head has called")
    assert cluster(Served(attic))["state"] == "standby"


@pytest.mark.slow
def test_one_of_two_standbys_takes_over_and_then_the_other(start):
    head, attic, cellar = start(2, standbys=2)
    seed, text = answer(head)
    head.process.kill()
    Served(attic).await_health()
    cellar.await_log("standing by for the head, attic")
    assert "taking over from" not in cellar.err
    attic.kill()
    assert answer(Served(cellar).await_health(), seed=seed)[1] == text


@pytest.mark.slow
def test_a_standby_with_other_weights_is_only_a_worker(launch, tiny, tmp_path):
    model = tiny_models.build("llama3", seed=1, num_hidden_layers=7)
    other, (address,) = tiny_models.save_safetensors(model, tmp_path / "other"), free_peers(1)
    launch("--role", "worker", "--listen", address, "-m", other, "--standby", "--serve", 0)
    flags = "--rpc-engine", address, "--combined-split-mode", "layer", "-t", 1
    head = Served(launch("-m", tiny, "--serve", 0, *flags)).await_health()
    head.process.await_log("cannot stand by, since its model is not")
    assert cluster(head)["standbys"] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-m", "x"], "--standby is for a worker"),
        (["--role", "worker", "--listen", 7000], "--standby needs -m"),
        (["-m", "x", "--role", "worker", "--listen", 7000, "--once"], "conflicts with --once"),
    ],
)
def test_a_standby_needs_a_model_and_a_head(launch, flags, message):
    launch("--standby", *flags).ends(2, message)


@pytest.mark.slow
def test_on_hosts_that_found_each_other_a_cut_cable_deposes_nobody(launch, tiny, tmp_path):
    create_key_file(key := str(tmp_path / "key"))
    with networks() as net:
        hosts = [net.host(f"10.77.0.{number}") for number in (1, 2, 3)]

        def start(at, name, *flags):
            return launch(*flags, "--name", name, "--cluster-key", key, "-t", 1, prefix=hosts[at])

        def cable(state):
            subprocess.run([*hosts[1], "ip", "link", "set", "eth0", state], check=True)

        serves = "-m", tiny, "--serve", "0.0.0.0:8080", "--no-api-key"
        attic = start(1, "attic", "--join", "--standby", *serves).await_log("announcing")
        start(2, "cellar", "--join", "--cache-dir", tmp_path).await_log("announcing")
        desk = start(0, "desk", "--discover", "--use-all", "--peer-timeout", 2, *serves)
        attic.await_log("standing by")
        fetch = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:8080/v1/cluster').read())"
        assert b"http://10.77.0.2:8080" in subprocess.check_output(
            [*hosts[0], sys.executable, "-c", fetch]
        )
        cable("down")
        attic.await_log("not taking over, since it reaches neither the head nor any worker")
        desk.await_log("recovered in")  # the standby may notice before the head does
        cable("up")
        desk.await_log("the ring has changed").kill()
        attic.await_log("taking over from the head, desk").await_log("serves, after")
