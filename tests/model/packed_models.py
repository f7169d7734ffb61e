"""Models in each packed format, written from its description, with the floats that they mean."""

import json
import shutil
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import gguf_pins, tiny_models
from tests.in_process import built
from tests.kernels.random_weights import random_matrix
from tests.kernels.reference_weights import E4M3, FP4

AWQ_ORDER = {4: [0, 2, 4, 6, 1, 3, 5, 7], 8: [0, 2, 1, 3]}


def words(numbers, bits, order=None):
    """Along the last axis, 32 bits at a time, from the lowest up. The last word is padded."""
    each = 32 // bits
    numbers = torch.nn.functional.pad(numbers, (0, -numbers.shape[-1] % each))
    numbers = numbers.unflatten(-1, (-1, each))[..., order or slice(None)]
    return (numbers.long() << bits * torch.arange(each)).sum(-1).to(torch.int32)


def _integers(shape, bits, group, dtype, symmetric=False):
    """Codes, scales, zero points, and what they stand for."""
    group, middle = group or shape[-1], 1 << bits - 1
    grid = (*shape[:-1], shape[-1] // group)
    codes = torch.randint(0, 2 * middle, shape)
    scales = ((1 + torch.rand(grid)) / middle / shape[-1] ** 0.5).to(dtype)
    zeros = torch.full(grid, middle) if symmetric else middle + torch.randint(-3, 4, grid)
    spread = partial(torch.repeat_interleave, repeats=group, dim=-1)
    return codes, scales, zeros, (codes - spread(zeros)) * spread(scales.float())


def mlx(shape, bits=4, group=32, dtype=torch.bfloat16):
    codes, scales, zeros, _ = _integers(shape, bits, group, dtype)
    biases = (-1.01 * zeros * scales.float()).to(dtype)
    wide_scales, wide_biases = (
        one.float().repeat_interleave(group, -1) for one in (scales, biases)
    )
    pieces = {"weight": words(codes, bits).view(torch.uint32), "scales": scales, "biases": biases}
    return pieces, codes * wide_scales + wide_biases


def gptq(shape, bits=4, group=32, less=1):
    codes, scales, zeros, values = _integers(shape, bits, group, torch.float16)
    return {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros.T - less, bits),
        "scales": scales.T,
        "g_idx": torch.arange(shape[1], dtype=torch.int32) // (group or shape[1]),
        "bias": torch.zeros(shape[0], dtype=torch.float16),
    }, values


def awq(shape, bits=4, group=32):
    codes, scales, zeros, values = _integers(shape, bits, group, torch.float16)
    qweight, qzeros = (words(one.T, bits, AWQ_ORDER[bits]) for one in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def pack_quantized(shape, bits=4, group=32, dtype=torch.bfloat16, symmetric=True):
    codes, scales, zeros, values = _integers(shape, bits, group, dtype, symmetric)
    pieces = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(shape)}
    if not symmetric:
        pieces["weight_zero_point"] = words(zeros.mT, bits).mT
    return pieces | {"weight_scale": scales}, values


def int_quantized(shape):
    codes, scales, zeros, values = _integers(shape, 8, None, torch.float32)
    signed = {"weight": codes, "weight_zero_point": zeros}
    pieces = {name: (numbers - 128).to(torch.int8) for name, numbers in signed.items()}
    return pieces | {"weight_scale": scales, "input_scale": torch.ones(1)}, values


