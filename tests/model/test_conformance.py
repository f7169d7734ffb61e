"""Every family against transformers, and against itself however the work is cut."""

from functools import cache

import numpy as np
import pytest
import torch

from pipeline import ContextParams
from pipeline.batch import Batch, Span
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.model.share import Backends, Share
from tests import tiny_models

TOKENS = np.random.default_rng(0).integers(0, 288, 150).tolist()


class Model:
    """A ring without sockets: one Share for each range between the cuts."""

    def __init__(self, path, cuts=(), quant=None, cache_type="f32", **options):
        checkpoint = open_checkpoint(str(path))
        backends = Backends(ContextParams(model=path, **{"threads": 1, **options}))
        edges = [0, *cuts, checkpoint.config.layers]
        self.shares = [
            Share(checkpoint, backends, range(*edges[i : i + 2]), quant, cache_type)
            for i in range(len(edges) - 1)
        ]
        self.ends = self.shares[0].load_ends()

    def run(self, *parts, released=()):
        """Each part is (sequence, start, tokens). Returns the logits of all their rows."""
        spans = tuple(Span(seq, start, len(tokens), len(tokens)) for seq, start, tokens in parts)
        x = self.ends.embed([token for *_, tokens in parts for token in tokens])
        for share in self.shares:
            x = share.forward(Batch(0, spans, released), x)
        return self.ends.logits(x)

    def logits(self, tokens=TOKENS, chunk=1000):
        starts = range(0, len(tokens), chunk)
        return np.concatenate([self.run((0, at, tokens[at : at + chunk])) for at in starts])


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @cache
    def make(variant):
        model, folder = tiny_models.build(variant), tmp_path_factory.mktemp(variant)
        with torch.no_grad():
            logits = model(torch.tensor([TOKENS])).logits[0].numpy()
        return logits, {
            "safetensors": tiny_models.save_safetensors(model, folder / "one"),
            "sharded": tiny_models.save_safetensors(model, folder / "many", shard_size="60KB"),
            "gguf": tiny_models.save_gguf(model, folder / "misleading-gemma.gguf"),
            "split": tiny_models.save_gguf(model, folder / "s" / "m.gguf", split_max_tensors=9),
        }

    return make


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("form", ["safetensors", "sharded", "gguf", "split"])
@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_logits_match_transformers(family, variant, form, backend):
    expected, paths = family(variant)
    got = Model(paths[form], cuts=[1], backend=backend).logits(chunk=64)
    np.testing.assert_allclose(got, expected, atol=5e-4)


def test_dynamic_rope_matches_transformers_decoding_past_the_trained_length(tmp_path):
    model = tiny_models.build("llama-dynamic", max_position_embeddings=16)
    past, expected = None, []
    with torch.no_grad():
        for token in TOKENS[:50]:
            step = model(torch.tensor([[token]]), past_key_values=past, use_cache=True)
            past = step.past_key_values
            expected.append(step.logits[0, 0].numpy())
    got = Model(tiny_models.save_safetensors(model, tmp_path)).logits(TOKENS[:50])
    np.testing.assert_allclose(got, expected, atol=5e-4)


@pytest.mark.parametrize(
    ("quant", "cache_type"), [(None, "f16"), ("q4_0", "q8_0"), ("q8_0", "f32")]
)
@pytest.mark.parametrize("variant", ["llama-bias", "mistral", "qwen3"])
def test_native_logits_ignore_the_split_chunk_threads_batch_and_rewinds(
    family, variant, quant, cache_type
):
    path, kinds = family(variant)[1]["gguf"], {"quant": quant, "cache_type": cache_type}
    whole = Model(path, **kinds).logits()
    for cuts, chunk, threads in ([1], 1, 2), ([2], 63, 1), ([1, 2], 65, 3):
        assert np.array_equal(
            Model(path, cuts, threads=threads, **kinds).logits(chunk=chunk), whole
        )
    model = Model(path, [2], **kinds)
    model.run((5, 0, TOKENS[::-1]), (0, 0, TOKENS[:60] + TOKENS[:80]))
    mixed = model.run((5, 0, TOKENS[:7]), (0, 60, TOKENS[60:]))
    assert np.array_equal(mixed, np.concatenate([whole[:7], whole[60:]]))


@pytest.mark.parametrize(("quant", "most"), [("q8_0", 0.06), ("q4_0", 0.6)])
def test_quant_equals_a_file_stored_that_way_and_stays_close(family, tmp_path, quant, most):
    expected, paths = family("qwen2")
    model = Model(paths["safetensors"], quant=quant)
    assert 0 < np.linalg.norm(model.logits() - expected) / np.linalg.norm(expected) < most
    stored = Model(tiny_models.save_gguf(tiny_models.build("qwen2"), tmp_path / "q", quant.upper()))
    batch, x = Batch(0, (Span(1, 0, 9, 9),)), model.ends.embed(TOKENS[:9])
    assert np.array_equal(model.shares[0].forward(batch, x), stored.shares[0].forward(batch, x))


def test_a_share_reads_and_caches_only_its_own_layers(family, monkeypatch):
    path, asked, locate = family("llama")[1]["safetensors"], set(), Checkpoint.locate
    monkeypatch.setattr(Checkpoint, "locate", lambda c, name: asked.add(name) or locate(c, name))
    backends = Backends(ContextParams(model=path))
    share = Share(open_checkpoint(str(path)), backends, range(1, 2), None, "f16")
    assert {name[:6] for name in asked} == {"blk.1."}
    share.forward(Batch(0, (Span(0, 0, 65, 0),)), np.ones((65, 64), np.float32))
    assert share.peak_cache_bytes() == 128 * 2 * 64 * 2  # two pages of f16 keys and values


def test_a_span_may_not_skip_ahead_or_continue_a_released_sequence(family):
    model = Model(family("llama")[1]["gguf"])
    model.run((0, 0, TOKENS[:5]))
    with pytest.raises(ValueError, match="6 is past"):
        model.run((0, 6, TOKENS[:1]))
    with pytest.raises(ValueError, match="end at 0"):
        model.run((0, 5, TOKENS[:1]), released=(0,))


@pytest.mark.parametrize(
    ("gpu_layers", "backend"), [(0, "native"), (2, "torch+native"), (3, "torch"), (99, "torch")]
)
def test_gpu_layers_divides_a_share(family, monkeypatch, gpu_layers, backend):
    from pipeline.kernels import torch_ops

    on_cpu, devices = torch_ops.TorchOps, []
    monkeypatch.setattr(torch_ops, "TorchOps", lambda name, t: devices.append(name) or on_cpu())
    expected, paths = family("qwen3")
    model = Model(paths["gguf"], device="cuda:1", gpu_layers=gpu_layers)
    assert (devices, model.shares[0].backend) == (["cuda:1"], backend)
    np.testing.assert_allclose(model.logits(), expected, atol=5e-4)
