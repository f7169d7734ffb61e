"""The GGUF files that llama.cpp's converter makes of the tiny models, rebuilt without it.

A pin holds a converted file's metadata, and says where each tensor's values came from:

    NAME: {"shape": [...], "runs": [[WEIGHT, OFFSET, SIZES, STRIDES], ...], "function": "1 + w"}

Each run is a strided view of one of the transformers model's weights, and the runs lie end to end.
A tensor that the converter computed from the config has its `values` instead.
"""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import torch

from tests import tiny_models

FOLDER = Path(__file__).parent / "families" / "pins"
FUNCTIONS = {"w": lambda w: w, "1 + w": lambda w: 1 + w, "-exp(w)": lambda w: -torch.exp(w)}
_KEEPS_EIGHT_BITS = re.compile(r"(token_embd|^output)\.|attn_[kv]_b|ssm_(ba|beta|alpha)")


def load(variant):
    path = FOLDER / f"{variant}.json"
    assert path.exists(), f"{variant} has no pin: run scripts/pin_gguf.py"
    return json.loads(path.read_text())


def tensors(pin, model):
    flat = {name: weight.reshape(-1).clone() for name, weight in tiny_models.weights(model).items()}
    made = {}
    for name, entry in pin["tensors"].items():
        runs = [
            flat[weight].as_strided(sizes, strides, offset).reshape(-1)
            for weight, offset, sizes, strides in entry.get("runs", ())
        ]
        values = torch.cat(runs) if runs else torch.tensor(entry["values"])
        made[name] = FUNCTIONS[entry.get("function", "w")](values).reshape(entry["shape"]).numpy()
    return made


def save(variant, model, path, type="F32", split_max_tensors=0, change=None):
    """Write the converter's file and return it, or its first part.

    `type` is for the weight matrices that it fits. `change(metadata, tensors)` may edit both first.
    """
    pin = load(variant)
    metadata, values = pin["metadata"], tensors(pin, model)
    if change:
        change(metadata, values)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, pin["architecture"], split_max_tensors=split_max_tensors)
    add = {bool: "bool", int: "uint32", float: "float32", str: "string", list: "array"}
    for key, value in metadata.items():
        if isinstance(value, list) and any(isinstance(one, int) and one >= 2**31 for one in value):
            kinds = gguf.GGUFValueType
            writer.add_key_value(f"{writer.arch}.{key}", value, kinds.ARRAY, kinds.UINT64)
            continue
        getattr(writer, f"add_{add[value.__class__]}")(f"{writer.arch}.{key}", value)
    tiny_models.add_tokenizer(writer, len(values["token_embd.weight"]))
    for name, tensor in values.items():
        if tensor.dtype.kind == "i":
            writer.add_tensor(name, tensor.astype(np.int32))
            continue
        kind = _stored_type(name, tensor, type)
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(tensor), kind), raw_dtype=kind)
    return tiny_models.finish(writer, path)


def round_weights(variant, model, type):
    """Give `model` the values that its file's matrices have under `--quant`, going by gguf-py."""
    pin, weights = load(variant), tiny_models.weights(model)
    for name, tensor in tensors(pin, model).items():
        kind = _stored_type(name, tensor, "Q8_0" if _KEEPS_EIGHT_BITS.search(name) else type)
        if kind != gguf.GGMLQuantizationType.F32:
            rest = torch.from_numpy(gguf.dequantize(gguf.quantize(tensor, kind), kind)).ravel()
            for weight, offset, sizes, strides in pin["tensors"][name]["runs"]:
                run = weights[weight].view(-1).as_strided(sizes, strides, offset)
                run.copy_(rest[: run.numel()].view(sizes))
                rest = rest[run.numel() :]
    return model


def _stored_type(name, tensor, type):
    block, _ = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    matrix = tensor.ndim > 1 and name.endswith(".weight") and "gate_inp" not in name
    fits = (
        matrix and not re.search("conv1d|norm|_fn[.]|_ape", name) and tensor.shape[-1] % block == 0
    )
    return gguf.GGMLQuantizationType[type if fits else "F32"]
