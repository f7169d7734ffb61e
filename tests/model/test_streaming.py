"""Streamed layers and laps give the bits of resident layers in one lap."""

import errno
import os
import shutil
import time
from itertools import pairwise

import numpy as np
import pytest

from pipeline import ContextParams, InputError, RingError
from pipeline.batch import Batch, Commit, Fork, Span
from pipeline.errors import StateError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.loader import Loader
from pipeline.model.shard import Backends, ModelShard
from pipeline.model.streaming import streamer
from pipeline.placement import Assignment
from tests import tiny_models
from tests.in_process import TOKENS, Model, saved
from tests.layer_dumps import dump, load
from tests.model.test_state import Walk

SHORT = TOKENS[:12]


@pytest.fixture(autouse=True)
def any_disk_will_do(monkeypatch):
    monkeypatch.setattr(streamer, "_IN_MEMORY", ())
    monkeypatch.setattr(streamer, "_SPARE_DISK_BYTES", 0)


def windows(*edges):
    return tuple(range(*pair) for pair in pairwise(edges))


def dense_bytes(path, quant=None, **options):
    """What the layers take in memory, without their routed experts."""
    checkpoint = open_checkpoint(str(path))
    load = Loader(checkpoint, Backends(ContextParams(model=path, **options)).device, quant)
    layers = range(checkpoint.config.layers)
    return sum(load.ops.matrix_bytes(m) for i in layers for m in streamer._matrices_of(load, i))


def streamed(path, shard=0.85, quant=None, cache_type="f32", **options):
    """One rank, whose first layer is a lap of its own."""
    edges = 0, 1, open_checkpoint(str(path)).config.layers
    budget = round(shard * dense_bytes(path, quant, **options))
    model = Model(path, (), quant, cache_type, [Assignment(windows(*edges), budget)], **options)
    stats = model.shards[0].streaming_stats()
    assert 0 < stats["pool_bytes"] < stats["streamed_bytes"]
    return model


def stat(model, name):
    return model.shards[0].streaming_stats()[name]


@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
@pytest.mark.slow_unless(variant=tiny_models.ONE_OF_EACH_KIND)
def test_every_family_streams_to_the_same_bits(variant):
    path = saved(variant)
    model = streamed(path)
    assert stat(model, "image_bytes") == stat(model, "streamed_bytes")
    assert np.array_equal(model.logits(SHORT, chunk=5), Model(path).logits(SHORT))


@pytest.mark.parametrize(
    ("variant", "form", "quant", "options"),
    [
        ("llama", "gguf", None, {"layer_images": "off"}),
        ("llama", "split", "q4_0", {"prefetch": "off"}),
        ("qwen2", "sharded", "q8_0", {"layer_images": "off", "prefetch": "off"}),
        ("deepseek-v3", "safetensors", None, {"layer_images": "off"}),
        ("llama", "gguf", "q4_0", {"backend": "torch"}),
        ("qwen3.5-moe", "safetensors", None, {"backend": "torch"}),
        ("deepseek-v3", "gguf", None, {"backend": "torch"}),
    ],
)
def test_so_does_every_way_of_reading(variant, form, quant, options):
    path = saved(variant, form)
    wanted = Model(path, quant=quant, **options).logits(SHORT, chunk=5)
    assert np.array_equal(streamed(path, quant=quant, **options).logits(SHORT, chunk=5), wanted)


@pytest.mark.parametrize("variant", ["qwen3.5", "granite4", "mistral"])
def test_rewinds_forks_commits_and_dumps_hold_in_every_lap(variant):
    def check(got, tokens, start):
        assert np.array_equal(got, whole.logits(tokens)[start:])

    whole = Model(saved(variant))
    Walk(0, [streamed(saved(variant)), Model(saved(variant), [2])], check).walk(30)


def test_a_dump_that_fails_in_a_later_lap_changes_no_other_sequence():
    model = streamed(saved("llama"))
    model.run((0, 0, SHORT[:5]))
    dumps = dump(model.shards[0], 0)
    with pytest.raises(StateError, match="layer 2 is that of layer 1"):
        load(model.shards[0], 1, dumps | {2: dumps[1]})
    assert dump(model.shards[0], 0) == dumps


def test_batches_that_wait_share_a_read_and_keep_their_order(tiny):
    model, plain = streamed(tiny, 0.5, prefetch="off"), Model(tiny)
    batches = [
        Batch(0, (Span(0, 0, 6, 6),)),
        Batch(1, (Span(1, 4, 3, 3),), forks=(Fork(0, 1, 4),)),
        Batch(2, (), released=(0,)),
        Batch(3, (Span(1, 5, 2, 2), Span(0, 0, 2, 2)), commits=(Commit(1, 7),)),
    ]
    work = [(batch, model.ends.embed(TOKENS[: batch.tokens])) for batch in batches]
    wanted = [plain.forward(*one) for one in work]
    (shard,) = model.shards
    work = list(shard.forward_all(work))
    shard._read_s = np.inf  # as on a drive so slow that sharing always pays
    work = list(shard.forward_all([(batch._replace(lap=1), x) for batch, x in work]))
    assert [batch.id for batch, _ in work] == [0, 1, 2, 3]
    assert all(np.array_equal(x, other) for (_, x), other in zip(work, wanted, strict=True))
    assert stat(model, "bytes_read") == stat(model, "streamed_bytes")


