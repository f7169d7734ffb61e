"""--trace and --dump-folder, on rings of real processes."""

import json
import signal
from itertools import pairwise

import numpy as np
import pytest

from pipeline import InputError, Ring, WireError, read_dump
from pipeline.batch import Batch, Span
from pipeline.bench.trace.read import read_trace
from pipeline.bench.trace.timeline import make_timeline, summarise
from pipeline.cluster.protocol import TraceSlices
from pipeline.cluster.rank import trace_sync
from pipeline.comm.schema import read
from pipeline.comm.wire import pack, unpack
from pipeline.trace.recorder import MAX_HELD, Kind, Recorder
from tests.processes import GREEDY, eventually, free_peers
from tests.trace.traces import load

PROMPT = "the user is in the room " * 9
SAMPLING = {"temp": 0, "max_tokens": 6, "ignore_eos": True}
SKEW = "import time; real = time.perf_counter_ns; time.perf_counter_ns = lambda: real() + {}"


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """One request on three local ranks, traced and dumped. The first link is lossy."""
    folder = tmp_path_factory.mktemp("run")
    options = {"local": 3, "threads": 1, "chunk_size": 16, "comm_datatype": "f16/f32/f32"}
    with Ring(tiny, trace=folder / "trace.json", dump_folder=folder / "dump", **options) as ring:
        return folder, ring.generate(PROMPT, **SAMPLING), ring.ranks(), ring._engine.config


def assert_causal(about, slices):
    """Round the ring in order. Between ranks, as far as the clocks are said to be known."""
    ranks = len(about["ranks"])
    doubt = [rank["clock"]["uncertainty_us"] if rank["clock"] else 0 for rank in about["ranks"]]
    sends = [(rank, batch) for rank, kind, batch in slices if kind == "send"]
    for rank, batch in sends:
        to = (rank + 1) % ranks
        if (to, "decode", batch) in slices:
            sent, decoded = slices[rank, "send", batch], slices[to, "decode", batch]
            assert -doubt[rank] - doubt[to] - 2 <= decoded["ts"] - sent["ts"] < 60e6
            assert decoded["args"] == sent["args"]
    assert sends


def test_every_batch_is_followed_round_the_ring(run):
    folder, done, reports, _ = run
    about, slices = load(folder / "trace.json")
    assert (about["state"], [rank["complete"] for rank in about["ranks"]]) == ("closed", [True] * 3)
    assert_causal(about, slices)
    batches = {batch for _, _, batch in slices}
    for report in reports:
        for kind in ("receive", "decode", "compute", "encode", "send", "wait"):
            seen = {batch for rank, name, batch in slices if (rank, name) == (report.rank, kind)}
            assert seen == batches, (report.rank, kind)
        sends = [one["args"] for key, one in slices.items() if key[:2] == (report.rank, "send")]
        assert sum(args["bytes"] for args in sends) == report.activation_bytes_sent
        assert sends[-1]["datatype"] == report.datatype
    for kind in ("output", "sample"):
        assert sum(key[:2] == (0, kind) for key in slices) == len(done.tokens)
    prefill, decode = summarise(make_timeline(read_trace(str(folder / "trace.json")))).phases
    assert (prefill.tokens, decode.tokens) == (len(done.prompt_tokens), len(done.tokens) - 1)


def test_each_send_pairs_with_the_next_ranks_recv(run):
    folder, done, reports, config = run
    folders = [folder / "dump" / name for name in ("", "rank_1", "rank_2", "")]
    for report, (sender, receiver) in zip(reports, pairwise(folders), strict=True):
        sends, recvs = (
            [entry for entry in index(at) if entry.get("file", "").startswith(side)]
            for at, side in [(sender, "send"), (receiver, "recv")]
        )
        positions = []
        for number, (send, recv) in enumerate(zip(sends, recvs, strict=True)):
            assert send.pop("file") == f"send_{number}.bin"
            assert recv.pop("file") == f"recv_{number}.bin"
            assert send == recv
            assert (send["layer"], send["datatype"]) == (report.layers[0][1], report.datatype)
            sent = read_dump(sender / f"send_{number}.bin")
            received = read_dump(receiver / f"recv_{number}.bin")
            assert np.array_equal(received, sent if report.rank else sent.astype(np.float16))
            assert np.array_equal(received, sent) == (report.rank > 0)
            (rows,) = send["rows"]
            assert sent.shape == (rows["tokens"], config.hidden)
            positions += range(rows["start"], rows["start"] + rows["tokens"])
        first = len(done.prompt_tokens) - 1 if report.rank == 2 else 0
        assert positions == list(range(first, len(done.prompt_tokens) + len(done.tokens) - 1))


