"""What released files of DeepSeek-V3 and gpt-oss have that the tiny ones lack, and the ropes."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pipeline.errors import InputError
from pipeline.model.blocks.rope import Rope
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.config.attention import RopeConfig
from pipeline.model.files.settings import Settings, rope_from_json
from tests import gguf_pins
from tests.in_process import TOKENS, Model, built, expected, reference_logits, saved


def edited(variant, folder, settings=(), change=lambda tensors: None):
    shutil.copytree(saved(variant), folder)
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(settings)))
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    change(tensors)
    save_file(tensors, weights)
    return folder


def typical_distance(got, wanted):
    return np.median(np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1))


def packed_gpt_oss(folder, spoil=lambda tensors: None):
    """A checkpoint laid out as the released ones are, and the float model that it stands for."""
    model, random = copy.deepcopy(built("gpt-oss")), torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, columns, rows = tensors.pop(name).shape
            shape, kind = (
                (experts, rows, columns // 32),
                {"generator": random, "dtype": torch.uint8},
            )
            codes = tensors[f"{name}_blocks"] = torch.randint(0, 256, (*shape, 16), **kind)
            scales = tensors[f"{name}_scales"] = torch.randint(120, 124, shape, **kind)
            values = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
            model.get_parameter(name).data.copy_(values)
        spoil(tensors)

    scheme = {"quantization_config": {"quant_method": "mxfp4"}}
    return edited("gpt-oss", folder, scheme, pack), model


def test_mxfp4_experts_keep_their_size_and_match_transformers(tmp_path):
    folder, model = packed_gpt_oss(tmp_path / "model")
    for name in ("gate", "up", "down"):
        assert open_checkpoint(str(folder)).tensor(f"blk.1.ffn_{name}_exps.weight").type == "MXFP4"
    wanted = reference_logits(model)
    np.testing.assert_allclose(Model(folder, backend="torch").logits(), wanted, atol=5e-4)
    assert typical_distance(Model(folder).logits(), wanted) < 0.03  # int8 activations


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(torch.Tensor.float, "is F32, but MXFP4"), (lambda t: t[..., :1].clone(), "has the shape")],
)
def test_mxfp4_scales_that_do_not_fit_are_refused(tmp_path, spoil, message):
    name = "model.layers.0.mlp.experts.down_proj_scales"
    folder, _ = packed_gpt_oss(tmp_path / "model", lambda t: t.update({name: spoil(t[name])}))
    with pytest.raises(InputError, match=message):
        Model(folder)


def test_early_gpt_oss_files_get_an_unrounded_ramp(tmp_path):
    def change(metadata, tensors):
        del metadata["rope.scaling.yarn_truncate"]

    path = gguf_pins.save("gpt-oss", built("gpt-oss"), tmp_path / "m.gguf", change=change)
    np.testing.assert_allclose(Model(path).logits(), expected("gpt-oss", "gguf"), atol=5e-4)


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
def test_early_deepseek_files_have_one_kv_b(tmp_path, kind):
    model = built("deepseek-v3")

    def change(metadata, tensors):
        for key in ("attention.key_length", "attention.value_length"):
            metadata[key] = metadata.pop(f"{key}_mla")
        metadata["attention.head_count_kv"] = 4
        for i, layer in enumerate(model.model.layers):
            del tensors[f"blk.{i}.attn_k_b.weight"], tensors[f"blk.{i}.attn_v_b.weight"]
            tensors[f"blk.{i}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()

    path = gguf_pins.save("deepseek-v3", model, tmp_path / "m.gguf", kind, change=change)
    found = typical_distance(Model(path).logits(), expected("deepseek-v3"))
    assert found < (1e-4 if kind == "F32" else 0.1)


def test_deepseek_as_released_has_older_keys_and_a_draft_layer(tmp_path):
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
    settings = {
        "rope_parameters": None,
        "rope_scaling": yarn | {"mscale": 0.7, "mscale_all_dim": 0.7},
        "rope_theta": 10000,
        "num_nextn_predict_layers": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    draft = {f"model.layers.3.{name}.weight": torch.ones(64) for name in ("enorm", "eh_proj")}
    folder = edited("deepseek-v3", tmp_path / "model", settings, lambda t: t.update(draft))
    np.testing.assert_allclose(Model(folder).logits(), expected("deepseek-v3"), atol=5e-4)


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek-v3", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek-v3", {"qk_rope_head_dim": 7}, "must be even"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(tmp_path, variant, settings, message):
    with pytest.raises(InputError, match=message):
        open_checkpoint(str(edited(variant, tmp_path / "model", settings)))


def test_deepseek_caches_one_latent_and_one_turning_key_a_token():
    model = Model(saved("deepseek-v3"), cache_type="f16")
    model.logits(TOKENS[:64])
    assert model.shards[0].cache_bytes == 3 * 64 * (32 + 8) * 2


def test_only_ropes_that_turn_alike_share_a_key():
    first, same, other = (Rope(RopeConfig(theta), 8) for theta in (100.0, 100.0, 200.0))
    slowed = Rope(RopeConfig(100.0), 8, np.float32([2, 2, 2, 2]))
    assert first.key == same.key
    assert len({first.key, other.key, slowed.key}) == 3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"partial_rotary_factor": 0.4}, "a rotation of 3 values in heads of 8"),
        ({"partial_rotary_factor": 2}, "a rotation of 16 values"),
        ({"type": "longrope", "short_factor": [1, 1, 1]}, "a list of 4 positive"),
        ({"type": "su", "short_factor": [1] * 4, "long_factor": [1, 1, 1, 0]}, "long_factor is"),
    ],
)
def test_impossible_ropes_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        rope_from_json(Settings({"rope_scaling": values}, "model"), 64, 8)
