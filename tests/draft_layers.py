"""Tiny models with a draft layer, as transformers runs it and as its makers publish it."""

import json
import re

import numpy as np
import torch
from safetensors.torch import load, save_file
from transformers.modeling_layers import MtpLayer

from tests import gguf_pins, tiny_models

_AROUND = {  # in transformers -> as DeepSeek has it, as Qwen does, and in GGUF
    "eh_proj": ("eh_proj", "fc", "eh_proj"),
    "enorm": ("enorm", "pre_fc_norm_embedding", "enorm"),
    "hnorm": ("hnorm", "pre_fc_norm_hidden", "hnorm"),
    "post_norm": ("shared_head.norm", "norm", "shared_head_norm"),
}


def _is_qwen(model):
    return model.config.model_type.startswith("qwen")


def build(variant):
    """A model and its draft layer, which has the weights of another model's layer 1."""
    model, other = tiny_models.build(variant), tiny_models.build(variant, seed=1)
    decoder, generator = other.get_decoder(), torch.Generator().manual_seed(2)
    drafts = MtpLayer(decoder.config, lambda *_: decoder.layers[1], type(decoder.norm), 1)
    # GLM-5's layer also gives its indexer's choice.
    drafts.mtp_block.register_forward_hook(lambda _, x, y: y[0] if isinstance(y, tuple) else y)
    for name in _AROUND:
        weight = getattr(drafts, name).weight.data
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(noise / 11 if weight.ndim == 2 else 0.2 * noise + (not _is_qwen(model)))
    return model, drafts


def make_it_count(model, drafts):
    """Token v is then followed by v + 1, and the draft layer knows that from the hidden row alone.

    Each token's embedding is the last one's, turned by a fixed rotation.
    """
    count, hidden = model.lm_head.weight.shape
    steps = torch.from_numpy(np.random.default_rng(0).permutation(count // 2)[: hidden // 2])
    cos, sin = (f(2 * torch.pi * steps / count).diag() for f in (torch.cos, torch.sin))
    rotation = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
    rows = torch.stack([rotation.matrix_power(v).sum(1) for v in range(count)])
    for name, weight in (tiny_models.weights(model) | tiny_models.weights(drafts)).items():
        if re.search(r"(o|out|down)_proj(\.weight)?$", name):
            weight.mul_(0.05)
        elif re.search(r"(model\.|^h|post_)norm\.weight$", name):
            weight.fill_(not _is_qwen(model))
    model.get_input_embeddings().weight.data[:] = rows
    model.lm_head.weight.data[:] = rows.roll(1, 0) / 4
    drafts.eh_proj.weight.data[:] = torch.cat([0 * rotation, rotation], 1)
    return model, drafts


def _as_published(name, weight):
    """Experts come one by one."""
    module, _, fused = name.rpartition(".")
    if not module.endswith(".experts"):
        return {name: weight}
    parts = fused.split("_")[:-1]
    return {
        f"{module}.{expert}.{part}_proj.weight": matrix.clone()
        for expert, matrices in enumerate(weight)
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True)
    }


def save_safetensors(model, drafts, folder):
    tiny_models.save_safetensors(model, folder)
    tensors = load((folder / "model.safetensors").read_bytes())
    last = f"model.layers.{len(model.get_decoder().layers)}."
    for name, weight in tiny_models.weights(drafts).items():
        module, _, rest = name.partition(".")
        if module == "mtp_block":
            prefix = "mtp.layers.0." if _is_qwen(model) else last
            tensors |= {prefix + key: one for key, one in _as_published(rest, weight).items()}
        elif _is_qwen(model):
            tensors[f"mtp.{_AROUND[module][1]}.weight"] = weight
        else:
            tensors[f"{last}{_AROUND[module][0]}.weight"] = weight
    if not _is_qwen(model):
        tensors[f"{last}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def save_gguf(variant, model, drafts, path, only_drafts=False):
    """The converter's file with the draft layer, or what it writes under --mtp."""
    other = gguf_pins.tensors(gguf_pins.load(variant), tiny_models.build(variant, seed=1))

    def change(metadata, tensors):
        layers = len(model.get_decoder().layers)
        metadata |= {"block_count": layers + 1, "nextn_predict_layers": 1}
        if "attention.recurrent_layers" in metadata:
            metadata["attention.recurrent_layers"] = [True, False, True, False]
        for name in [name for name in tensors if only_drafts and name.startswith("blk.")]:
            del tensors[name]
        tensors |= {f"blk.{layers}.{n[6:]}": v for n, v in other.items() if n.startswith("blk.1.")}
        for name, (*_, stored) in _AROUND.items():
            weight = getattr(drafts, name).weight.detach().numpy()
            tensors[f"blk.{layers}.nextn.{stored}.weight"] = weight + (
                weight.ndim == _is_qwen(model)
            )

    return str(gguf_pins.save(variant, model, path, change=change))


@torch.no_grad()
def reference_logits(model, drafts, tokens, draft_tokens=(), first=0):
    """transformers' guess at what follows, if the layer reads the rows from `first` on."""
    ids = torch.tensor([[*tokens, *draft_tokens]])
    decoder, has_three_axes = model.get_decoder(), "3_5" in model.config.model_type
    rows = decoder(ids[:, : len(tokens) - 1]).last_hidden_state[:, first:]
    for _ in range(len(draft_tokens) + 1):  # a further token goes with the layer's own last row
        at = torch.arange(first + 1, first + 1 + rows.shape[1])[None]
        rotation = decoder.rotary_emb(rows, at.expand(3, 1, -1) if has_three_axes else at)
        mask = torch.full((1, 1, at.numel(), at.numel()), -torch.inf).triu(1)
        if hasattr(drafts.mtp_block.self_attn, "indexer"):  # which takes counts of tokens
            mask = torch.arange(at.numel() + 1)[None]
        last = drafts(decoder.embed_tokens(ids[:, at[0]]), rows, rotation, mask, at, None)[:, -1:]
        rows = torch.cat([rows, last], 1)
    return model.lm_head(last)[0, 0].numpy()
