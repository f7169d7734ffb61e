"""Streamed equals resident: for every family, layout, backend and number of slots."""

import os
import shutil
from contextlib import closing
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from safetensors.torch import save_file

from pipeline import ContextParams
from pipeline.batch import Batch, Span
from pipeline.errors import InputError, RingError
from pipeline.kernels.interface import Routes
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.expert_cache import LocalStores, Prefetch
from pipeline.model.experts import join, partial_sum, subtrees
from pipeline.model.files import disk_reader
from pipeline.model.files.blob import FileVersion, extent_of
from pipeline.model.files.disk_reader import DiskReader
from pipeline.model.loader import Loader
from pipeline.model.shard import Backends, ModelShard
from tests import gguf_pins, tiny_models
from tests.in_process import built, saved
from tests.model.test_attention_families import packed_gpt_oss
from tests.model.test_fp8 import BLOCKS, quantise, rewrite
from tests.processes import GREEDY

SPARSE = [
    variant
    for variant, config in tiny_models.VARIANTS.items()
    if (config.get("num_experts_per_tok") and "dense" not in variant)
    or variant in ("mixtral", "gemma4-moe")
]


def outputs(path, budget=None, **options):
    """Of the layers, for a prefill and some decode. Then the stores' statistics."""
    params = ContextParams(model=path, **{"threads": 1, "io_threads": 3, "chunk_kb": 8, **options})
    checkpoint = open_checkpoint(str(path))
    x = np.random.default_rng(0).standard_normal((26, checkpoint.config.width), np.float32)
    with closing(LocalStores(params, budget)) as stores:
        layers = range(checkpoint.config.layers)
        shard = ModelShard(checkpoint, Backends(params), layers, params.quant, "f32", stores=stores)
        spans = Span(0, 0, 20, 20), Span(0, 20, 1, 0), Span(0, 21, 1, 1), Span(0, 22, 4, 4)
        rows = [
            shard.forward(Batch(0, (s,), ids=(7,) * s.tokens), x[s.start :][: s.tokens])
            for s in spans
        ]
        return np.concatenate(rows), stores.stats()


def assert_streams(path, slots=(2,), **options):
    wanted, nothing = outputs(path, **options)
    assert not nothing
    for count in slots:
        got, stats = outputs(path, expert_slots=count, expert_prefetch="on", **options)
        assert np.array_equal(got, wanted)
        assert stats["slots"] == min(count, stats["experts"])
        assert stats["bytes_read"] > 0
    return stats


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize("variant", SPARSE)
def test_every_family(variant, form):
    assert_streams(saved(variant, form), slots=(1, 7))


def fused(folder):
    shutil.copytree(saved("qwen3-moe"), folder)
    save_file(tiny_models.weights(built("qwen3-moe")), folder / "model.safetensors")
    return folder


def mixed(folder):
    """Each layer's experts are of other types."""
    kinds = iter(["Q4_0", "Q8_0", "F16", "F32", "Q5_1", "Q4_0", "Q8_0", "Q8_0", "Q4_1"])
    add = gguf.GGUFWriter.add_tensor

    def retyped(writer, name, values, raw_dtype):
        kind = gguf.GGMLQuantizationType[next(kinds)] if "_exps" in name else raw_dtype
        add(writer, name, gguf.quantize(values, kind), raw_dtype=kind)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gguf.GGUFWriter, "add_tensor", retyped)
        return gguf_pins.save("granite-moe", built("granite-moe"), folder / "mixed.gguf")


