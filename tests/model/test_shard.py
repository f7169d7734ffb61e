import numpy as np
import pytest

from pipeline import ContextParams
from pipeline.batch import Batch, Span
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.model.shard import Backends, ModelShard
from tests import tiny_models
from tests.in_process import TOKENS, Model, expected, saved


@pytest.mark.parametrize(("quant", "most"), [("q8_0", 0.06), ("q4_0", 0.6)])
def test_quant_equals_a_file_stored_that_way_and_stays_close(tmp_path, quant, most):
    exact = expected("qwen2")
    model = Model(saved("qwen2"), quant=quant)
    assert 0 < np.linalg.norm(model.logits() - exact) / np.linalg.norm(exact) < most
    stored = Model(tiny_models.save_gguf(tiny_models.build("qwen2"), tmp_path / "q", quant.upper()))
    batch, x = Batch(0, (Span(1, 0, 9, 9),)), model.ends.embed(TOKENS[:9])
    assert np.array_equal(model.shards[0].forward(batch, x), stored.shards[0].forward(batch, x))


def test_a_share_reads_and_caches_only_its_own_layers(monkeypatch):
    path, asked, locate = saved("llama"), set(), Checkpoint.locate
    monkeypatch.setattr(Checkpoint, "locate", lambda c, name: asked.add(name) or locate(c, name))
    backends = Backends(ContextParams(model=path))
    shard = ModelShard(open_checkpoint(str(path)), backends, range(1, 2), None, "f16")
    assert {name[:6] for name in asked} == {"blk.1."}
    shard.forward(Batch(0, (Span(0, 0, 65, 0),)), np.ones((65, 64), np.float32))
    assert shard.peak_cache_bytes() == 128 * 2 * 64 * 2  # two pages of f16 keys and values


def test_a_span_may_not_skip_ahead_or_continue_a_released_sequence():
    model = Model(saved("llama", "gguf"))
    model.run((0, 0, TOKENS[:5]))
    with pytest.raises(ValueError, match="6 is past"):
        model.run((0, 6, TOKENS[:1]))
    with pytest.raises(ValueError, match="end at 0"):
        model.run((0, 5, TOKENS[:1]), released=(0,))
