import gguf
import numpy as np
import pytest

from pipeline import Ring
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.tokenizer.from_gguf import tokenizer_from_gguf
from scripts.random_gguf import HybridShape, Shape, write_model

SHAPE = Shape(layers=4, vocabulary=600, hidden=256, feed_forward=512, heads=4, kv_heads=2)
HYBRID = HybridShape(
    4, 600, 256, 256, 4, head_dim=64, experts=4, experts_used=2, key_heads=1, value_heads=2
)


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


@pytest.fixture(scope="module")
def hybrid_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("random") / "hybrid.gguf"
    write_model(path, HYBRID)
    return path


def test_the_hybrid_has_the_types_that_llama_quantize_gives(hybrid_path):
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(hybrid_path).tensors}
    names = {f"blk.{layer}.ffn_down_{part}" for layer in (2, 3) for part in ("exps", "shexp")}
    names |= {"blk.2.attn_qkv", "blk.3.attn_v", "output"}
    assert {name for name in types if types[name] == "Q6_K"} == {f"{n}.weight" for n in names}
    assert types["blk.0.ffn_gate_inp.weight"] == types["blk.0.ssm_conv1d.weight"] == "F32"


def test_its_tokenizer_takes_any_text(path):
    tokenizer = tokenizer_from_gguf(open_checkpoint(str(path)).gguf_metadata, SHAPE.vocabulary)
    text = "Why is the sky 青い?"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text)[1:])).decode() == f" {text}"


@pytest.mark.parametrize("model", ["path", "hybrid_path"])
def test_it_runs(request, model):
    with Ring(str(request.getfixturevalue(model))) as ring:
        done = ring.stream([1, 300, 400], max_tokens=8, temp=0, ignore_eos=True).result()
    assert len(done.tokens) == 8
    assert np.isfinite(done.logprobs).all()
