import csv
import io
import json
import signal
import subprocess
import sys
import time
from dataclasses import replace
from statistics import median

import gguf
import psutil
import pytest
from rich.console import Console

from pipeline import ContextParams, InputError, Ring
from pipeline.bench.params import SpeedParams
from pipeline.bench.ring_runs import RingRuns
from pipeline.bench.speed.measure import measure_speed
from pipeline.bench.traffic import bytes_per_token
from pipeline.bench.workloads import Workload
from pipeline.cluster.launch.local import LocalWorkers
from pipeline.engine.scheduler import Scheduler
from pipeline.model.checkpoint import open_checkpoint
from scripts.random_gguf import Shape, write_model
from tests.bench import stand_in_llama

SMALL = {"prompt_tokens": 16, "decode_tokens": 4, "streams": 3, "runs": 1}
SHAPE = Shape(layers=2, vocabulary=600, hidden=256, feed_forward=256, heads=4, kv_heads=2)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "model.gguf"
    write_model(path, SHAPE)
    return str(path)


@pytest.fixture(scope="module")
def compared(model, tmp_path_factory):
    """A shaped ring against both other sides, and the steps that it went through."""
    folder = stand_in_llama.install(tmp_path_factory.mktemp("llama"))
    speed = SpeedParams(
        **SMALL | {"runs": 2},
        measure="prefill",
        against_single=True,
        against=folder,
        against_flash_attn="on",
        against_ubatch=32,
    )
    steps = []
    ring = ContextParams(model=model, local=2, threads=1, link="100mbit,20ms")
    return measure_speed(ring, speed, steps.append), steps


def command(model, flags):
    return [sys.executable, "-m", "cli.bench", "speed", "-m", model, *flags.split()]


