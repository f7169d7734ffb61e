"""Downloads that stopped halfway or fetched something else, and what lies beside a model."""

import random
import re
import shutil

import gguf
import pytest

from pipeline import InputError, Ring
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.files import unfinished
from pipeline.model.files.blob import local_blob
from pipeline.model.files.locate import locate
from tests import tiny_models
from tests.in_process import built, saved

APPLE_DOUBLE = b"\0\5\x16\7\0\2\0\0Mac OS X        ".ljust(4096, b"\0")


@pytest.mark.parametrize(
    ("name", "content", "given", "message"),
    [
        ("m.gguf.crdownload", b"GGUF", "m.gguf", "not there yet, only m.gguf.crdownload"),
        (".cache/huggingface/download/a.incomplete", b"", "", "unfinished download"),
        ("m.gguf", b"", "m.gguf", "is empty"),
        ("m.gguf", bytes(9000), "m.gguf", "is empty"),
        ("m.gguf", b"\n<!DOCTYPE html>", "m.gguf", "a web page"),
        ("m.gguf", b"Access to model a/b is restricted.", "m.gguf", "gated.*hf auth login"),
        ("._m.gguf", APPLE_DOUBLE, "._m.gguf", "macOS keeps beside a file"),
        ("._m.gguf", APPLE_DOUBLE, "", "holds no safetensors or GGUF model"),
        ("m.gguf.part", b"GGUF", "", "unfinished download, m.gguf.part"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_there_is_named(tmp_path, name, content, given, message):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        locate(str(tmp_path / given))


def test_a_dead_link_names_its_target(tmp_path):
    (tmp_path / "m.gguf").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"a link to .*gone, which is not there"):
        locate(str(tmp_path / "m.gguf"))


@pytest.mark.parametrize("given", ["m.gguf", ""])
def test_a_file_that_aria2_is_still_filling(tmp_path, given):
    shutil.copy(saved("llama", "gguf"), tmp_path / "m.gguf")
    (tmp_path / "m.gguf.aria2").touch()
    with pytest.raises(InputError, match="still being downloaded"):
        locate(str(tmp_path / given))


def test_leftovers_beside_a_gguf_change_nothing(tmp_path):
    for name in ("m", "mtp-m-Q8_0", "eagle3-m", "mmproj-m"):
        shutil.copy(saved("llama", "gguf"), tmp_path / f"{name}.gguf")
    adapter = gguf.GGUFWriter(tmp_path / "lora.gguf", "llama")
    adapter.add_type("adapter")
    tiny_models.finish(adapter, tmp_path / "lora.gguf")
    for name in ("config.json", "model.safetensors.index.json"):
        shutil.copy(saved("llama", "sharded") / name, tmp_path)
    (tmp_path / "._m.gguf").write_bytes(APPLE_DOUBLE)
    (tmp_path / "m-Q4_0.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "failed.gguf").touch()
    assert set(locate(str(tmp_path))[1].homes.values()) == {"m.gguf"}
    shutil.copy(tmp_path / "m.gguf", tmp_path / "n.gguf")
    with pytest.raises(InputError, match=r"several GGUF models: m.gguf, n.gguf\. "):
        locate(str(tmp_path))


def test_leftovers_beside_safetensors_change_nothing(tmp_path):
    folder = shutil.copytree(saved("llama"), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "m.safetensors")
    for name in [path.name for path in folder.iterdir()] + ["model-00001-of-00002.safetensors"]:
        (folder / f"._{name}").write_bytes(APPLE_DOUBLE)
    assert set(locate(str(folder))[1].homes.values()) == {"m.safetensors"}


def zeroed(tmp_path, source, *places):
    """A copy. A place is a tensor's name, and the shares of it at which zeros start and stop."""
    copy = shutil.copytree if source.is_dir() else shutil.copy
    model = str(copy(source, tmp_path / "model"))
    checkpoint = open_checkpoint(model)
    for name, start, stop in places:
        path, info = checkpoint.locate(name)
        with path.open("r+b") as file:
            file.seek(info.offset + int(start * info.size))
            file.write(bytes(int(stop * info.size) - int(start * info.size)))
    return model


def fetch_all(model):
    checkpoint = open_checkpoint(model)
    checkpoint.fetch(checkpoint.end_tensors() + checkpoint.layer_tensors(range(3)))


@pytest.mark.parametrize("form", ["safetensors", "F32", "Q8_0"])
def test_a_gap_of_one_block_is_refused_wherever_it_lies(tmp_path, form):
    model = tiny_models.build("llama", hidden_size=256)
    if form == "safetensors":
        path = tiny_models.save_safetensors(model, tmp_path) / "model.safetensors"
    else:
        path = tiny_models.save_gguf(model, tmp_path / "m.gguf", form)
    whole, rng = path.read_bytes(), random.Random(0)
    tensors = locate(str(path))[1].parse(local_blob(path))
    first = min(info.offset for info in tensors.values())
    for at in rng.sample(range(first + -first % 4096, len(whole) - 4096, 4096), 25):
        path.write_bytes(whole[:at] + bytes(4096) + whole[at + 4096 :])
        hit = [name for name, info in tensors.items() if -4096 < at - info.offset < info.size]
        with pytest.raises(InputError, match=f"bytes of ({'|'.join(hit)}) are zeros"):
            fetch_all(str(path))


@pytest.mark.parametrize(
    "place",
    [
        ("blk.1.ffn_up.weight", 0.25, 0.75),
        ("blk.1.ffn_down.weight", 0.5, 1),
        ("blk.1.attn_q.weight", 0, 1),
        ("token_embd.weight", 0, 1),
        ("token_embd.weight", 0.7, 1),
    ],
    ids=str,
)
def test_zeros_that_no_model_has_are_refused(tmp_path, monkeypatch, place):
    model = zeroed(tmp_path, saved("llama", "gguf"), place)
    with pytest.raises(InputError, match=f"{re.escape(model)} has a gap.*{place[0]}"):
        fetch_all(model)
    monkeypatch.setenv("PIPELINE_ALLOW_ZEROS", "1")
    fetch_all(model)


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_honest_zeros_load(tmp_path, form):
    experts = built("mixtral").config.num_local_experts
    places = [
        ("token_embd.weight", 0.75, 1),  # a padded vocabulary
        ("output.weight", 0.25, 0.5),  # reserved tokens
        ("blk.1.attn_output.weight", 0, 1),  # a layer that a merge switched off
        ("blk.1.ffn_down_exps.weight", 0, 1),
        ("blk.2.ffn_up_exps.weight", 0, 1 if form == "safetensors" else 1 / experts),
        ("blk.0.attn_q.weight", 0, 0.25),  # dead rows
        ("blk.0.attn_q.weight", 0.5, 0.75),
    ]
    fetch_all(zeroed(tmp_path, saved("mixtral", form), *places))


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_ring_starts_on_half_a_file(tmp_path, ranks):
    path = shutil.copytree(saved("llama"), tmp_path / "model") / "model.safetensors"
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(InputError, match=r"has a gap.* of model\.layers\.\d\.\S+ are zeros"):
        Ring(path.parent, local=ranks, threads=1).generate("hi", max_tokens=1)


def test_a_file_that_passed_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    scans, zero_runs = [], unfinished._zero_runs
    monkeypatch.setattr(unfinished, "_REMEMBERED", 0)
    monkeypatch.setattr(
        unfinished, "_zero_runs", lambda *given: scans.append(1) or zero_runs(*given)
    )
    model = zeroed(tmp_path, saved("llama", "gguf"))
    fetch_all(model)
    fetch_all(model)
    assert len(scans) == 1
    with open(model, "r+b") as file:
        file.seek(-5000, 2)
        file.write(bytes(5000))
    with pytest.raises(InputError, match="has a gap"):
        fetch_all(model)
