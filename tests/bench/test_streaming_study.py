"""The streaming benchmark's arithmetic and verdicts, from runs with known figures."""

from types import SimpleNamespace

import pytest

from pipeline import ContextParams, InputError
from pipeline.bench.streaming import drive, study
from pipeline.bench.streaming.params import StreamingParams
from pipeline.bench.streaming.trial import Trial
from pipeline.model.streaming import images


def rank(weights, peak, streamed=0):
    streaming = {"streamed_bytes": streamed} if streamed else {}
    return SimpleNamespace(
        weight_bytes=weights, peak_rss_bytes=peak, streaming=streaming, layers=[[0, 1]]
    )


def known_run(params, tokens):
    if not params.max_memory:
        return Trial([1], 50, [rank(1000, 1100)] * 2)
    if params.prefetch == "off":
        return Trial([2], 2, [rank(400, 601, 600)] * 2)
    return Trial([1], 4, [rank(400, 600, 600)] * 2)


@pytest.fixture
def measure(tiny, monkeypatch):
    monkeypatch.setattr(images, "_IN_MEMORY", ())
    monkeypatch.setattr(images, "_SPARE_DISK_BYTES", 0)
    monkeypatch.setattr(study, "run_trial", known_run)
    timed = drive.Drive.bytes_per_s
    monkeypatch.setattr(drive.Drive, "bytes_per_s", lambda *a, **k: timed(*a, **k) and 6000)
    return lambda **options: study.study_streaming(
        ContextParams(model=tiny, local=2, **options), StreamingParams(runs=1), lambda step: None
    )


def test_shares_gains_and_verdicts(measure):
    result = measure()
    slow, fast, *_ = result.settings
    assert (result.max_memory, result.memory_share) == (600, 0.5)
    assert (fast.share_of_drive, fast.share_of_ideal) == pytest.approx((0.8, 2 / 3))
    assert (fast.gain.paired, fast.within_caps, fast.same_output) == (2, True, True)
    assert (slow.within_caps, slow.same_output) == (False, False)
    assert measure(disk_rate=2400).settings[1].share_of_drive == pytest.approx(1)


def test_a_cap_that_the_model_fits_in_is_refused(measure):
    with pytest.raises(InputError, match="nothing would be streamed"):
        measure(max_memory=1100)
