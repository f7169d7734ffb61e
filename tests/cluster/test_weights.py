"""What a rank with no model is sent, and that it computes the same bits from it."""

import logging
import shutil
from functools import cache

import msgpack
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pipeline import ContextParams
from pipeline.batch import Batch, Span
from pipeline.cluster.protocol import Wanted, WeightsTag
from pipeline.cluster.weights import sender
from pipeline.cluster.weights.listing import Listing, make_listing
from pipeline.cluster.weights.sender import WeightsRefused
from pipeline.comm.schema import read
from pipeline.comm.wire import pack
from pipeline.errors import InputError, PipelineError, WireError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.files import digests
from pipeline.model.manifest import model_hash
from pipeline.model.shard import Backends, ModelShard
from scripts.random_gguf import Shape, write_model
from tests import gguf_pins, tiny_models
from tests.cluster.weight_receivers import ListeningReceiver, stored_bytes
from tests.in_process import built, saved
from tests.model import mock_hub, test_fp8

LAYERS = range(1, 3)
UP = "blk.1.ffn_up.weight"


def opened(variant="llama3", form="gguf"):
    return open_checkpoint(str(saved(variant, form)))


def output(checkpoint, quant=None):
    backends = Backends(ContextParams(model="any", threads=1))
    shard = ModelShard(checkpoint, backends, LAYERS, quant, "f16")
    x = np.random.default_rng(0).standard_normal((5, checkpoint.config.width), np.float32)
    return shard.forward(Batch(0, (Span(0, 0, 5, 5),), ids=(3, 1, 4, 1, 5)), x).tobytes()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    one = ListeningReceiver(tmp_path_factory.mktemp("weights"))
    yield one
    one.close()


@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
@pytest.mark.slow_unless(variant=tiny_models.ONE_OF_EACH_KIND)
def test_every_family_computes_the_same_bits_from_the_cache(shared, variant):
    for form, quant in ("safetensors", "q4_0"), ("gguf", None):
        head = opened(variant, form)
        received, _ = shared.take(head, head.layer_tensors(LAYERS))
        assert received.config == head.config
        assert output(received, quant) == output(head, quant)


@pytest.mark.parametrize("form", ["sharded", "split", "quantised", "fp8"])
def test_every_format_travels_at_its_stored_size(new_receiver, form, tmp_path):
    if form == "fp8":
        scheme, ending, block = test_fp8.BLOCKS
        narrow, _ = test_fp8.quantise("deepseek-v3", ending, block)
        path = test_fp8.rewrite("deepseek-v3", tmp_path / "fp8", narrow, scheme)
    elif form == "quantised":
        path = gguf_pins.save("qwen3-moe", built("qwen3-moe"), tmp_path / "q.gguf", "Q5_0")
    else:
        path = saved("phi3", form)
    head = open_checkpoint(str(path))
    names = head.layer_tensors(LAYERS)
    received, sent = new_receiver().take(head, names)
    assert sent == stored_bytes(head, names)  # a fused tensor, too, goes only once
    assert received.is_fp8 == (form == "fp8")
    assert output(received) == output(head)
    assert output(new_receiver("further").take(received, names)[0], "q4_0") == output(head, "q4_0")
    with pytest.raises(InputError, match=r"has not been sent blk\.0\.attn_norm"):
        received.tensor("blk.0.attn_norm.weight")


@pytest.mark.parametrize(("max_memory", "piece"), [(None, 16 << 20), ("1GiB", 1 << 20)])
def test_pieces_have_16_mib_unless_memory_is_capped(
    new_receiver, tmp_path, monkeypatch, max_memory, piece
):
    write_model(tmp_path / "wide.gguf", Shape(1, 512, 1024, 10240, 8, 8))
    head, sizes = open_checkpoint(str(tmp_path / "wide.gguf")), []
    real, names = sender._read, head.layer_tensors(range(1))
    monkeypatch.setattr(sender, "_read", lambda *to: sizes.append(len(data := real(*to))) or data)
    new_receiver(max_memory=max_memory).take(head, names)
    whole, rest = divmod(stored_bytes(head, names), piece)
    assert whole
    assert sizes == [piece] * whole + [rest]


