"""Random LoRA adapters for the tiny models, and those models with an adapter merged in."""

import copy
import json
import re

import gguf
import torch
from safetensors.torch import save_file

from tests import tiny_models

_NOT_ADAPTED = re.compile(r"lm_head|embed|\.experts\.|visual|vision|audio|projector")


def factors(model, seed=0, rank=4, only=""):
    """A and B for the linear modules of the layers whose names match `only`."""
    generator, found = torch.Generator().manual_seed(seed), {}
    for name, module in model.named_modules():
        is_wanted = ".layers." in name and re.search(only, name) and not _NOT_ADAPTED.search(name)
        if isinstance(module, torch.nn.Linear) and is_wanted:
            rows, columns = module.weight.shape
            a = torch.randn(rank, columns, generator=generator) / columns**0.5
            found[name] = a, 0.05 * torch.randn(rows, rank, generator=generator)
    return found


def merged(model, pairs, scale_of=lambda name: 2.0):
    model = copy.deepcopy(model)
    for name, (a, b) in pairs.items():
        model.get_submodule(name).weight.data += scale_of(name) * b @ a
    return model


def save_peft(folder, pairs, more=(), **config):
    """Unless `config` says otherwise, a rank of 4 has the scale 2."""
    tensors = {
        f"base_model.model.{name}.lora_{half}.weight": values
        for name, pair in pairs.items()
        for half, values in zip("AB", pair, strict=True)
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | dict(more), folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_dora": False} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def save_gguf(path, model, pairs, architecture="llama"):
    """The same for a Llama, as llama.cpp writes it."""
    writer, config = gguf.GGUFWriter(path, architecture), model.config
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, (a, b) in pairs.items():
        if name.endswith(("q_proj", "k_proj")):
            b = b.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(f"{names.get_name(name)}.weight.lora_a", a.numpy())
        writer.add_tensor(f"{names.get_name(name)}.weight.lora_b", b.numpy())
    return str(tiny_models.finish(writer, path))
