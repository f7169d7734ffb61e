"""`pipeline-bench embed` on a tiny model."""

import pytest

from pipeline import ContextParams
from pipeline.bench import embedding
from pipeline.bench.params import EmbedParams
from tests import encoder_models


@pytest.mark.slow
def test_it_reports_each_side_and_the_memory(tmp_path, monkeypatch):
    encoder_models.encoder(tmp_path)
    monkeypatch.setattr(embedding, "_WORDS", (1, 3))
    monkeypatch.setattr(embedding, "_SETTLE_S", 0)
    ring, params = ContextParams.of(model=tmp_path, threads=1), EmbedParams(passages=20, runs=1)
    *_, report = embedding.measure_embedding(ring, params, lambda *step: None)
    assert [side.passages_per_s[0] > 0 for side in report.sides[:2]] == [True, True]
    assert list(report.peak_bytes) == [20, 80]
    assert "for 80" in list(report.parts())[-1]
