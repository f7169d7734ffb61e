"""Tensors in several pieces, multimodal checkpoints, and layers that are not run."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline import ContextParams
from pipeline.bench.traffic import bytes_per_token
from pipeline.bench.workloads import Workload
from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.embedding_and_lm_head import output_in_layers
from pipeline.model.manifest import ModelMismatch, describe, verify
from tests import gguf_pins, tiny_models
from tests.in_process import Model, built, saved
from tests.model import mock_hub

EXPERTS = "blk.1.ffn_up_exps.weight"


def all_values(path):
    checkpoint = open_checkpoint(str(path))
    names = checkpoint.layer_tensors(range(checkpoint.config.layers)) + checkpoint.end_tensors()
    return {name: checkpoint.floats(name).tobytes() for name in names}


def tensors_of(variant):
    return load_file(saved(variant) / "model.safetensors")


def config_of(variant):
    return json.loads((saved(variant) / "config.json").read_text())


def write(folder, config, shards):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    homes = {name: f"{shard}.safetensors" for shard in shards for name in shards[shard]}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for shard, tensors in shards.items():
        save_file(tensors, folder / f"{shard}.safetensors")
    return folder


def test_experts_in_several_shards_are_downloaded_and_verified_together(tmp_path, monkeypatch):
    shards = {"rest": {}, "other": {}, "last": {}}
    for name, tensor in tensors_of("mixtral").items():
        own = "last" if ".experts.3." in name else "rest"
        shards[own if ".layers.1." in name else "other"][name] = tensor
    local = open_checkpoint(str(write(tmp_path / "local", config_of("mixtral"), shards)))
    assert all_values(tmp_path / "local") == all_values(saved("mixtral"))
    with mock_hub.serving(monkeypatch, tmp_path / "caches") as hub:
        hub.repos = {"org/moe": shutil.copytree(tmp_path / "local", tmp_path / "published")}
        remote = open_checkpoint("org/moe")
        manifests = [describe(side, [EXPERTS]) for side in (remote, local)]
        for manifest in manifests:
            assert verify(remote, [EXPERTS], manifest) == verify(local, [EXPERTS], manifest) == []
        assert hub.weight_downloads() == ["last.safetensors", "rest.safetensors"]
    shards["last"] = {name: -tensor for name, tensor in shards["last"].items()}
    changed = open_checkpoint(str(write(tmp_path / "changed", config_of("mixtral"), shards)))
    for manifest in manifests:
        with pytest.raises(ModelMismatch, match=EXPERTS):
            verify(changed, [EXPERTS], manifest)


def test_a_missing_expert_is_named(tmp_path):
    tensors = {name: t for name, t in tensors_of("mixtral").items() if ".experts.2.w3" not in name}
    with pytest.raises(InputError, match=r"lacks model.layers.0.block_sparse_moe.experts.2.w3"):
        open_checkpoint(str(write(tmp_path / "model", config_of("mixtral"), {"all": tensors})))


@pytest.mark.parametrize(
    ("model", "head"),
    [("model.language_model.", ""), ("language_model.model.", "language_model.")],
)
def test_a_multimodal_checkpoint_needs_only_its_text_models_shards(model, head, tmp_path):
    text = {
        name.replace("model.", model) if name.startswith("model.") else head + name: tensor
        for name, tensor in tensors_of("granite").items()
    }
    text[f"{head}lm_head.weight"] = torch.ones(288, 64)  # tied or not, the levels disagree
    config = config_of("granite") | {"tie_word_embeddings": False}
    config = {"model_type": "llava_next", "tie_word_embeddings": True, "text_config": config}
    vision = {"vision_tower.patches.weight": torch.ones(2), "image_newline": torch.ones(2)}
    folder = write(tmp_path / "model", config, {"text": text, "vision": vision})
    (folder / "vision.safetensors").unlink()
    output = {"output.weight": np.ones((288, 64), np.float32).tobytes()}
    assert all_values(folder) == all_values(saved("granite")) | output

    text[f"{model}layers.0.cross_attn.q_proj.weight"] = torch.ones(2)
    with pytest.raises(InputError, match=r"not supported.*cross_attn"):
        open_checkpoint(str(write(tmp_path / "strange", config, {"text": text})))


@pytest.mark.parametrize(
    ("kind", "inner", "others"),
    [
        ("phi3_v", "", ["model.vision_embed_tokens.glb_GN"]),
        (
            "phi4mm",
            ".base_layer",
            ["model.embed_tokens_extend.a", "model.layers.0.mlp.down_proj.lora_A.speech.weight"],
        ),
    ],
)
def test_phis_multimodal_checkpoints(kind, inner, others, tmp_path):
    tensors = {n.replace("_proj", f"_proj{inner}"): t for n, t in tensors_of("phi3").items()}
    shards = {"text": tensors, "others": {name: torch.ones(2) for name in others}}
    folder = write(tmp_path / "model", config_of("phi3") | {"model_type": kind}, shards)
    assert all_values(folder) == all_values(saved("phi3"))


def test_layers_that_draft_tokens_are_left_out_in_both_formats(tmp_path):
    drafts = {"model.layers.3.eh_proj.weight": torch.ones(2), "mtp.fc.weight": torch.ones(2)}
    config = config_of("qwen3") | {"num_nextn_predict_layers": 1}
    folder = write(tmp_path / "folder", config, {"all": tensors_of("qwen3") | drafts})

    def add(metadata, tensors):
        metadata.update(block_count=4, nextn_predict_layers=1)
        tensors["blk.3.nextn.eh_proj.weight"] = np.ones(2, np.float32)

    file = gguf_pins.save("qwen3", built("qwen3"), tmp_path / "m.gguf", change=add)
    assert all_values(folder) == all_values(file) == all_values(saved("qwen3"))


def fuse(metadata, tensors):
    """As the converter's --fuse-qkv and --fuse-gate-up-exps."""
    for at in "blk.0.", "blk.1.", "blk.2.":
        parts = [tensors.pop(f"{at}attn_{name}.weight") for name in "qkv"]
        tensors[f"{at}attn_qkv.weight"] = np.concatenate(parts)
        parts = [tensors.pop(f"{at}ffn_{name}_exps.weight") for name in ("gate", "up")]
        tensors[f"{at}ffn_gate_up_exps.weight"] = np.concatenate(parts, axis=1)


