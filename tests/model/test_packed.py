"""NVFP4 and affine integers, from each format's pieces to every place that weights go."""

import json
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from pipeline.cluster.plan.costs import model_costs
from pipeline.errors import InputError
from pipeline.kernels.block_types import BLOCKS, WEIGHT_TYPES
from pipeline.model.check import check
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.files.dequantise import dequantised
from pipeline.model.files.packed import assembled
from pipeline.model.files.scheme import Scheme
from pipeline.model.files.tensor import LatestMatrix, Tensor
from pipeline.model.manifest import model_hash
from pipeline.model.pull import pull
from tests import gguf_pins, tiny_models
from tests.cluster.test_weights import LAYERS, output
from tests.cluster.weight_receivers import stored_bytes
from tests.groups import Members
from tests.in_process import TOKENS, Model, built, saved, typical_error
from tests.kernels.random_weights import random_matrix
from tests.model import mock_hub, packed_models
from tests.model.packed_models import FORMATS, gguf_and_plain, packed_and_plain
from tests.model.test_streamed_experts import assert_streams

DOWN, STORED_DOWN = "blk.1.ffn_down.weight", "model.layers.1.mlp.down_proj"


def assert_same_values(path, plain):
    """Returns the types of its tensors."""
    ours, floats = open_checkpoint(str(path)), open_checkpoint(str(plain))
    assert ours.all_tensors() == floats.all_tensors()
    for name in floats.all_tensors():
        np.testing.assert_array_equal(ours.loaded(name, None).floats(), floats.floats(name), name)
    return {ours.tensor(name).type for name in ours.all_tensors()}


def test_numpy_gives_every_types_values():
    for kind in WEIGHT_TYPES:
        stored, values = random_matrix(kind, 3, 256)
        np.testing.assert_array_equal(dequantised(kind, stored.read(0, 3), 256), values, kind)


@pytest.mark.parametrize(
    ("variant", "format"),
    [
        *(("phi3", format) for format in FORMATS),  # whose matrices are fused
        *(("qwen2", "gptq"), ("mixtral", "awq"), ("mixtral", "modelopt")),
        *(("deepseek-v3", "pack-quantized"), ("deepseek-v3", "gptq")),
    ],
)
def test_no_value_changes(variant, format, tmp_path):
    path, plain = packed_and_plain(saved(variant), tmp_path, format)
    assert FORMATS[format][2] in assert_same_values(path, plain)
    head = open_checkpoint(path)
    for name in head.all_tensors():
        assert head.stored_type(name) == head.tensor(name).type