def _fp4(shape):
    """Codes, the bytes of their scales, the factor of each matrix, and what they stand for."""
    codes = torch.randint(0, 16, shape)
    scales = torch.randint(100, 127, (*shape[:-1], shape[-1] // 16), dtype=torch.uint8)
    scales[..., 0, 0] = 3  # subnormal
    factor = (1 + torch.rand(shape[:-2])) / 700 / shape[-1] ** 0.5
    return codes, scales, factor, torch.from_numpy(FP4[codes] * E4M3[scales].repeat(16, -1))


def modelopt(shape):
    codes, scales, factor, values = _fp4(shape)
    return {
        "weight": words(codes, 4).view(torch.uint8),
        "weight_scale": scales.view(torch.float8_e4m3fn),
        "weight_scale_2": factor,
        "input_scale": torch.ones(()),
    }, values * factor[..., None, None]


def nvfp4_pack_quantized(shape):
    codes, scales, factor, values = _fp4(shape)
    return {
        "weight_packed": words(codes, 4).view(torch.uint8),
        "weight_scale": scales.view(torch.float8_e4m3fn),
        "weight_global_scale": (divisor := 1 / factor.reshape(1)),
        "input_global_scale": torch.ones(1),
    }, values * (1 / divisor)


def mlx_mxfp4(shape):
    codes = torch.randint(0, 16, shape)
    powers = torch.randint(121, 124, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    values = torch.from_numpy(FP4[codes]) * (2.0 ** (powers.int() - 127)).repeat_interleave(32, -1)
    return {"weight": words(codes, 4).view(torch.uint32), "scales": powers}, values


def mxfp4_among_fp8(shape):
    pieces, values = mlx_mxfp4(shape)
    scale = pieces["scales"].view(torch.float8_e8m0fnu)
    return {"weight": pieces["weight"].view(torch.int8), "scale": scale}, values


def by_width(narrow, wide):
    """Widths whose pieces have the same proportions, so that only the config's shapes tell."""
    return lambda shape: wide(shape) if shape[-1] % 64 or shape[-2] < 64 else narrow(shape)


def compressed(*kinds, **more):
    groups = [{"weights": {"type": kind, "num_bits": bits, **more}} for kind, bits in kinds]
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups))}


# What writes a matrix, the config's scheme, and a type that results.
FORMATS = {
    "mlx": (mlx, {"group_size": 32, "bits": 4}, "INT4_G32_BF16_B"),
    "mlx-mixed": (
        by_width(partial(mlx, group=64), partial(mlx, bits=8, dtype=torch.float16)),
        {"group_size": 64, "bits": 4, "some.module": {"group_size": 32, "bits": 8}},
        "INT8_G32_F16_B",
    ),
    "mlx-mxfp4": (mlx_mxfp4, {"group_size": 32, "bits": 4, "mode": "mxfp4"}, "MXFP4"),
    "fp8-mxfp4": (mxfp4_among_fp8, {"quant_method": "fp8"}, "MXFP4"),
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4}, "INT4_G32_F16_Z"),
    "gptq-v2-channel": (
        partial(gptq, bits=8, group=None, less=0),
        {"quant_method": "gptq", "bits": 8, "checkpoint_format": "gptq_v2"},
        "INT8_G64_F16_Z",
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "version": "gemm"}, "INT4_G32_F16_Z"),
    "awq-8": (partial(awq, bits=8), {"quant_method": "awq", "bits": 8}, "INT8_G32_F16_Z"),
    "pack-quantized": (pack_quantized, compressed(("int", 4)), "INT4_G32_BF16"),
    "pack-quantized-mixed": (
        by_width(
            partial(pack_quantized, group=64, symmetric=False),
            partial(pack_quantized, bits=8, group=None, dtype=torch.float32, symmetric=False),
        ),
        compressed(("int", 4), ("int", 8), symmetric=False),
        "INT4_G64_BF16_Z",
    ),
    "int-quantized": (int_quantized, compressed(("int", 8)), "INT8_G64_F32_Z"),
    "modelopt": (modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4_S"),
    "nvfp4-pack-quantized": (nvfp4_pack_quantized, compressed(("float", 4)), "NVFP4_S"),
}