def unstack(metadata, tensors):
    """As the converter wrote the first mixtures of experts."""
    for name in [name for name in tensors if "_exps" in name]:
        for number, matrix in enumerate(tensors.pop(name)):
            tensors[name.replace("_exps", f".{number}")] = matrix


@pytest.mark.parametrize("change", [fuse, unstack])
def test_other_arrangements_of_a_quantised_gguf(change, tmp_path):
    usual, other = (
        gguf_pins.save("mixtral", built("mixtral"), tmp_path / name, "Q4_0", change=how)
        for name, how in (("usual.gguf", None), ("other.gguf", change))
    )
    assert all_values(other) == all_values(usual)


@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
@pytest.mark.slow_unless(variant=tiny_models.ONE_OF_EACH_KIND)
def test_a_rank_of_any_family_needs_only_its_own_parts_of_a_gguf(variant, tmp_path):
    first = saved(variant, "split")
    whole = open_checkpoint(str(first))
    for layer in 0, whole.config.layers - 1:
        names, folder = whole.layer_tensors(range(layer, layer + 1)), tmp_path / str(layer)
        folder.mkdir()
        for part in {first.name, *(part for name in names for part in whole.shards(name))}:
            shutil.copy(first.parent / part, folder)
        partial = open_checkpoint(str(folder))
        own = partial.layer_tensors(range(layer, layer + 1))
        assert verify(partial, own, describe(whole, names)) == []


def test_the_default_split_counts_only_the_experts_in_use():
    config = open_checkpoint(str(saved("mixtral"))).config
    experts = config.blocks[0].feed_forward
    rows = 2 * (64 + 32) + experts.count + 3 * experts.used * experts.width
    assert output_in_layers(config) == pytest.approx(288 / rows)


@pytest.mark.parametrize("variant", ["mixtral", "deepseek-v3", "qwen3-next", "granite4"])
def test_the_bytes_of_a_decode_step_are_those_loaded_less_idle_experts(variant):
    path, options = saved(variant), {"quant": "q4_0", "cache_type": "f32"}
    checkpoint, model = open_checkpoint(str(path)), Model(path, **options)
    config, idle, vectors = checkpoint.config, 0, 0
    for block in config.blocks:
        for name, shape in block.tensors(config.hidden).items():
            if "_exps" in name:
                unused = 1 - block.feed_forward.used / block.feed_forward.count
                idle += np.prod(shape) * unused * (18 / 32 if shape[-1] % 32 == 0 else 4)
            elif len(shape) == 1 or "conv1d" in name or "norm" in name:
                vectors += 4 * np.prod(shape)
    lookup = 288 * 64 * 34 // 32 * checkpoint.has("output.weight")
    weights = model.shards[0].weight_bytes + vectors + 4 * 64 - idle - lookup
    state = sum(map(state_values, (block.mixer for block in config.blocks))) * 4
    workload = Workload("prompt", 99, 1, ())
    assert bytes_per_token(checkpoint, ContextParams(model=path, **options), workload) == round(
        weights + state
    )


def state_values(mixer):
    """At 100 positions."""
    if hasattr(mixer, "taps"):
        return mixer.heads * mixer.key_dim * mixer.value_dim + 3 * mixer.channels
    if hasattr(mixer, "kv_rank"):
        return 100 * (mixer.kv_rank + mixer.rope_dim)
    return (mixer.window or 100) * 2 * mixer.kv_heads * mixer.head_dim
