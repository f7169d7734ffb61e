"""A model's own sampling settings lie above our defaults, and below flags and fields."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline import Ring
from pipeline.model.sampling_defaults import sampling_defaults
from tests.server.serving import served

ASK = [{"role": "user", "content": "Hi"}]
SHORT = {"seed": 1, "max_tokens": 16, "ignore_eos": True}


def test_a_ggufs_settings():
    values = {"temp": float(np.float32(0.6)), "top_k": -1, "penalty_repeat": 1.5, "mirostat": 0}
    metadata = {f"general.sampling.{key}": value for key, value in values.items()}
    found = sampling_defaults(SimpleNamespace(gguf_metadata=metadata))
    assert found == {"temp": 0.6, "top_k": 0, "repeat_penalty": 1.5}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 0.7, "top_p": None, "max_length": 20}, {"temp": 0.7}),
        ({"temperature": 0.7, "do_sample": False}, {"temp": 0}),
        ({"stop_strings": ["a"], "min_p": 0.1}, {"stop": ("a",), "min_p": 0.1}),
        ({"top_p": 7, "top_k": 20}, {"top_k": 20}),
    ],
)
def test_a_folders_settings(tmp_path, caplog, settings, expected):
    (path := tmp_path / "generation_config.json").write_text(json.dumps(settings))
    checkpoint = SimpleNamespace(name="m", gguf_metadata=None, side_file=lambda name: path)
    assert sampling_defaults(checkpoint) == expected
    assert ("ignoring top_p" in caplog.text) == (settings.get("top_p") == 7)


def test_each_way_in_takes_them_as_its_defaults(tiny, alone, tmp_path, launch):
    folder = Path(shutil.copytree(tiny, tmp_path / "model"))
    settings = {"temperature": 1.9, "top_k": 3, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(settings))

    def expected(**changes):
        own = {"temp": 1.9, "top_k": 3, "repeat_penalty": 1.5}
        return alone.generate(ASK, **SHORT | own | changes).text

    assert len({alone.generate(ASK, **SHORT).text, expected(), expected(top_k=9)}) == 3
    with Ring(folder, threads=1) as ring:
        assert ring.generate(ASK, **SHORT).text == expected()
        assert ring.generate(ASK, top_k=9, **SHORT).text == expected(top_k=9)

    flags = "-m", folder, "--seed", 1, "-n", 16, "--ignore-eos", "--top-k", 9
    run = launch(*flags, "-t", 1, "-p", "Hi", "--json")
    with served(tmp_path / "model", *flags) as server:
        for fields, changes in (({}, {}), ({"temperature": 0.2}, {"temp": 0.2})):
            reply = server.client.chat.completions.create(model="", messages=ASK, **fields)
            assert reply.choices[0].message.content == expected(
                top_k=9, top_p=1, min_p=0, **changes
            )
    run.ends(0)
    assert json.loads(run.out)["text"] == expected(top_k=9)