def write(original, folder, tensors, scheme, key="quantization_config"):
    shutil.copytree(original, folder)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {key: scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def pack(tensors, writer, ends=False):
    """The packed tensors, and the floats. The first layer's mixer is left as it is."""
    torch.manual_seed(0)
    floats, packed = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        is_product = name.endswith("_proj.weight") or ".experts." in name
        is_chosen = is_product or (ends and name.endswith(("tokens.weight", "head.weight")))
        if is_chosen and weight.shape[-1] % 32 == 0 and ".0.self_attn." not in name:
            pieces, floats[name] = writer(weight.shape)
            del packed[name]
            packed = {f"{name.removesuffix('.weight')}.{k}": t for k, t in pieces.items()} | packed
    return packed, floats


def packed_and_plain(original, folder, format, change=None):
    """Two folders. `change` may edit the packed tensors first."""
    writer, scheme, _ = FORMATS[format]
    packed, floats = pack(load_file(original / "model.safetensors"), writer, "mlx" in format)
    if change:
        change(packed)
    return write(original, folder / "packed", packed, scheme), write(
        original, folder / "plain", floats, None
    )


def _gguf_nvfp4(shape):
    codes, scales, factor, values = _fp4(shape)
    halves = codes.unflatten(-1, (-1, 4, 2, 8))
    runs = (halves[..., 0, :] | halves[..., 1, :] << 4).flatten(-2).to(torch.uint8)
    blocks = torch.cat([scales.unflatten(-1, (-1, 4)), runs], -1).flatten(-2)
    return blocks.numpy(), factor.reshape(-1).numpy(), (values * factor[..., None, None]).numpy()


def gguf_and_plain(variant, folder, kind, **options):
    """Two files. Matrices of 64 columns are in NVFP4 or Q2_0."""
    torch.manual_seed(0)
    floats, add = {}, gguf.GGUFWriter.add_tensor

    def retyped(writer, name, values, raw_dtype):
        if values.ndim < 2 or values.shape[-1] % 64 or "gate_inp" in name or "blk." not in name:
            return add(writer, name, values, raw_dtype=raw_dtype)
        if kind == "NVFP4":
            data, factor, floats[name] = _gguf_nvfp4(values.shape)
            for ending in ".scale", ".input_scale":
                add(writer, name.replace(".weight", ending), factor)
        else:
            stored, rows = random_matrix(kind, values[..., 0].size, values.shape[-1], len(floats))
            data, floats[name] = stored.read(0, stored.rows), rows.reshape(values.shape)
        # As no type of bytes, so that gguf-py need not know this one.
        number = {"NVFP4": 40, "Q2_0": 42}[kind]
        return add(writer, name, data.view(np.int8), raw_shape=values.shape, raw_dtype=number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gguf.GGUFWriter, "add_tensor", retyped)
        path = gguf_pins.save(variant, built(variant), folder / "packed.gguf", **options)
    plain = folder / "plain" / "plain.gguf"
    return path, gguf_pins.save(
        variant, built(variant), plain, change=lambda _, t: t.update(floats)
    )


def as_in_mlx(model):
    """A model's tensors as mlx-lm's `sanitize` leaves them, in the families that it changes."""
    config, out = model.config.get_text_config(), {}
    is_qwen, is_gpt_oss = config.model_type.startswith("qwen3_"), config.model_type == "gpt_oss"
    for name, weight in tiny_models.weights(model).items():
        name = name.replace("model.language_model.", "language_model.model.")
        module, _, last = name.rpartition(".")
        stacks = module if is_gpt_oss else module.replace(".experts", ".switch_mlp")
        kind = "bias" if last.endswith("bias") else "weight"
        if last in ("gate_up_proj", "down_proj") and is_gpt_oss:
            weight = weight.mT
        if last.startswith("gate_up_proj"):
            halves = (weight[:, 0::2], weight[:, 1::2]) if is_gpt_oss else weight.chunk(2, 1)
            out[f"{stacks}.gate_proj.{kind}"], out[f"{stacks}.up_proj.{kind}"] = halves
        elif last.startswith("down_proj"):
            out[f"{stacks}.down_proj.{kind}"] = weight
        elif module.endswith("kv_b_proj"):
            heads = weight.unflatten(0, (config.num_attention_heads, -1))
            keys, values = heads.split([config.qk_nope_head_dim, config.v_head_dim], 1)
            out[name.replace("kv_b_proj", "embed_q")] = keys.mT
            out[name.replace("kv_b_proj", "unembed_out")] = values
        elif module.endswith("conv1d") and last == "weight":
            out[name] = weight.mT
        else:
            is_shifted = is_qwen and module.endswith("norm") and "linear_attn" not in module
            out[name] = weight + is_shifted
    return {name: weight.contiguous().clone() for name, weight in out.items()}
