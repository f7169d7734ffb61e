"""pipeline-bench types, on one matrix of each type."""

import json

import pytest

from pipeline.bench import weight_types
from pipeline.bench.params import TypesParams


@pytest.mark.slow
def test_each_type_is_compared_with_its_nearest(monkeypatch):
    monkeypatch.setattr(weight_types, "_SIDE", 256)
    report = weight_types.measure_types(TypesParams(weights=1, runs=6), 1, lambda *step: None)
    rows = {row["type"]: row for row in json.loads(report.as_json())["types"]}
    assert rows["NVFP4_S"]["nearest"] == "MXFP4"
    for row in rows.values():
        expected = row["bytes_per_s"] / row["nearest_bytes_per_s"]
        assert row["ratio"]["of_medians"] == pytest.approx(expected)
        assert len(row["ratio"]["interval"]) == 2
    assert next(report.parts()).row_count == len(rows)
