"""The copies that --quant keeps, and sends to workers."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from pipeline import ContextParams
from pipeline.batch import Batch, Span
from pipeline.cluster.weights.listing import Cut
from pipeline.cluster.weights.sender import supply
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.files import copies
from pipeline.model.shard import Backends, ModelShard
from tests import tiny_models
from tests.in_process import saved

UP = "blk.1.ffn_up.weight"


@pytest.fixture
def model(tmp_path):
    return Path(shutil.copytree(saved("llama3"), tmp_path / "model"))


@pytest.fixture
def quantised(monkeypatch):
    """The rows of each call of the quantiser."""
    calls, quantise = [], copies.quants.quantize
    monkeypatch.setattr(
        copies.quants, "quantize", lambda x, kind: calls.append(len(x)) or quantise(x, kind)
    )
    return calls


def output(checkpoint, quant="q4_0", **options):
    backends = Backends(ContextParams(model="any", threads=1, **options))
    shard = ModelShard(checkpoint, backends, range(checkpoint.config.layers), quant, "f16")
    x = np.random.default_rng(0).standard_normal((5, checkpoint.config.width), np.float32)
    return shard.forward(Batch(0, (Span(0, 0, 5, 5),), ids=(1, 2, 3, 4, 5)), x).tobytes()


def without_copies(path):
    checkpoint = open_checkpoint(str(path))
    checkpoint._copies = None
    return checkpoint


def test_a_copy_is_made_once_for_each_type_and_changes_no_bit(model, tmp_path, quantised):
    expected = {quant: output(without_copies(model), quant) for quant in ("q4_0", "q8_0")}
    for is_first in True, False:
        for quant, bits in expected.items():
            quantised.clear()
            assert output(open_checkpoint(str(model), str(tmp_path)), quant) == bits
            assert bool(quantised) == is_first
    (kept,) = copies.kept_copies(str(tmp_path))
    assert (kept.name, kept.source) == ("model", str(model))


@pytest.mark.parametrize("harm", [lambda data: data[:-40], lambda data: b"\1" + data[1:]])
def test_a_damaged_copy_is_made_again(model, tmp_path, caplog, harm):
    expected = output(open_checkpoint(str(model), str(tmp_path)))
    assert output(open_checkpoint(str(model), str(tmp_path))) == expected  # which checks it
    (path,) = tmp_path.glob(f"v1/quantised/*/{UP}.*")
    path.write_bytes(harm(sound := path.read_bytes()))
    assert output(open_checkpoint(str(model), str(tmp_path))) == expected
    assert (path.read_bytes(), caplog.text.count("is damaged")) == (sound, 1)


def test_a_changed_model_replaces_its_copy(model, tmp_path):
    before = output(open_checkpoint(str(model), str(tmp_path)))
    files = len(list(tmp_path.glob("v1/quantised/*/*")))
    tiny_models.save_safetensors(tiny_models.build("llama3", seed=1), model)
    after = output(open_checkpoint(str(model), str(tmp_path)))
    assert before != after == output(without_copies(model))
    assert len(list(tmp_path.glob("v1/quantised/*/*"))) == files


def test_a_full_disk_costs_only_the_copy(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(copies, "_LEFT_FREE", 1 << 60)
    assert output(open_checkpoint(str(model), str(tmp_path))) == output(without_copies(model))
    assert caplog.text.count("Cannot keep the quantised weights") == 1


@pytest.mark.parametrize("variant", tiny_models.FAMILIES)
@pytest.mark.slow_unless(variant=["llama3", "granite4", "deepseek-v3", "qwen2-moe"])
def test_a_worker_is_sent_the_copy_and_quantises_nothing(new_receiver, variant, quantised):
    head, worker = open_checkpoint(str(saved(variant))), new_receiver()
    expected, names = output(head), head.layer_tensors(range(head.config.layers))
    quantised.clear()
    with worker.call() as call:
        model_hash = supply(call, head, names, 1 << 20, cut=Cut(quant="q4_0"))
    assert output(worker.receiver.checkpoint(model_hash)) == expected
    assert quantised == []
    matrices = [one for name in names if (one := head.loaded(name, "q4_0")).is_converted]
    rest = [name for name in names if not head.loaded(name, "q4_0").is_converted]
    floats = sum(at.size for name in rest for _, at in head.pieces(name))
    assert 0 < worker.receiver.received <= sum(map(copies.stored_size, matrices)) + floats
    with worker.call() as call:  # the floats are another entry, for a head with no --quant
        supply(call, head, names, 1 << 20)
    assert output(worker.receiver.checkpoint(model_hash), None) == output(head, None)
