import gguf
import numpy as np
import pytest

from pipeline import Ring
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.tokenizer.from_gguf import tokenizer_from_gguf
from scripts.random_gguf import Shape, write_model

SHAPE = Shape(layers=4, vocabulary=600, hidden=256, feed_forward=512, heads=4, kv_heads=2)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("random") / "model.gguf"
    write_model(path, SHAPE)
    return path


def test_matrices_have_the_q4_k_m_mix_and_keep_activations_in_size(path):
    matrices = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2]
    wide = {tensor.name for tensor in matrices if tensor.tensor_type.name != "Q4_K"}
    names = {f"blk.{layer}.{name}.weight" for layer in (2, 3) for name in ("attn_v", "ffn_down")}
    assert wide == {"output.weight", *names}
    for tensor in matrices:
        values = gguf.dequantize(tensor.data, tensor.tensor_type) * tensor.shape[0] ** 0.5
        assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.05)


def test_its_tokenizer_takes_any_text(path):
    tokenizer = tokenizer_from_gguf(open_checkpoint(str(path)).gguf_metadata, SHAPE.vocabulary)
    text = "Why is the sky 青い?"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text)[1:])).decode() == f" {text}"


def test_it_runs(path):
    with Ring(str(path)) as ring:
        done = ring.stream([1, 300, 400], max_tokens=8, temp=0, ignore_eos=True).result()
    assert len(done.tokens) == 8
    assert np.isfinite(done.logprobs).all()
