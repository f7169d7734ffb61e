"""pipeline-bench streaming: a real run, and its arithmetic and verdicts on known figures."""

import json
from types import SimpleNamespace

import pytest
from rich.console import Console

from cli.bench import make_parser
from pipeline import ContextParams, InputError
from pipeline.bench import streaming
from pipeline.bench.params import StreamingParams
from pipeline.bench.streaming import Trial
from pipeline.model.streaming import streamer
from scripts.random_gguf import Shape, write_model


def rank(weights, peak, streamed=0):
    read = {"streamed_bytes": streamed} if streamed else {}
    return SimpleNamespace(
        weight_bytes=weights, peak_rss_bytes=peak, streaming=read, layers=[[0, 1]]
    )


def known_run(params, tokens):
    if not params.max_memory:
        return Trial([1], 50, [rank(1000, 1100)] * 2, None)
    if params.prefetch == "off":
        return Trial([2], 2, [rank(400, 601, 600)] * 2, None)
    return Trial([1], 4, [rank(400, 600, 600)] * 2, None)


@pytest.fixture
def measure(tiny, monkeypatch):
    drive = SimpleNamespace(bytes_per_s=lambda wide=False: 6000, close=lambda: None)
    monkeypatch.setattr(streaming, "run_trial", known_run)
    monkeypatch.setattr(streaming, "Drive", lambda params, size: drive)
    return lambda **options: streaming.measure_streaming(
        ContextParams(model=tiny, local=2, **options), StreamingParams(runs=1), lambda step: None
    )


def test_shares_gains_and_verdicts(measure):
    result = measure()
    slow, fast, *_ = result.settings
    assert (result.max_memory, result.memory_share) == (600, 0.5)
    assert (fast.share_of_drive, fast.share_of_ideal) == pytest.approx((0.8, 2 / 3))
    assert (fast.gain.paired, fast.within_caps, fast.same_output) == (2, True, True)
    assert (slow.within_caps, slow.same_output) == (False, False)
    console = Console(record=True, width=200)
    console.print(result)
    shown = console.export_text()
    assert (shown.count("OVER THE CAP"), shown.count("DIFFERS")) == (1, 1)
    assert measure(disk_rate=2400).settings[1].share_of_drive == pytest.approx(1)


def test_a_cap_that_the_model_fits_in_is_refused(measure):
    with pytest.raises(InputError, match="nothing would be streamed"):
        measure(max_memory=1100)


@pytest.mark.slow
def test_a_real_run_streams_what_exceeds_its_caps_and_keeps_its_output(tmp_path, capsys):
    if streamer._file_system(tmp_path) in streamer._IN_MEMORY:
        pytest.skip("the temporary folder is not on a disk")
    write_model(tmp_path / "model.gguf", Shape(32, 512, 1024, 2816, 8, 2))
    words = f"streaming -m {tmp_path}/model.gguf --local 2 -t 1 -n 3 --runs 1 --memory-share 0.6"
    flags = make_parser().parse_args([*words.split(), "--json"])
    flags.command(flags)
    report = json.loads(capsys.readouterr().out)
    settings, size = report["settings"], report["model_bytes"]
    assert [(one["name"], one["laps"]) for one in settings[:3]] == [
        ("one lap, no prefetch", 1),
        ("one lap", 1),
        ("-lw 2", 8),
    ]
    assert len(report["provenance"]["cuts"]) == 1
    assert report["memory_share"] == pytest.approx(0.6)
    for one in settings:
        assert (one["same_output"], one["within_caps"]) == (True, True)
        assert 0.4 * size <= one["streamed_bytes"] <= 1.05 * size