@pytest.mark.slow
def test_every_measure_as_json(model):
    flags = "-t 1 --prompt_tokens 16 -n 4 --streams 3 --depth 40 --runs 1 --json"
    done = subprocess.run(command(model, flags), capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    rows = {figure["measure"]: figure for figure in report["figures"]}
    assert " ".join(rows) == "prefill first_token decode streams depth_prefill depth_decode"
    assert rows["prefill"]["median"] * rows["first_token"]["median"] == pytest.approx(16)
    decode = rows["decode"]
    assert decode["bandwidth_share"] * decode["bandwidth_bytes_per_s"] == pytest.approx(
        decode["median"] * decode["bytes_per_token"]
    )
    assert report["memory"][0]["peak_rss_bytes"] < 1 << 30  # the size of the meter's buffer
    assert "Timing depth, run 1 of 1" in done.stderr


def test_the_timed_batches_are_at_the_stated_positions(model, monkeypatch):
    spans, next_work = [], Scheduler.next_work

    def spy(scheduler, *arguments):
        if work := next_work(scheduler, *arguments):
            spans.extend((span.start, span.tokens) for span in work.batch.spans)
        return work

    def spans_of_a_later_run(workload):
        runs.run(workload)
        spans.clear()
        runs.run(workload)
        return spans

    monkeypatch.setattr(Scheduler, "next_work", spy)
    prompt, streams, depth = SpeedParams(**SMALL, depth=40).workloads()
    with Ring(model, threads=1, draft="none") as ring:
        runs = RingRuns(ring._engine)
        assert spans_of_a_later_run(prompt) == [(0, 16), *((at, 1) for at in range(16, 20))]
        assert spans_of_a_later_run(depth) == [(40, 16), *((at, 1) for at in range(39, 44))]
        one_stream = [(0, 32), *((at, 1) for at in range(32, 36))]
        assert sorted(spans_of_a_later_run(streams)) == sorted(one_stream * 3)


def test_bytes_a_token_count_the_cache_but_no_untied_embedding(model):
    sizes = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(model).tensors}
    weights = sum(sizes.values()) - sizes["token_embd.weight"]
    workload = Workload("depth", 16, 3, (), depth=100)
    values = 102 * 2 * 2 * 128  # positions on average, layers, keys and values, their width
    for cache_type, cache in ("f16", values * 2), ("q8_0", values // 32 * 36):
        params = ContextParams(model=model, cache_type=cache_type)
        assert bytes_per_token(open_checkpoint(model), params, workload) == weights + cache


@pytest.mark.slow
def test_sides_alternate_and_are_compared(compared):
    report, steps = compared
    sides = ["pipeline-run", "single rank", "llama.cpp"]
    assert [step.split(": ")[1] for step in steps[1:]] == sides + sides[::-1]
    rows = {(figure.measure, figure.side): figure for figure in report.figures}
    ours, peer = rows["prefill", "pipeline-run"], rows["prefill", "llama.cpp"]
    assert peer.runs == [200, 200]
    assert peer.speedup.of_medians == pytest.approx(median(ours.runs) / 200)
    waits = rows["first_token", "pipeline-run"]
    assert min(waits.runs) >= 0.04  # two links
    assert rows["first_token", "llama.cpp"].speedup.of_medians == pytest.approx(0.08 / waits.median)
    assert [" -t 1" in line for line in peer.commands] == [True] * 3
    names = ["rank 0", "rank 1", "server 0", "server 1", "client"]
    assert [memory.process for memory in report.memory] == names
    worker = report.ranks[1]
    assert report.memory[1].overhead * (
        worker.weight_bytes + worker.peak_cache_bytes
    ) == pytest.approx(worker.peak_rss_bytes - worker.idle_rss_bytes)


@pytest.mark.slow
def test_text_stays_text_in_a_cell(compared):
    report = replace(compared[0], model='=1+1,"[red]".gguf')
    rows = list(csv.DictReader(io.StringIO(report.as_csv())))
    assert len(rows) == len(report.figures) + len(report.memory)
    assert (rows[2]["model"], rows[2]["settings"]) == (f"'{report.model}", "'-fa on -ub 32")
    assert rows[2]["model_hash"] == report.provenance.model_hash
    assert float(rows[2]["speedup"]) == report.figures[2].speedup.of_medians
    console = Console(file=io.StringIO(), width=200)
    console.print(report)
    assert report.model in console.file.getvalue()
    assert "200.0 t/s" in console.file.getvalue()


@pytest.mark.slow
def test_real_peers_get_no_share_of_bandwidth(model):
    with LocalWorkers(ContextParams(model=model, local=2, threads=1)) as workers:
        report = measure_speed(workers.head_params, SpeedParams(**SMALL, measure="decode"), print)
    assert len(report.ranks) == 2
    assert (report.bandwidth, report.figures[0].bandwidth_share) == (None, None)
    assert "cannot be measured from here" in report.notes[0]


@pytest.mark.parametrize(
    ("ring", "speed", "message"),
    [
        ({}, {"runs": 0}, "--runs: 0 is not"),
        ({}, {"measure": "prefill,speed"}, "--measure: 'speed' is not"),
        ({}, {"measure": "decode", "depth": 9}, "--depth has no effect"),
        ({}, {"depth": 8000}, "need a context of 8513 tokens, and it is 8192"),
        ({"link": "5mbit"}, {}, "--link needs --local"),
        ({}, {"against_single": True}, "--against-single needs --local"),
        ({}, {"against_ubatch": 64}, "--against-ubatch needs --against"),
        ({"peers": "127.0.0.1:1,127.0.0.1:2"}, {"against": "."}, "cannot go with --peers"),
        ({"quant": "q4_0"}, {"against": "."}, "takes no --quant"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(model, ring, speed, message):
    with pytest.raises(InputError, match=message):
        measure_speed(ContextParams(model=model, **ring), SpeedParams(**speed), pytest.fail)


@pytest.mark.slow
def test_a_folder_without_the_programs_is_status_2(model, tmp_path):
    done = subprocess.run(command(model, f"--against {tmp_path}"), capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("pipeline-bench: error: --against: there is no llama-batched")


@pytest.mark.slow
def test_a_signal_ends_every_child(model, tmp_path):
    stand_in_llama.install(tmp_path, client="time.sleep(60)")
    flags = f"--local 2 -t 1 --prompt-tokens 4 -n 1 --link 1gbit --against {tmp_path}"
    with subprocess.Popen(command(model, flags)) as bench:
        while len(stand_in_llama.calls(tmp_path)) < 3:
            assert bench.poll() is None
            time.sleep(0.02)
        children = psutil.Process(bench.pid).children(recursive=True)
        bench.terminate()
    assert bench.returncode == 128 + signal.SIGTERM
    assert len(children) >= 12  # a worker, the meter, 4 proxies, 3 programs and their supervisors
    assert not stand_in_llama.still_running(children)
