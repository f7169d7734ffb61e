import hashlib
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.files import digests
from pipeline.model.manifest import ModelMismatch, check_config, describe, verify
from pipeline.system.files import scratch
from tests import tiny_models

UP = "blk.1.ffn_up.weight"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hashed(monkeypatch):
    """Every span that gets hashed."""
    spans, real = [], digests.hash_spans
    monkeypatch.setattr(
        digests, "hash_spans", lambda path, new, *more: spans.extend(new) or real(path, new, *more)
    )
    return spans


@pytest.fixture(scope="module")
def model():
    return tiny_models.build("llama")


def gguf(model, path, **options):
    return open_checkpoint(str(tiny_models.save_gguf(model, path, **options)))


@pytest.fixture
def head(model, tmp_path):
    return gguf(model, tmp_path / "head.gguf")


@pytest.mark.parametrize("use_list", [True, False])
def test_the_same_tensors_agree_however_they_are_split(model, head, tmp_path, use_list):
    worker = gguf(model, tmp_path / "worker.gguf", split_max_tensors=7)
    names = head.layer_tensors(range(1, 3))
    manifest = msgpack.unpackb(msgpack.packb(describe(head, names)), use_list=use_list)
    assert verify(worker, names, manifest) == []
    stored = model.model.layers[1].mlp.up_proj.weight.detach().numpy().tobytes()
    assert manifest["tensors"][UP] == {"type": "F32", "sha256": hashlib.sha256(stored).hexdigest()}


def test_a_changed_bit_is_refused_although_its_digest_was_cached(model, head, tmp_path):
    worker = gguf(model, tmp_path / "worker.gguf")
    manifest = describe(head, [UP])
    verify(worker, [UP], manifest)
    tiny_models.flip_a_bit(worker, UP)
    worker = open_checkpoint(str(tmp_path / "worker.gguf"))
    with pytest.raises(ModelMismatch, match=UP) as refusal:
        verify(worker, [UP], manifest)
    for side in (head, worker):
        assert describe(side, [UP])["tensors"][UP]["sha256"] in str(refusal.value)


def test_each_kind_of_difference_shows_both_sides(model, head, tmp_path):
    names = head.layer_tensors(range(1))
    manifest = describe(head, names)
    folder = open_checkpoint(str(tiny_models.save_safetensors(model, tmp_path / "folder")))
    with pytest.raises(ModelMismatch, match="format: 'safetensors' here, 'gguf' on the head"):
        check_config(folder, manifest)
    scaled = gguf(tiny_models.build("llama-linear", num_key_value_heads=4), tmp_path / "a.gguf")
    with pytest.raises(ModelMismatch, match=r"rope.factor: 4.0 here, 1.0 on the head"):
        check_config(scaled, manifest)
    with pytest.raises(ModelMismatch, match=r"attn_q.weight: 'Q8_0' here, 'F32' on the head"):
        verify(gguf(model, tmp_path / "b.gguf", type="Q8_0"), names, manifest)
    biased = gguf(tiny_models.build("llama", attention_bias=True), tmp_path / "c.gguf")
    with pytest.raises(ModelMismatch, match=r"blk.0.mixer.qkv_bias: True here, False on the head"):
        check_config(biased, manifest)
    with pytest.raises(ModelMismatch, match=r"Only here: blk.1.attn_norm.*on the head: none"):
        verify(head, head.layer_tensors(range(2)), manifest)


def test_a_head_without_a_shard_leaves_its_tensors_uncompared(model, tmp_path):
    whole = tiny_models.save_safetensors(model, tmp_path / "whole", shard_size=100_000)
    partial = shutil.copytree(whole, tmp_path / "partial")
    worker = open_checkpoint(str(whole))
    (partial / worker.shards(UP)[0]).unlink()
    names = worker.layer_tensors(range(3))
    uncompared = verify(worker, names, describe(open_checkpoint(str(partial)), names))
    assert uncompared == [name for name in names if worker.shards(name)[0] == worker.shards(UP)[0]]


def test_ranks_that_hash_one_file_at_once_all_start_warm(head, hashed):
    shares = [head.layer_tensors(range(layer, layer + 1)) for layer in range(3)]
    with ThreadPoolExecutor(3) as ranks:
        cold = list(ranks.map(lambda names: describe(head, names), shares))
    assert len(hashed) == 27
    for names, manifest in zip(shares, cold, strict=True):
        assert verify(head, names, manifest) == []
    assert len(hashed) == 27


def test_a_rank_leaves_the_record_that_another_is_writing(head, hashed, cache):
    describe(head, head.layer_tensors(range(1)))
    (folder,) = cache.glob("v1/digests/*")
    with scratch(folder) as (unfinished, _):
        describe(head, head.layer_tensors(range(1, 2)))
        assert unfinished.exists()


def test_a_damaged_cache_costs_one_rehash(head, hashed, cache):
    manifest = describe(head, [UP])
    (record,) = (path for path in cache.rglob("*") if path.is_file())
    digest = manifest["tensors"][UP]["sha256"]
    record.write_bytes(record.read_bytes().replace(digest.encode(), b"0" * 64))
    assert describe(head, [UP]) == describe(head, [UP]) == manifest
    assert len(hashed) == 2


def test_an_unwritable_cache_costs_a_warning(head, cache, caplog):
    cache.write_text("a file in the folder's place")
    with caplog.at_level(logging.WARNING, "pipeline"):
        assert verify(head, [UP], describe(head, [UP])) == []
    assert "Cannot write to the cache" in caplog.text


def test_a_file_longer_than_a_piece_has_its_plain_digest(tmp_path, cache):
    for data in (bytes(range(251)) * 10_000, b"another version"):
        (tmp_path / "file").write_bytes(data)
        assert digests.file_digest(tmp_path / "file") == hashlib.sha256(data).hexdigest()
    assert sum(path.is_file() for path in cache.rglob("*")) == 1
    with pytest.raises(InputError, match="cut off"):
        digests.span_digests(tmp_path / "file", [(10, 10)])


JUNK = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(min_size=1) | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(st.sampled_from(["type", "sha256", "file", b"x", 1]), inner, min_size=1)
    ),
    max_leaves=5,
)
PLACES = [[], ["format"], ["config"], ["config", "hidden"], ["config", 7], ["tensors"]]
PLACES += [["tensors", UP], ["tensors", b"\x1b"], ["tensors", UP, "sha256"]]


@settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(place=st.sampled_from(PLACES), junk=JUNK)
def test_a_malformed_manifest_is_a_mismatch(head, place, junk):
    holder = root = {"root": describe(head, [UP])}
    *steps, last = ["root", *place]
    for step in steps:
        holder = holder[step]
    assume(holder.get(last, ...) != junk)
    holder[last] = junk
    with pytest.raises(ModelMismatch) as refusal:
        verify(head, [UP], root["root"])
    assert str(refusal.value).isprintable()