@pytest.mark.parametrize("group", [128, 256, None])
def test_a_group_wider_than_128_repeats_its_scales(group, tmp_path, monkeypatch):
    wide = tiny_models.build("llama3", hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    writer = partial(packed_models.gptq, group=group)
    monkeypatch.setitem(FORMATS, "gptq", (writer, *FORMATS["gptq"][1:]))
    paths = packed_and_plain(tiny_models.save_safetensors(wide, tmp_path / "own"), tmp_path, "gptq")
    assert "INT4_G128_F16_Z" in assert_same_values(*paths)


@pytest.mark.parametrize(
    "variant", ["deepseek-v3", "gpt-oss", "granite4", "qwen3-next", "qwen3.5-moe"]
)
def test_mlxs_own_layouts(variant, tmp_path):
    tensors, scheme = packed_models.as_in_mlx(built(variant)), {"group_size": 64, "bits": 4}
    path = packed_models.write(saved(variant), tmp_path / "mlx", tensors, scheme, "quantization")
    assert_same_values(path, saved(variant))


def test_a_config_that_says_mlx_does_not_make_norms_so(tmp_path):
    tensors, scheme = tiny_models.weights(built("qwen3-next")), {"group_size": 64, "bits": 4}
    path = packed_models.write(saved("qwen3-next"), tmp_path / "a", tensors, scheme, "quantization")
    with pytest.raises(InputError, match="not as mlx-lm converts them"):
        Model(path)


@pytest.mark.parametrize("kind", ["NVFP4", "Q2_0"])
@pytest.mark.parametrize("variant", ["llama3", "qwen3-moe"])
def test_no_value_of_a_gguf_changes(variant, kind, tmp_path):
    paths = gguf_and_plain(variant, tmp_path, kind, split_max_tensors=7)
    assert {"NVFP4": "NVFP4_S"}.get(kind, kind) in assert_same_values(*paths)


@pytest.mark.skipif(not hasattr(gguf.quants, "NVFP4"), reason="this gguf-py has no NVFP4")
def test_ggufs_nvfp4_is_as_gguf_py_reads_it():
    data = np.random.default_rng(0).integers(0, 256, (9, 5, 36), np.uint8)
    data[..., :4] %= 127
    rows = data.reshape(9, -1)
    stored = Tensor("w", "NVFP4", (9, 320), lambda start, stop: rows[start:stop])
    ours = assembled(stored, {}, Scheme("gguf"), 0, LatestMatrix())
    np.testing.assert_array_equal(ours.floats(), gguf.quants.NVFP4.dequantize(rows))


@pytest.mark.parametrize("format", ["mlx-mixed", "awq", "pack-quantized-mixed", "modelopt", "gguf"])
@pytest.mark.slow_unless(format=["awq"])
def test_it_runs_alike_wherever_its_weights_go(format, tmp_path, new_receiver):
    if format == "gguf":
        path, plain = gguf_and_plain("mixtral", tmp_path, "NVFP4")
    else:
        path, plain = packed_and_plain(saved("mixtral"), tmp_path, format)
    tokens, model, head = TOKENS[:20], Model(path), open_checkpoint(str(path))
    logits, exact = model.logits(tokens), Model(plain).logits(tokens)
    assert typical_error(logits, exact) < 0.05  # its inputs are rounded to 8 bits
    assert typical_error(Model(path, backend="torch").logits(tokens), exact) < 1e-5
    assert np.array_equal(Model(path, cuts=[1]).logits(tokens, chunk=1), logits)
    assert np.array_equal(Members(path, (1, 1)).step((0, 0, tokens), every_row=True), logits)
    assert_streams(path)

    names = head.layer_tensors(LAYERS)
    received, sent = new_receiver().take(head, names)
    assert sent == stored_bytes(head, names)
    assert output(received) == output(head)

    def in_memory(name):
        tensor = head.tensor(name)
        return tensor.height * BLOCKS[tensor.type].row_bytes(tensor.shape[-1])

    for checkpoint in head, check(str(path)):
        for layer, cost in enumerate(model_costs(checkpoint, None, "f16").layers):
            assert cost.dense + cost.experts == sum(map(in_memory, head.layer_tensors([layer])))


def test_every_piece_is_part_of_the_models_hash(tmp_path):
    def hashed(ending):
        def change(tensors):
            if ending:
                tensors[f"{STORED_DOWN}.{ending}"][0] += 1

        path, _ = packed_and_plain(saved("llama3"), tmp_path / f"at{ending}", "awq", change)
        return model_hash(open_checkpoint(path))

    assert len({hashed(ending) for ending in ("", "qweight", "qzeros", "scales")}) == 4


def test_modelopts_own_file_gives_the_scheme_and_is_pulled(tmp_path, monkeypatch):
    path, plain = packed_and_plain(saved("llama3"), tmp_path, "modelopt")
    Path(path, "config.json").write_text(Path(plain, "config.json").read_text())
    own = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    Path(path, "hf_quant_config.json").write_text(json.dumps(own))
    with mock_hub.serving(monkeypatch, tmp_path / "caches") as hub:
        hub.repos["org/model"] = Path(path)
        assert check("org/model").tensor(DOWN).type == "NVFP4_S"
        assert not hub.weight_downloads()
        pull("org/model")
    monkeypatch.setattr(mock_hub.constants, "HF_HUB_OFFLINE", True)
    assert "NVFP4_S" in assert_same_values("org/model", plain)


@pytest.mark.parametrize(
    ("format", "ending", "change", "message"),
    [
        ("gptq", "g_idx", lambda t: t.flip(0), "act-order"),
        ("gptq", "bias", lambda t: t + 1, "is not zero"),
        ("gptq", "qzeros", None, "no zero points"),
        ("awq", "scales", lambda t: t[:2], r"qzeros .* has the shape"),
        ("awq", "qweight", lambda t: t.short(), "should be I32"),
        ("mlx", "biases", None, "no biases"),
        ("mlx", "biases", lambda t: t.half(), "should be BF16"),
        ("pack-quantized", "weight_scale", None, "stored as I32"),
        ("pack-quantized", "weight_scale", lambda t: t[:, :2], "2 scales to 96 columns"),
        ("pack-quantized", "weight_packed", lambda t: t[:, :8], "3 scales to 64 columns"),
        ("pack-quantized-mixed", "weight_zero_point", None, "no zero points"),
        ("modelopt", "weight_scale", lambda t: (t.float() * torch.nan).to(t.dtype), "NaN"),
        ("modelopt", "weight_scale_2", lambda t: t.repeat(3), "has the shape"),
        ("modelopt", "weight_scale_2", None, "no scale for the whole"),
    ],
)
def test_pieces_that_do_not_fit_are_refused(format, ending, change, message, tmp_path):
    def spoil(tensors):
        piece = tensors.pop(name := f"{STORED_DOWN}.{ending}")
        tensors |= {name: change(piece)} if change else {}

    path, _ = packed_and_plain(saved("llama3"), tmp_path, format, spoil)
    with pytest.raises(InputError, match=message):
        open_checkpoint(path).floats(DOWN)


def test_a_gguf_whose_scales_or_transforms_would_be_lost_is_refused(tmp_path, monkeypatch):
    path, _ = gguf_and_plain("llama3", tmp_path, "NVFP4", split_max_tensors=7)
    sorted(tmp_path.glob("packed-*"))[-1].unlink()
    with pytest.raises(InputError, match="NVFP4, and so needs all its parts"):
        open_checkpoint(str(path))

    def scaled(_, tensors):
        tensors["blk.0.ffn_up.scale"] = np.float32([2])

    path = gguf_pins.save("llama3", built("llama3"), tmp_path / "a.gguf", "Q8_0", change=scaled)
    with pytest.raises(InputError, match=r"not supported .* blk\.0\.ffn_up\.scale"):
        open_checkpoint(str(path))

    def add_key(writer, _):
        writer.add_uint32("prism.hadamard.version", 1)

    monkeypatch.setattr(tiny_models, "add_tokenizer", add_key)
    with pytest.raises(InputError, match="Hadamard"):
        open_checkpoint(str(gguf_pins.save("llama3", built("llama3"), tmp_path / "b.gguf")))
