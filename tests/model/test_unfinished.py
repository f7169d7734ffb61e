"""Downloads that stopped halfway, or fetched something else."""

import os

import pytest

from pipeline import InputError
from pipeline.model.files import unfinished
from pipeline.model.files.locate import locate
from tests import tiny_models


@pytest.mark.parametrize(
    ("name", "content", "given", "message"),
    [
        ("m.gguf.crdownload", b"GGUF", "m.gguf", "not there yet, only m.gguf.crdownload"),
        (".cache/huggingface/download/a.incomplete", b"", "", "unfinished download"),
        ("m.gguf", b"", "m.gguf", "is empty"),
        ("m.gguf", bytes(9000), "m.gguf", "is empty"),
        ("m.gguf", b"\n<!DOCTYPE html>", "m.gguf", "a web page"),
        ("m.gguf", b"Access to model a/b is restricted.", "m.gguf", "gated.*hf auth login"),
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
def test_a_file_of_full_size_that_is_not_filled(tmp_path, monkeypatch, caplog, given):
    monkeypatch.setattr(unfinished, "_LEAST_BYTES", 0)
    path = tiny_models.save_gguf(tiny_models.build("llama"), tmp_path / "m.gguf")
    locate(str(tmp_path / given))
    assert "zeros" not in caplog.text
    size = path.stat().st_size
    os.truncate(path, size * 3 // 4 - 1)
    os.truncate(path, size)
    locate(str(tmp_path / given))
    assert f"about 25% of {path} is zeros" in caplog.text
    (tmp_path / "m.gguf.aria2").touch()
    with pytest.raises(InputError, match="still being downloaded"):
        locate(str(tmp_path / given))