def test_the_same_model_is_read_from_the_ranks_own_copy(new_receiver):
    head, worker = opened(), new_receiver(model=saved("llama3", "split"))
    own, sent = worker.take(head, head.layer_tensors(LAYERS), strict=True)
    assert sent == 0
    assert own.locate(UP)[0].parent == saved("llama3", "split").parent


def test_a_copy_that_differs_is_replaced_with_a_warning_or_refused(new_receiver, tmp_path, caplog):
    head, path = opened(), shutil.copy(saved("llama3", "gguf"), tmp_path / "copy.gguf")
    tiny_models.flip_a_bit(open_checkpoint(str(path)), UP)
    worker, names = new_receiver(model=path), head.layer_tensors(LAYERS)
    with pytest.raises(WeightsRefused, match=f"differ in the SHA-256 of {UP}"):
        worker.take(head, names, strict=True)
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        received, sent = worker.take(head, names)
    assert sent == stored_bytes(head, names)
    assert output(received) == output(head)
    assert caplog.text.count(UP) == 2  # on each side


def test_a_copy_that_is_replaced_under_a_worker_serves_only_a_head_that_has_it(
    new_receiver, tmp_path
):
    old, path = opened(), shutil.copy(saved("llama3", "gguf"), tmp_path / "copy.gguf")
    worker, names = new_receiver(model=path), old.layer_tensors(LAYERS)
    worker.take(old, names, strict=True)
    tiny_models.flip_a_bit(open_checkpoint(str(path)), UP)
    with pytest.raises(WeightsRefused, match=f"{UP}.* Here it is in {path}"):
        worker.take(old, names, strict=True)
    new = open_checkpoint(str(path))
    assert output(worker.take(new, names, strict=True)[0]) == output(new)


def test_a_shard_that_the_head_lacks_must_stay_as_the_first_worker_had_it(new_receiver, tmp_path):
    theirs, ours = (shutil.copytree(saved("llama3", "sharded"), tmp_path / name) for name in "ab")
    (ours / opened(form="sharded").shards(UP)[0]).unlink()
    head, worker = open_checkpoint(str(ours)), new_receiver(model=theirs)
    for _ in range(2):
        worker.take(head, [UP], strict=True)
    tiny_models.flip_a_bit(open_checkpoint(str(theirs)), UP)
    with pytest.raises(WeightsRefused, match=f"differ in the SHA-256 of {UP}"):
        worker.take(head, [UP], strict=True)


def test_a_copy_with_a_further_optional_tensor_is_another_model(new_receiver, tmp_path):
    def drop(metadata, tensors):
        del tensors["rope_freqs.weight"]

    head = open_checkpoint(
        str(gguf_pins.save("llama3", built("llama3"), tmp_path / "h.gguf", change=drop))
    )
    received, _ = new_receiver(model=saved("llama3", "gguf")).take(head, head.layer_tensors(LAYERS))
    assert output(received) == output(head) != output(opened())


def test_a_models_hash_follows_its_weights_and_is_read_once(tmp_path, monkeypatch):
    path = str(shutil.copy(saved("llama3", "gguf"), tmp_path / "copy.gguf"))
    original = model_hash(open_checkpoint(path))
    assert original == model_hash(opened()) == model_hash(opened(form="split"))
    tiny_models.flip_a_bit(open_checkpoint(path), "token_embd.weight")
    changed = model_hash(open_checkpoint(path))
    assert changed != original
    monkeypatch.setattr(digests, "hash_spans", None)
    assert model_hash(open_checkpoint(path)) == changed


