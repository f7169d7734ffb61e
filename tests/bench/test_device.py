"""pipeline-bench device: small shapes on emulated CUDA, and the real command on PoCL."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from cli.bench import make_parser
from pipeline import ContextParams, InputError, PipelineError
from pipeline.bench.device import measure, models
from pipeline.bench.device.models import (
    LLAMA_2_7B,
    QWEN3_30B_A3B,
    ModelShape,
    RandomCheckpoint,
)
from pipeline.bench.process import DeadlinePassed, Subprocess
from pipeline.cluster.plan.costs import model_costs
from pipeline.engine.api.engine import Engine
from pipeline.kernels.gpu import device as gpu_device
from pipeline.kernels.gpu.recurrent import ScanKind
from pipeline.kernels.native import NativeOps
from pipeline.model.config.attention import AttentionConfig, RopeConfig
from pipeline.model.config.feed_forward import ExpertsConfig, MlpConfig
from tests.gpu.conftest import pocl  # noqa: F401
from tests.gpu.cuda import standin as standins
from tests.processes import ROOT

ATTENTION = AttentionConfig(2, 1, 32, 32**-0.5, RopeConfig(1e4))
DENSE = ModelShape("dense", 2, 256, 288, ATTENTION, MlpConfig(64))
MOE = ModelShape("moe", 2, 256, 288, ATTENTION, ExpertsConfig(8, 2, 32))
SMALL = measure.Suite((ScanKind("delta", 128),), (DENSE, MOE), 6, 10, 70, 1 << 16)


@pytest.fixture
def emulated_gpu(request, monkeypatch):
    """New processes find a CUDA device with 1 GiB."""
    standin = standins.build(request.config.cache.mkdir("cuda"))
    for name, value in standin.environment(90).items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(standin.folder)


@pytest.fixture
def run(emulated_gpu, monkeypatch, tmp_path):
    """Runs the command, and returns its report and its error, if any."""
    path = tmp_path / "report.json"

    def run(suite):
        monkeypatch.setattr(measure, "Suite", lambda: suite)
        flags = make_parser().parse_args(["device", "--device", "cuda", "--output", str(path)])
        error = None
        try:
            flags.command(flags)
        except PipelineError as raised:
            error = raised
        return json.loads(path.read_text()), error

    return run


def by_name(items):
    return {item["name"]: item for item in items}


@pytest.mark.slow
def test_every_stage_runs_on_cuda_and_a_model_too_large_is_cut(run, capsys, monkeypatch):
    monkeypatch.setattr(measure, "layers_that_fit", lambda model, free: 1 if model == MOE else 2)
    report, error = run(SMALL)
    assert error is None
    assert (report["format_version"], report["device"]["model"]) == (1, "Emulated sm_90")
    assert {check["status"] for check in report["checks"]} == {"passed"}

    kernels, bandwidth = by_name(report["kernels"]), report["bandwidth"]["bytes_per_s"]
    product = kernels["product Q4_0 64x256, 1 token"]
    assert (product["kernels"], product["bytes"]) == (["matvec (Q4_0)"], 64 * 256 * 18 // 32)
    assert product["working_set_bytes"] >= SMALL.working_set
    assert product["bandwidth_share"] == product["bytes"] / product["seconds"] / bandwidth
    assert kernels["experts of moe, 1 token"]["bytes"] == 2 * 3 * 32 * 256 * 18 // 32
    skipped = [one for one in kernels.values() if one["status"] != "measured"]
    assert all("had not passed" in one["reason"] and not one["seconds"] for one in skipped)
    assert {one["name"].split()[0] for one in skipped} == {"product"}

    speeds = [(one["layers"], one["tokens"], len(one["runs"])) for one in report["models"]]
    assert speeds == [(2, 6, 5), (2, 10, 5), (1, 6, 1), (1, 10, 1)]
    cuts = ["1 of 2 layers, for memory", "1 of 5 runs"]
    assert [one["cuts"] for one in report["models"]] == [[], [], cuts, cuts]
    assert cuts[0] in capsys.readouterr().out


def check_with_a_wrong_norm(params, need):
    """In the child process, in place of the bench's own check."""
    read, right, wrong = gpu_device.read_source, "1.0f / sqrtf(total", "1.0000001f / sqrtf(total"
    gpu_device.read_source = lambda file: read(file).replace(right, wrong)
    measure._check(params, need)


@pytest.mark.slow
def test_a_wrong_kernel_fails_the_run_and_is_named_in_the_report(run, monkeypatch):
    monkeypatch.setattr(measure, "_check", check_with_a_wrong_norm)
    monkeypatch.setattr(measure, "layers_that_fit", lambda model, free: 0)
    report, error = run(SMALL._replace(needs=(), models=(DENSE,)))
    assert "the first being products of Q4_0" in str(error)
    assert not isinstance(error, InputError)
    checks = by_name(report["checks"])
    assert "the kernel normalise" in checks["products of Q4_0"]["reason"]
    assert by_name(report["kernels"])["norm of 256"]["status"] == "skipped"
    assert report["bandwidth"]["status"] == "measured"
    assert [one["status"] for one in report["models"]] == ["skipped"] * 2


