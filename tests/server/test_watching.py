"""/v1/cluster and /metrics, of a ring of real processes."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from msgspec.structs import asdict

from pipeline.cluster.protocol import ControlTag, RankMetrics
from pipeline.cluster.rank.admin import ask
from pipeline.cluster.rank.metrics import RecentMetrics
from pipeline.comm.schema import read
from pipeline.errors import WireError
from tests.processes import PATIENCE, eventually, free_peers
from tests.server.serving import WATCHFUL, samples, served

# A batch lasts for as long as the file is there.
GATE = """
import os, time
from pipeline.model.shard import ModelShard
def forward(*arguments, real=ModelShard.forward):
    while os.path.exists({path!r}):
        time.sleep(0.01)
    return real(*arguments)
ModelShard.forward = forward
"""
METRICS = {"clock_s": 0.0, "waited_s": 0.0, "rss_bytes": 1, "once": False, "expert_peers": []}


def cluster_when(server, condition):
    seen = []

    def holds():
        seen[:] = [server.http.get("/v1/cluster").json()]
        return condition(seen[0])

    eventually(holds, lambda: seen)
    return seen[0]


def busy(now):
    return [rank["rank"] for rank in now["ranks"] if (rank["busy_share"] or 0) > 0.5]


def test_a_ring_is_shown_while_idle_in_a_long_batch_and_after_a_loss(launch, tmp_path, tiny):
    peers, gates = free_peers(3), [tmp_path / f"gate{rank}" for rank in range(3)]
    setups = [WATCHFUL + GATE.format(path=str(gate)) for gate in gates]
    workers = [launch.rank(tiny, rank, peers, setup=setups[rank]) for rank in (1, 2)]
    flags = ("-m", tiny, "--peers", ",".join(peers), "--layer-split", "2/2/3")
    flags += ("--comm-datatype", "f16", "--peer-timeout", 600, "--keep-alive", 0.05)
    (tmp_path / "head").mkdir()
    with served(tmp_path / "head", *flags, setup=setups[0]) as server, ThreadPoolExecutor() as pool:

        def complete(model="any"):
            ask = {"model": model, "prompt": "Hello there", "max_tokens": 5, "ignore_eos": True}
            return server.http.post("/v1/completions", json=ask).raise_for_status().json()

        def streamed_once_kept_alive(release):
            ask = {"prompt": "Hello there", "max_tokens": 5, "ignore_eos": True, "stream": True}
            with server.http.stream("POST", "/v1/completions", json=ask) as response:
                lines = response.iter_lines()
                assert ("", "") in itertools.pairwise(lines)  # a keep-alive
                release()
                assert "data: [DONE]" in list(lines)

        def measured(now):
            figures = [link[name] for link in now["links"] for name in ("bytes_per_s", "delay_s")]
            return len(figures) == 6 and all(figures)

        now = cluster_when(server, measured)
        info = ask(peers[0], None, PATIENCE, ControlTag.ENGINE_INFO, {})
        assert {name: now[name] for name in info} == info
        assert [rank["layers"] for rank in now["ranks"]] == [[[0, 2]], [[2, 4]], [[4, 7]]]
        links = [(one["source"], one["target"], one["decode_datatype"]) for one in now["links"]]
        assert links == [(0, 1, "f16"), (1, 2, "f16"), (2, 0, "f32")]
        real = psutil.Process(workers[0].pid).memory_info().rss
        assert now["ranks"][1]["rss_bytes"] == pytest.approx(real, rel=0.3)

        for stuck in 0, 2:
            gates[stuck].touch()
            reply = pool.submit(complete, f"name {stuck}")
            now = cluster_when(server, lambda now, stuck=stuck: busy(now) == [stuck])
            assert sum(now["requests"].values()) == 1
            assert samples(server)["rank_busy_ratio", str(stuck)] > 0.5
            gates[stuck].unlink()
            usage = reply.result()["usage"]

        gates[1].touch()  # a long prefill
        streamed_once_kept_alive(gates[1].unlink)

        workers[0].send_signal(signal.SIGSTOP)
        now = cluster_when(server, lambda now: now["ranks"][1]["rss_bytes"] is None)
        assert (now["ranks"][1]["busy_share"], now["links"][1]["delay_s"]) == (None, None)
        workers[1].kill()  # and the recovery waits for the frozen one
        now = cluster_when(server, lambda now: now["state"] == "recovering")
        assert [rank["state"] for rank in now["ranks"]] == ["in_ring", "in_ring", "lost"]
        assert samples(server)["state", "recovering"] == 1
        assert server.http.get("/health").status_code == 503
        streamed_once_kept_alive(lambda: workers[0].send_signal(signal.SIGCONT))

        server.http.post("/v1/completions", json={"prompt": 1})
        server.http.get("/made/up")
        alias = now["model_alias"]
        eventually(lambda: samples(server)["generated_tokens_total", alias] == 20, lambda: "20")
        found = samples(server)
        assert found["prompt_tokens_total", alias] == 4 * usage["prompt_tokens"]
        assert found["requests_total", "/v1/completions", "200"] == 4
        assert found["requests_total", "/v1/completions", "400"] == 1
        assert found["first_token_seconds_count", alias] == 4
        assert (found["recoveries_total",], found["ranks", "lost"]) == (1, 1)
        assert not [key for key in found if {"/made/up", "name 0", "any"} & set(key)]


def test_shares_and_rates_come_from_the_difference_of_readings():
    recent_metrics = RecentMetrics()
    recent_metrics.add(
        RankMetrics(**METRICS | {"clock_s": 10.0, "waited_s": 7.0, "sent_bytes": 500})
    )
    assert (recent_metrics.busy_share(), recent_metrics.sent_bytes_per_s()) == (None, None)
    recent_metrics.add(
        RankMetrics(**METRICS | {"clock_s": 11.0, "waited_s": 8.0, "sent_bytes": 600})
    )
    recent_metrics.add(
        RankMetrics(**METRICS | {"clock_s": 12.0, "waited_s": 8.5, "sent_bytes": 40})
    )  # new epoch
    assert (recent_metrics.busy_share(), recent_metrics.sent_bytes_per_s()) == (0.25, 70)


@pytest.mark.parametrize(
    "wrong",
    [{"clock_s": float("nan")}, {"rss_bytes": -1}, {"next": 3}, {"expert_peers": ["a"]}],
)
def test_metrics_that_are_no_figures_are_refused(wrong):
    sound = asdict(RankMetrics(**METRICS))
    assert read(sound, RankMetrics) == RankMetrics(**METRICS)
    with pytest.raises(WireError):
        read(sound | wrong, RankMetrics)
