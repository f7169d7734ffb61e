"""Every family's tiny model on PoCL gives the CPU's bits, and its state moves both ways."""

from collections import Counter

import numpy as np
import pytest

from pipeline import Ring
from pipeline.batch import Batch, Commit, Span
from pipeline.kernels.gpu.opencl import OpenClDevice
from tests import tiny_models
from tests.groups import assert_a_group_equals_one_rank
from tests.in_process import TOKENS, Model, saved
from tests.layer_dumps import dump, load

pytestmark = pytest.mark.slow

variants = pytest.mark.parametrize("variant", tiny_models.VARIANTS)


@pytest.fixture(autouse=True)
def _compile_quickly(monkeypatch):
    """Each shape is another kernel, which runs on little data. Other files have optimised ones."""
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")


def pair(variant, device, quant="q8_0", cache_type="f16"):
    """The same model on the device and on the CPU."""
    gpu, cpu = (Model(saved(variant), (), quant, cache_type, device=on) for on in (device, "cpu"))
    assert (gpu.shards[0].backend, cpu.shards[0].backend) == ("gpu", "native")
    return gpu, cpu


def step(model, *spans, commit=False):
    """The logits of each span's last token. A span is (sequence, start, tokens)."""
    tokens = [token for _, start, count in spans for token in TOKENS[start : start + count]]
    commits = tuple(Commit(sequence, start + count) for sequence, start, count in spans if commit)
    batch = Batch(0, tuple(Span(*span, 1) for span in spans), commits=commits, ids=tuple(tokens))
    return model.ends.logits(model.forward(batch, model.ends.embed(tokens)))


def assert_same_step(models, *spans, commit=False):
    got, wanted = (step(model, *spans, commit=commit) for model in models)
    np.testing.assert_array_equal(got, wanted)


def assert_same_run(models):
    """Two prompts, a draft that is partly taken back, and then decode, past a page's end."""
    assert_same_step(models, (0, 0, 58), (1, 0, 9), commit=True)
    assert_same_step(models, (0, 58, 5))
    assert_same_step(models, (0, 60, 1), (1, 9, 1), commit=True)
    for start in range(61, 66):
        assert_same_step(models, (0, start, 1), commit=True)


@variants
def test_the_logits_equal_the_cpus_and_state_dumps_move_both_ways(on_pocl, variant):
    models = pair(variant, on_pocl)
    assert_same_run(models)
    gpu, cpu = (model.shards[0] for model in models)
    assert dump(gpu, 0) == dump(cpu, 0)

    # Each side goes on from a sequence that only the other has computed.
    for sequence, (source, target) in enumerate([models, models[::-1]], start=2):
        step(source, (sequence, 0, 30), commit=True)
        assert load(target.shards[0], sequence, dump(source.shards[0], sequence)) == 30
        assert_same_step(models, (sequence, 30, 2))


@pytest.mark.parametrize(
    ("variant", "quant", "cache_type"), [("qwen3-moe", None, "f32"), ("qwen3", "q4_0", "q8_0")]
)
def test_the_same_with_other_weight_and_cache_types(on_pocl, variant, quant, cache_type):
    assert_same_run(pair(variant, on_pocl, quant, cache_type))


@variants
def test_a_decode_step_is_one_replay_with_one_wait_and_no_allocation(on_pocl, monkeypatch, variant):
    model, calls = Model(saved(variant), (), "q8_0", "f16", device=on_pocl), Counter()

    def count(name):
        method = getattr(OpenClDevice, name)
        monkeypatch.setattr(OpenClDevice, name, lambda *a: calls.update([name]) or method(*a))

    for name in "wait", "allocate", "launch", "graph":
        count(name)
    step(model, (0, 0, 5), commit=True)
    x = model.ends.embed([7])
    for start in 5, 6, 7:  # the step is recorded, then made a graph, and then only replayed
        calls.clear()
        model.forward(
            Batch(0, (Span(0, start, 1, 1),), commits=(Commit(0, start + 1),), ids=(7,)), x
        )
    assert calls == {"wait": 1}


@pytest.mark.parametrize("variant", ["gemma3", "qwen3.5"])
def test_a_saved_session_moves_both_ways(on_pocl, tmp_path, variant):
    options = {"quant": "q8_0", "threads": 1, "draft": "none"}
    asked = {"temp": 0.8, "seed": 1, "ignore_eos": True, "max_tokens": 6}
    with (
        Ring(saved(variant), device="cpu", **options) as cpu,
        Ring(saved(variant), device=on_pocl, **options) as gpu,
    ):
        assert [ring.ranks()[0].backend for ring in (cpu, gpu)] == ["native", "gpu"]
        wanted = cpu.generate(TOKENS[:90], **asked)
        for source, target in (cpu, gpu), (gpu, cpu):
            with source.conversation() as conversation:
                conversation.generate(TOKENS[:70], max_tokens=1)
                conversation.save(tmp_path / "session")
            with target.conversation() as conversation:
                assert conversation.restore(tmp_path / "session") == 70
                done = conversation.generate(TOKENS[:90], **asked)
            assert done.cached_tokens == 70
            assert (done.tokens, done.logprobs) == (wanted.tokens, wanted.logprobs)


@pytest.mark.parametrize("variant", tiny_models.ONE_OF_EACH_KIND)
def test_a_group_of_a_gpu_and_a_cpu_equals_one_cpu(on_pocl, variant):
    gpu = {"device": on_pocl, "cpu_moe": variant == "gpt-oss"}
    assert_a_group_equals_one_rank(saved(variant), (1, 1), "q8_0", "f16", [{}, gpu])