def index(folder):
    return map(json.loads, (folder / "index.jsonl").read_text().splitlines())


def test_bad_places_are_refused_before_any_rank_starts(run, tiny, tmp_path):
    with pytest.raises(InputError, match="already holds a dump"):
        Ring(tiny, local=2, dump_folder=run[0] / "dump")
    with pytest.raises(InputError, match="--trace: cannot write"):
        Ring(tiny, trace=tmp_path / "absent" / "trace.json")


def test_one_rank_is_traced_and_says_the_same(tiny, alone, tmp_path):
    with Ring(tiny, threads=1, trace=tmp_path / "trace.json") as ring:
        done = ring.generate(PROMPT, **SAMPLING)
    assert done.logprobs == alone.generate(PROMPT, **SAMPLING).logprobs
    _, slices = load(tmp_path / "trace.json")
    assert {key[:2] for key in slices} == {(0, k) for k in ("compute", "output", "sample", "wait")}


def test_hosts_with_other_clocks_and_flags_of_their_own(launch, tiny, tmp_path):
    peers, skews = free_peers(3), [3600 * 10**9, -(10**15)]
    own = [("--dump-folder", tmp_path / "one"), ()]
    workers = [
        launch.rank(tiny, rank, peers, *own[rank - 1], setup=SKEW.format(skews[rank - 1]))
        for rank in (1, 2)
    ]
    move = f"import os, cli.run; os.chdir({str(tmp_path)!r})"
    flags = ("--dump-folder", tmp_path / "head", "--enable_comm_compute_log", "-n", 8)
    launch.rank(tiny, 0, peers, *GREEDY, *flags, setup=move).ends(0, "is in pipeline-trace.json")
    about, slices = load(tmp_path / "pipeline-trace.json")
    assert_causal(about, slices)
    for rank, skew in zip(about["ranks"][1:], skews, strict=True):
        clock = rank["clock"]
        assert abs(clock["offset_us"] - skew / 1000) <= clock["uncertainty_us"] < 1e5
    assert {path.parent.name for path in tmp_path.rglob("*.bin")} == {"head", "one"}

    # The same workers serve a second head, and one of them dies under it.
    path = tmp_path / "failed.json"
    head = launch.rank(tiny, 0, peers, *GREEDY, "--trace", path, "--on-failure", "fail")
    eventually(lambda: path.exists() and '"pid":3,"tid":3000,"ts"' in path.read_text(), str)
    workers[1].kill()
    head.ends(1, "is lost")
    about, slices = load(path)
    assert_causal(about, slices)
    assert (about["state"], "is lost" in about["error"]) == ("failed", True)
    assert [rank["complete"] for rank in about["ranks"]] == [True, True, False]
    assert (tmp_path / "one" / "run_2" / "send_0.bin").exists()
    assert "holds another run's dump" in workers[0].err


def test_an_interrupted_run_leaves_its_trace(launch, tiny, tmp_path):
    head = launch("-m", tiny, "--local", 2, "-t", 1, *GREEDY, "--trace", tmp_path / "trace.json")
    head.await_output().send_signal(signal.SIGINT)
    head.ends(130)
    about, slices = load(tmp_path / "trace.json")
    assert (about["state"], (1, "compute", 0) in slices) == ("closed", True)


def test_a_full_recorder_is_fetched_in_messages_that_the_wire_allows():
    recorder, got, more = Recorder(), 0, True
    batch = Batch(1 << 62, (Span(0, 0, 1 << 24, 1),))
    for _ in range(MAX_HELD // 16):
        recorder.add(1 << 62, 1 << 62, Kind.DECODE, batch, 1 << 40, "\U0001f600" * 5000)
    while more:
        answer = unpack(pack("trace", {}, None, trace_sync.answer(recorder))).read(TraceSlices)
        got, more = got + len(answer.slices), answer.more
    assert got == MAX_HELD // 16


@pytest.mark.parametrize(
    "row",
    [
        "send",
        ["send", 1, 2],
        ['"},{', 1, 2, 0, 1, True, 0, ""],
        ["send", 2, 1, 0, 1, True, 0, ""],
        ["send", 1, 2, "0", 1, True, 0, ""],
    ],
)
def test_a_workers_malformed_slice_is_refused(row):
    with pytest.raises(WireError, match="slices"):
        read({"clock": 0, "slices": [row], "more": False, "dropped": 0}, TraceSlices)
