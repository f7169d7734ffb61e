"""A ring computes with the bytes that it started with, or stops and names the file."""

import os
import shutil

import psutil
import pytest

from pipeline import PipelineError, Ring
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.files.blob import FileChanged
from pipeline.model.manifest import describe
from tests import gguf_pins, tiny_models
from tests.in_process import TOKENS, saved

GREEDY = {"temp": 0, "max_tokens": 8, "ignore_eos": True}
UP = "blk.2.ffn_up_exps.weight"


def overwrite_with_the_old_times(other, path):
    before = path.stat()
    shutil.copyfile(other, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "mv": lambda other, path: os.replace(shutil.copy(other, f"{path}.new"), path),
    "cp": shutil.copyfile,
    "cp, times put back": overwrite_with_the_old_times,
}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """Other weights of the same shapes."""
    model = tiny_models.build("mixtral", seed=1)
    return gguf_pins.save("mixtral", model, tmp_path_factory.mktemp("other") / "m.gguf")


@pytest.fixture
def path(tmp_path):
    shutil.copy(saved("mixtral", "gguf"), tmp_path / "m.gguf")
    return tmp_path / "m.gguf"


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_read_or_hashed_from_a_changed_file(path, other, change):
    used, unused = open_checkpoint(str(path)), open_checkpoint(str(path))
    tensor = used.tensor(UP)
    CHANGES[change](other, path)
    for attempt in (
        tensor.floats,
        lambda: describe(used, [UP]),
        lambda: unused.tensor(UP),
        lambda: used.gguf_metadata["tokenizer.ggml.tokens"],
    ):
        with pytest.raises(FileChanged, match=f"^{path} has changed"):
            attempt()


def test_a_new_link_or_mode_is_no_change(path):
    checkpoint = open_checkpoint(str(path))
    before = describe(checkpoint, [UP]), checkpoint.floats(UP).tobytes()
    for harmless in (lambda: os.link(path, f"{path}.backup"), lambda: path.chmod(0o400)):
        harmless()
        assert (describe(checkpoint, [UP]), checkpoint.floats(UP).tobytes()) == before


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("quant", [None, "q8_0"], ids=["as stored", "a quantised copy"])
def test_streamed_experts_stay_the_old_ones_or_the_ring_stops(path, other, change, quant):
    with Ring(path, threads=1, expert_slots=2, quant=quant, prefix_cache=False) as ring:
        before = ring.generate(TOKENS[:9], **GREEDY)
        CHANGES[change](other, path)
        if change == "mv" or quant:  # the old file is still open, or its copy is what is read
            assert ring.generate(TOKENS[:9], **GREEDY).logprobs == before.logprobs
        else:
            with pytest.raises(PipelineError, match=f"{path} has changed"):
                ring.generate(TOKENS[:9], **GREEDY)


@pytest.mark.slow
def test_recovery_does_not_mix_old_layers_with_new(path, other):
    strangers = psutil.Process().children()
    with Ring(path, local=3, threads=1, peer_timeout=2) as ring:
        before = ring.generate(TOKENS[:9], **GREEDY)
        CHANGES["mv"](other, path)
        assert ring.generate(TOKENS[:9], **GREEDY).logprobs == before.logprobs
        next(one for one in psutil.Process().children() if one not in strangers).kill()
        with pytest.raises(PipelineError, match=f"{path} has changed"):
            ring.generate(TOKENS[:9], **GREEDY)