@pytest.mark.slow
def test_a_slow_device_ends_at_the_limit_and_claims_no_figure(pocl, tmp_path):  # noqa: F811
    command = f"-m cli.bench device --device {pocl.info.name} --time-limit 10 --json --output"
    done = subprocess.run(
        [sys.executable, *command.split(), tmp_path / "report.json"],
        cwd=ROOT,
        capture_output=True,
        timeout=120,
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert json.loads(done.stdout) == report
    assert done.returncode == (0 if report["checks"][0]["status"] == "passed" else 1)
    assert "time" in report["checks"][-1]["reason"]
    assert all(one["cuts"] or not one["tokens_per_s"] for one in report["models"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auto", "cpu", "mps"])
def test_a_machine_with_no_gpu_is_told_so(name, tmp_path):
    path = tmp_path / "report.json"
    flags = make_parser().parse_args(["device", "--device", name, "--output", str(path)])
    with pytest.raises(InputError, match=r"no GPU to measure|not our kernels"):
        flags.command(flags)
    assert not path.exists()


@pytest.mark.slow
def test_a_process_that_hangs_or_dies_is_replaced():
    with Subprocess("It") as process:
        first = process.call(os.getpid)
        with pytest.raises(DeadlinePassed):
            process.call(time.sleep, 600, deadline=time.monotonic() + 0.1)
        assert not Path(f"/proc/{first}").exists()
        with pytest.raises(PipelineError, match="It ended with status 7"):
            process.call(os._exit, 7)
        assert process.call(os.getpid) != first


@pytest.mark.parametrize(
    ("fixed_s", "each_s", "expected"),
    [(0, 1, [1, 48]), (5, 0.5, [1, 4, 16, 48]), (0, 10, [1, 4]), (0, 50, [1])],
)
def test_sizes_grow_as_far_as_the_time_allows(monkeypatch, fixed_s, each_s, expected):
    now, sizes = [0.0], []
    monkeypatch.setattr(models, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    for size in models.growing_sizes(1, 48, deadline=100):
        sizes.append(size)
        now[0] += fixed_s + each_s * size
    assert sizes == expected
    assert now[0] <= 100


@pytest.mark.parametrize(
    ("model", "billions", "gibibytes"), [(LLAMA_2_7B, 6.74, 3.56), (QWEN3_30B_A3B, 30.53, 16.11)]
)
def test_the_shapes_are_the_real_models(model, billions, gibibytes):
    checkpoint = RandomCheckpoint(model, model.layers)
    names = checkpoint.end_tensors() + checkpoint.layer_tensors(range(model.layers))
    weights = sum(np.prod(checkpoint.tensor(name).shape) for name in names)
    assert round(weights / 1e9, 2) == billions
    assert round(model_costs(checkpoint, None, "f16").size / 2**30, 2) == gibibytes


def test_memory_bounds_the_layers():
    fitting = [models.layers_that_fit(QWEN3_30B_A3B, size << 30) for size in (1, 8, 23)]
    assert fitting == [0, 18, 48]


@pytest.mark.slow
def test_the_planner_keeps_on_the_device_as_many_layers_as_the_bench_counts_on(emulated_gpu):
    model = MOE._replace(layers=16, feed_forward=ExpertsConfig(256, 1, 512))
    layers = models.layers_that_fit(model, 1 << 30)
    run = "decode", 2, time.monotonic()
    with Subprocess("It") as process:
        speed = process.call(models.time_model, "cuda", model, layers, *run)
        assert (speed["layers"], speed["cuts"]) == (12, ["only the warm-up run"])
    with Subprocess("It") as process, pytest.raises(PipelineError, match="no room for all of 14"):
        process.call(models.time_model, "cuda", model, 14, *run)


def test_a_random_model_spreads_a_prompt_over_its_experts(monkeypatch):
    chosen, route = [], NativeOps.route

    def noting(ops, *arguments):
        routes = route(ops, *arguments)
        chosen.append(len(np.unique(ops.download_ids(routes))))
        return routes

    monkeypatch.setattr(NativeOps, "route", noting)
    model = MOE._replace(feed_forward=replace(MOE.feed_forward, count=32))
    checkpoint = RandomCheckpoint(model, 24)
    params = ContextParams.of(model=checkpoint.name, threads=1, draft="none")
    with Engine(params, checkpoint=checkpoint) as ring:
        ring.generate(list(range(128)), max_tokens=1)
    assert min(chosen[:23]) >= 28


def test_the_terminal_shows_names_as_text():
    item = measure.Item("[red]", "failed", "[/why]")
    about = {"release": "", "host": "", "time_limit_s": 1, "kernels": [], "models": []}
    device = {"name": "cuda:0", "model": "[/x]", "driver": ""}
    report = measure.DeviceReport(
        **about, device=device, checks=[item], bandwidth=measure.Timing("copy")
    )
    console = Console(record=True, width=80)
    console.print(report)
    assert "[red] FAILED: [/why]" in console.export_text()