def test_a_hub_model_is_downloaded_only_as_far_as_it_is_sent(new_receiver, tmp_path, monkeypatch):
    with mock_hub.serving(monkeypatch, tmp_path / "caches") as hub:
        hub.repos = {"org/a": saved("qwen2", "sharded"), "org/b": saved("qwen2-yarn", "sharded")}
        head = open_checkpoint("org/a")
        assert model_hash(head) != model_hash(open_checkpoint("org/b"))
        assert head.stored_type(UP) == "F32"
        assert hub.weight_downloads() == []
        names = head.layer_tensors(LAYERS)
        received, _ = new_receiver().take(head, names)
        assert hub.weight_downloads() == sorted({s for name in names for s in head.shards(name)})
        assert model_hash(open_checkpoint("org/a")) == received.known_hash
    assert output(received) == output(opened("qwen2", "sharded"))


@pytest.mark.parametrize(
    ("entry", "offset", "reason"),
    [
        ("config.json", 0, "matching regex"),
        ("f" * 64, 0, "not offered"),
        ("own", -1, ">= 0"),
        ("own", 1 << 40, "not offered"),
        ("own", "0", "got `str`"),
    ],
)
def test_the_head_sends_only_what_it_listed(entry, offset, reason):
    _, places = make_listing(opened(), [UP])
    key = next(iter(places)) if entry == "own" else entry
    with pytest.raises(WireError, match=reason):
        sender._wanted(read({"entries": {key: offset}}, Wanted), places)


def test_messages_out_of_turn_are_declined_and_store_nothing(new_receiver):
    worker, head = new_receiver(), opened()
    listing, _ = make_listing(head, [UP])
    piece = *pack(WeightsTag.PIECE, {}, meta={"segments": [["f" * 64, 0, 4]]}), b"data"

    def answer(call, *frames):
        call.send_frames(frames)
        while (message := call.receive()).tag == WeightsTag.WORKING:
            pass
        return message.meta.get("reason", message.tag)

    with worker.call() as call:
        assert "not asked for" in answer(call, *piece)
        assert "one payload" in answer(call, *piece[:2])
        bad, good = ({"model_hash": name} for name in ("../name", "0" * 64))
        assert "model_hash" in answer(call, *pack(WeightsTag.LISTING, {}, meta=bad), listing)
        assert answer(call, *pack(WeightsTag.LISTING, {}, meta=good), listing) == WeightsTag.WANTED
        assert "not asked for" in answer(call, *piece)
    assert worker.files() == []
    assert worker.take(head, [UP])[1] == stored_bytes(head, [UP])


@cache
def listed(variant):
    head = opened(variant, "safetensors")
    return make_listing(head, head.layer_tensors(LAYERS))[0]


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else []
    items = enumerate(value[:4]) if isinstance(value, list) else items
    return [path, *(place for key, item in items for place in places(item, (*path, key)))]


JUNK = st.sampled_from(
    [None, True, -1, 0, 3, 1 << 40, 1e300, float("nan"), "", "../x", "\x1b[2J", b"x", [], [[]], {}]
)


@pytest.mark.parametrize("variant", ["deepseek-v3", "qwen3.5-moe", "granite4"])
@settings(max_examples=80)
@given(data=st.data())
def test_a_malformed_listing_is_refused_in_printable_words(variant, data):
    root = {"root": msgpack.unpackb(listed(variant))}
    *steps, last = "root", *data.draw(st.sampled_from(places(root["root"])))
    holder = root
    for step in steps:
        holder = holder[step]
    junk = data.draw(JUNK)
    assume(holder[last] != junk)
    holder[last] = junk
    try:
        listing = Listing.parse(msgpack.packb(root["root"]))
    except PipelineError as error:
        words = str(error)
    else:  # some changes describe another model that is possible
        words = listing.name
        assert all(len(entry.digest) == 64 and entry.size < 1 << 20 for entry in listing.entries)
    assert words.isprintable()