def test_laps_may_interleave_and_prefetch_stays_within_its_pool(tiny):
    model, wanted = streamed(tiny, 0.5), Model(tiny).logits(SHORT)
    (shard,), batches = model.shards, [Batch(i, (Span(0, 4 * i, 4, 4),)) for i in range(3)]
    assert 0 < stat(model, "bytes_read") <= stat(model, "pool_bytes")  # before any batch
    xs = [model.ends.embed(SHORT[4 * i :][:4]) for i in range(3)]
    for i, lap in (0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (2, 1):
        xs[i] = shard.forward(batches[i]._replace(lap=lap), xs[i])
    assert np.array_equal(model.ends.logits(np.concatenate(xs)), wanted)
    before = stat(model, "bytes_read")
    model.run((0, 12, [1]))
    assert stat(model, "bytes_read") - before == stat(model, "streamed_bytes")


def test_the_rate_of_reads_can_be_capped(tiny):
    began = time.monotonic()
    model = streamed(tiny, 0.5, disk_rate="5MB")
    model.logits(SHORT, chunk=6)
    assert time.monotonic() - began >= 2 * stat(model, "streamed_bytes") / 5e6


def test_a_failed_read_names_its_file_and_spoils_no_later_one(tmp_path, monkeypatch):
    path = shutil.copy(saved("llama", "gguf"), tmp_path / "model.gguf")
    model, content = streamed(path, layer_images="off", prefetch="off"), path.read_bytes()
    wanted = model.logits(SHORT)
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.model.files.blob.FileVersion.check", lambda *_: None)
        os.truncate(path, 5000)  # as if the drive were at fault
        with pytest.raises(RingError, match=r"Cannot read .*model\.gguf"):
            model.logits(SHORT)
        path.write_bytes(content)
        assert np.array_equal(model.logits(SHORT), wanted)
    with pytest.raises(RingError, match=r"model\.gguf has changed"):
        model.logits(SHORT)


def test_an_image_cut_short_is_read_from_the_model_instead(tiny, caplog):
    model = streamed(tiny, 0.5)
    os.ftruncate(model.shards[0]._streamer._source._images._file.fileno(), 4096)
    assert np.array_equal(model.logits(SHORT, chunk=5), Model(tiny).logits(SHORT))
    assert "comes from the model from now on" in caplog.text


@pytest.mark.parametrize("cause", ["No space left", "--cache-limit", "in memory", "Not a dir"])
def test_without_room_for_images_it_says_so_and_runs(tiny, tmp_path, monkeypatch, caplog, cause):
    options, write = {"cache_dir": tmp_path / "cache"}, os.pwrite

    def fill_up(descriptor, data, offset):
        if offset > 100_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data, offset)

    if cause == "No space left":
        monkeypatch.setattr(os, "pwrite", fill_up)
    elif cause == "--cache-limit":
        options["cache_limit"] = 200_000
    elif cause == "in memory":
        monkeypatch.setattr(streamer, "_IN_MEMORY", (streamer._file_system(tmp_path),))
    else:
        options["cache_dir"].touch()
    model = streamed(tiny, 0.5, **options)
    assert stat(model, "image_bytes") < stat(model, "streamed_bytes")
    assert "repacked at each read" in caplog.text
    assert cause in caplog.text
    assert np.array_equal(model.logits(SHORT, chunk=5), Model(tiny).logits(SHORT))


def test_closing_leaves_no_file_open(tiny, tmp_path):
    (shard,) = streamed(tiny, 0.5, cache_dir=tmp_path).shards
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
    file = shard._streamer._source._images._file
    shard.close()
    assert file.closed


def test_a_budget_below_one_layer_is_refused(tiny):
    with pytest.raises(InputError, match="too little: one of them takes"):
        streamed(tiny, 0.1)


def test_a_new_share_loads_only_what_the_old_one_lacks(tiny, monkeypatch):
    model, checkpoint = Model(tiny), open_checkpoint(tiny)
    wanted, backends = model.logits(SHORT), Backends(ContextParams(model=tiny, threads=1))
    loaded, load = [], backends.device.matrix
    monkeypatch.setattr(backends.device, "matrix", lambda m: loaded.append(m.name) or load(m))

    def replace(old, layers, quant=None):
        loaded.clear()
        shard = ModelShard(checkpoint, backends, layers, quant, "f32", reuse=old)
        model.shards, model.ends = [shard], shard.load_ends()
        assert not old or not old._last_loader.held
        return shard

    shard = replace(replace(None, range(5)), range(2, 6))
    assert {name[:6] for name in loaded} == {"blk.5."}
    shard = replace(shard, range(7))
    assert {name[:6] for name in loaded} == {"blk.0.", "blk.1.", "blk.6."}
    shard = replace(shard, Assignment(windows(0, 3, 7), dense_bytes(tiny) // 2))
    assert not loaded
    assert not shard._last_loader.held.keys() & shard._streamer.views.keys()
    assert np.array_equal(model.logits(SHORT), wanted)
    replace(shard, range(7), "q8_0")
    assert np.array_equal(model.logits(SHORT), Model(tiny, quant="q8_0").logits(SHORT))