LAYOUTS = {
    "fused": fused,
    "sharded": lambda folder: saved("mixtral", "sharded"),
    "transposed": lambda folder: saved("gpt-oss"),
    "mxfp4": lambda folder: packed_gpt_oss(folder)[0],
    "fp8": lambda folder: rewrite(
        "mixtral", folder, quantise("mixtral", *BLOCKS[1:])[0], BLOCKS[0]
    ),
    "mixed types": mixed,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_on_both_backends(layout, tmp_path):
    path = LAYOUTS[layout](tmp_path / "model")
    assert_streams(path, slots=(2, 99))
    assert_streams(path, backend="torch")
    assert_streams(path, quant="q4_0")
    gates = open_checkpoint(str(path)).tensor("blk.0.ffn_up_exps.weight")
    is_plain = extent_of(gates.read_rows, 32, 64) is not None
    assert is_plain == (layout in ("fused", "sharded", "mixed types"))


def test_sizes_bound_the_slots_of_layers_that_differ(tmp_path):
    path = mixed(tmp_path)
    wanted, stats = outputs(path, expert_cache="1GiB")
    assert stats["slots"] == stats["experts"] == stats["needed"] - stats["hits"]
    for size in stats["slot_bytes"], stats["slot_bytes"] - 1, stats["slot_bytes"] // 5:
        got, fewer = outputs(path, expert_cache=size)
        assert np.array_equal(got, wanted)
        assert size / 2 < fewer["slot_bytes"] <= size
    assert outputs(path, budget=size + 3 * 8192)[1]["slot_bytes"] == fewer["slot_bytes"]
    assert outputs(path, budget=1)[1]["slots"] == 1
    with pytest.raises(InputError, match="cannot hold one expert: give at least"):
        outputs(path, expert_cache=100)


def one_layer(path, held=None, **options):
    params = ContextParams(model=path, threads=1, io_threads=2, **options)
    load, stores = Loader(open_checkpoint(str(path)), Backends(params).device), LocalStores(params)
    store = stores(load, 0, load.config.blocks[0].feed_forward, held)
    h = np.random.default_rng(0).standard_normal((64, 64), np.float32)

    def routes(ids):
        return Routes(np.int32(ids), load.ops.upload(np.full(np.shape(ids), 0.3, np.float32)))

    def run(*ids):
        x = load.ops.upload(h[: len(ids)])
        return load.ops.download(store.run(x, routes(ids), load.ops.upload(h[: len(ids)])))

    return SimpleNamespace(ops=load.ops, stores=stores, store=store, h=h, routes=routes, run=run)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """With 22 experts, whose names do not sort as their numbers do."""
    model = tiny_models.build("qwen3-moe", num_experts=22, num_hidden_layers=1)
    return tiny_models.save_safetensors(model, tmp_path_factory.mktemp("wide"))


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("cut", [1, 8, 11, 16])
def test_partial_sums_of_stores_that_hold_a_part_join_exactly(wide, backend, cut):
    ids = np.sort(np.random.default_rng(1).random((64, 22)).argsort()[:, :6])
    parts, whole = [], one_layer(wide, backend=backend)
    for held, slots in (range(cut, 22), 3), (range(cut), None):
        part = one_layer(wide, held, backend=backend, expert_slots=slots)
        with closing(part.stores):
            h, routes = part.ops.upload(part.h), part.routes(ids)
            trees = subtrees(held, 22)
            parts += [(t, partial_sum(part.ops, part.store, h, routes, t)) for t in trees]
            with pytest.raises(ValueError, match="not held"):
                part.run(*ids)
    assert np.array_equal(join(parts, whole.h.copy()), whole.run(*ids))


def test_a_scan_reads_each_expert_once_in_file_order_and_spares_the_hot_ones(wide, monkeypatch):
    layer, offsets, fill = one_layer(wide, expert_slots=8), [], DiskReader.fill_from

    def watched(reader, ops, places, *rest):
        offsets.append(places[0][1])
        return fill(reader, ops, places, *rest)

    def reads(*ids):
        offsets.clear()
        layer.run(*ids)
        return len(offsets)

    monkeypatch.setattr(DiskReader, "fill_from", watched)
    with closing(layer.stores):
        assert [reads([2, 9, 20]) for _ in range(3)] == [3, 0, 0]
        assert reads(*(sorted((3 * t + i) % 22 for i in range(3)) for t in range(64))) == 19
        assert offsets == sorted(offsets)
        assert reads([2, 9, 20]) == 0
        for _ in range(80):  # use moves on, to as many as there are slots
            reads([0, 1, 3, 4])
            reads([5, 6, 7, 8])
        assert reads([0, 1, 3, 4]) == reads([5, 6, 7, 8]) == 0


def test_a_failed_read_fails_the_run_and_spoils_no_later_one(wide, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_reader, "_PAUSES", (0,))
    monkeypatch.setattr(FileVersion, "check", lambda *_: None)  # as if the drive were at fault
    file = shutil.copytree(wide, tmp_path / "copy") / "model.safetensors"
    layer, whole = one_layer(file.parent, expert_slots=4), file.read_bytes()
    ids = [[n, n + 11] for n in range(11)]
    with closing(layer.stores):
        os.truncate(file, len(whole) // 2)
        with pytest.raises(RingError, match=rf"Cannot read {file} at offset \d+"):
            layer.run(*ids)
        file.write_bytes(whole)
        assert np.array_equal(layer.run(*ids), one_layer(wide).run(*ids))


def test_only_prefetch_reads_ahead():
    path = saved("granite-moe", "gguf")
    on, off = (outputs(path, expert_slots=8, expert_prefetch=mode)[1] for mode in ("on", "off"))
    assert on["prefetched"] >= on["prefetch_hits"] > 0 == off["prefetched"]


def test_auto_guesses_only_while_that_is_faster():
    prefetch = Prefetch("auto")

    def share_guessing(cost, passes):
        guessed = []
        for _ in range(passes):
            guessed.append(prefetch.guessing)
            prefetch.passed(cost if prefetch.guessing else 1.0)
        return np.mean(guessed[-400:])

    assert share_guessing(2.0, 1000) < 0.05
    assert share_guessing(0.8, 1500) > 0.9
    assert share_guessing(1.0, 1500) < 0.1


def test_every_rank_of_a_ring_streams(launch):
    flags = "-m", saved("granite-moe", "gguf"), "-t", 1, *GREEDY, "-n", 6, "--json"
    alone, ring = launch(*flags), launch(*flags, "--local", 2, "--expert-slots", 2)
    alone, ring = alone.json(), ring.json()
    assert (ring["tokens"], ring["logprobs"]) == (alone["tokens"], alone["logprobs"])
    assert [rank["experts"]["slots"] for rank in ring["ranks"]] == [2, 2]
    assert all(rank["experts"]["bytes_read"] for rank in ring["ranks"])
