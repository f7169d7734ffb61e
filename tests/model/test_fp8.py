import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.files.quantised import from_fp8
from pipeline.model.files.scheme import Scheme
from pipeline.model.files.tensor import Tensor
from pipeline.model.manifest import describe
from tests.in_process import Model, saved

E4M3 = torch.float8_e4m3fn


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, **weights}, "targets": ["Linear"]}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


# The config, the ending of a scale's name, and the rows and columns that share one.
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 40]}, "_inv", (24, 40)
SCHEMES = {
    "blocks": BLOCKS,
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "", None),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "", (1, 999)),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "", None),
    "compressed-rows": (compressed(strategy="channel"), "", (1, 999)),
    "compressed-groups": (compressed(strategy="group", group_size=32), "", (1, 32)),
    "compressed-blocks": (compressed(strategy="block", block_structure=[16, 16]), "", (16, 16)),
}


def rewrite(variant, folder, tensors, scheme):
    shutil.copytree(saved(variant), folder)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def quantise(variant, ending, block):
    """The model's tensors with its layers' products in FP8, and the floats that they stand for."""
    floats = load_file(saved(variant) / "model.safetensors")
    narrow, generator = dict(floats), torch.Generator().manual_seed(0)
    for name, weight in floats.items():
        if ".layers." in name and weight.ndim > 1 and not name.endswith("gate.weight"):
            rows, columns = (torch.arange(n) for n in weight.shape[-2:])
            height, width = block or (999, 999)
            grid = (*weight.shape[:-2], int(rows[-1]) // height + 1, int(columns[-1]) // width + 1)
            scale = (1 + torch.rand(grid, generator=generator)) / 200
            spread = scale[..., rows // height, :][..., columns // width]
            narrow[name] = (weight / spread).to(E4M3)
            narrow[f"{name}_scale{ending}"] = scale if block else scale.reshape(())
            narrow[name.removesuffix(".weight") + ".input_scale"] = torch.ones(())
            floats[name] = narrow[name].float() * spread
    return narrow, floats


@pytest.mark.parametrize(
    ("variant", "scheme"),
    [
        *(("phi3", scheme) for scheme in SCHEMES),
        *((variant, "blocks") for variant in ("mixtral", "granite-moe", "deepseek-v3")),
    ],
)
def test_fp8_is_its_codes_times_its_scales(variant, scheme, tmp_path):
    config, ending, block = SCHEMES[scheme]
    narrow, floats = quantise(variant, ending, block)
    ours = open_checkpoint(rewrite(variant, tmp_path / "fp8", narrow, config))
    plain = open_checkpoint(rewrite(variant, tmp_path / "floats", floats, None))
    for name in plain.layer_tensors(range(plain.config.layers)):
        np.testing.assert_array_equal(ours.floats(name), plain.floats(name))


def test_fp8_takes_about_a_byte_a_weight_and_loses_little_more(tmp_path):
    narrow, floats = quantise("phi3", *BLOCKS[1:])
    model = Model(rewrite("phi3", tmp_path / "fp8", narrow, BLOCKS[0]))
    codes = sum(tensor.numel() for tensor in narrow.values() if tensor.dtype == E4M3)
    assert model.shards[0].weight_bytes == codes * 34 // 32 + 2 * 288 * 64 * 4
    exact = Model(rewrite("phi3", tmp_path / "floats", floats, None)).logits()
    fp8s_own_loss = np.linalg.norm(exact - Model(saved("phi3")).logits())
    assert np.linalg.norm(model.logits() - exact) < fp8s_own_loss / 2


@pytest.mark.parametrize(("kind", "dtype"), [("F8_E4M3", E4M3), ("F8_E5M2", torch.float8_e5m2)])
def test_every_code(kind, dtype):
    codes = np.arange(256, dtype=np.uint8)[None]
    tensor = from_fp8(Tensor("t", kind, (1, 256), lambda start, stop: codes), None, Scheme())
    np.testing.assert_array_equal(tensor.floats(), torch.from_numpy(codes).view(dtype).float())


def test_a_scale_is_part_of_its_weight(tmp_path):
    narrow, _ = quantise("phi3", *BLOCKS[1:])
    scale, name = "model.layers.0.mlp.down_proj.weight_scale_inv", "blk.0.ffn_down.weight"

    def changed(folder, value):
        tensors = {key: t for key, t in (narrow | {scale: value}).items() if t is not None}
        return open_checkpoint(rewrite("phi3", tmp_path / folder, tensors, BLOCKS[0]))

    doubled = describe(changed("doubled", narrow[scale] * 2), [name])
    assert doubled["tensors"] != describe(changed("same", narrow[scale]), [name])["tensors"]
    with pytest.raises(InputError, match="has no scale"):
        changed("absent", None).tensor(name)
    with pytest.raises(InputError, match=r"implies scales for \[64, 96\]"):
        changed("misshapen", torch.ones(5, 7)).tensor(name)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "gptq", "bits": 3}, "gptq, 3 bits"),
        ({"quant_method": "gptq", "dynamic": {"+:.*mlp.*": {"bits": 2}}}, "gptq, 2 bits"),
        ({"quant_method": "gptq", "desc_act": True, "group_size": 128}, "act-order"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq, marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq, gemv"),
        ({"group_size": 64, "bits": 4, "lm_head": {"bits": 6}}, "mlx, 6 bits"),
        ({"group_size": 32, "bits": 8, "mode": "mxfp8"}, "mlx, mxfp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "modelopt, NVFP4_AWQ"),
        (compressed(type="int", num_bits=3), "compressed-tensors, int3"),
        (compressed(type="int", actorder="group"), "act-order"),
        (
            compressed() | {"transform_config": {"config_groups": {}}},
            "compressed-tensors.*transform",
        ),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "blocks of size"),
    ],
)
def test_another_scheme_is_refused_by_name(scheme, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_checkpoint(rewrite("phi3", tmp_path / "model", {}, scheme))
