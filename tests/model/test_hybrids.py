"""The hybrids' files as the hub and earlier converters have them, and the ones that are refused."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from tests import gguf_pins
from tests.in_process import Model, built, expected, saved

DELTA_LAYERS = 0, 2


def assert_runs_as(path, variant):
    np.testing.assert_allclose(Model(path).logits(), expected(variant), atol=5e-4, equal_nan=False)


def edited(variant, folder, change):
    """A copy of the variant's folder, after `change` of its text model's settings."""
    folder = shutil.copytree(saved(variant), folder / "model")
    settings = json.loads((folder / "config.json").read_text())
    change(settings.get("text_config", settings))
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def test_an_early_qwen3_next_gguf_with_one_input_matrix(tmp_path):
    model = built("qwen3-next")

    def change(metadata, tensors):
        del metadata["attention.recurrent_layers"], metadata["nextn_predict_layers"]
        metadata.update(block_count=3, full_attention_interval=2)
        for layer in DELTA_LAYERS:
            del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
            whole = model.model.layers[layer].linear_attn.in_proj_qkvz.weight
            tensors[f"blk.{layer}.ssm_in.weight"] = whole.detach().numpy()

    path = gguf_pins.save("qwen3-next", model, tmp_path / "early.gguf", change=change)
    assert_runs_as(path, "qwen3-next")


def test_a_float_copy_for_mlx_is_refused_since_its_norms_mean_something_else(tmp_path):
    file = shutil.copytree(saved("qwen3.5"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    swapped = {name: t.swapaxes(1, 2).copy() for name, t in tensors.items() if "conv1d" in name}
    save_file(tensors | swapped, file)
    with pytest.raises(InputError, match="converted for MLX"):
        Model(file.parent)


def test_qwen3_5_moe_as_published_with_fused_experts_and_a_draft_layer(tmp_path):
    def change(settings):
        del settings["layer_types"]
        settings.update(full_attention_interval=2, attn_output_gate=True, mlp_only_layers=[])

    folder = edited("qwen3.5-moe", tmp_path, change)
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: values for name, values in tensors.items() if ".experts." not in name}
    for name, values in built("qwen3.5-moe").state_dict().items():
        if ".experts." in name:
            tensors[name] = values.numpy()
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    tensors["mtp.fc.weight"] = tensors["mtp.layers.0.input_layernorm.weight"] = np.ones(4, "f4")
    save_file(tensors, folder / "model.safetensors")
    assert_runs_as(folder, "qwen3.5-moe")


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
        {"layer_types": ["mamba", "attention", "mamba"], "time_step_limit": [0.0, float("inf")]},
    ],
)
def test_granite_4_in_either_spelling(tmp_path, changes):
    assert_runs_as(edited("granite4", tmp_path, lambda keys: keys.update(changes)), "granite4")


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("granite4", {"time_step_limit": [0.0, 0.1]}, "a limit on Mamba's time step"),
        ("granite4", {"mamba_n_groups": 3}, "mamba_n_groups is 3, .* divisor of the 8 heads"),
        ("granite4", {"mamba_n_heads": 6}, "mamba_n_heads is 6, .* divisor of the 128 values"),
        ("qwen3.5", {"linear_conv_kernel_dim": 17}, "from 1 to 16"),
        ("qwen3.5", {"linear_value_head_dim": 5000}, "more than 4096 values"),
        ("qwen3.5", {"attn_output_gate": False}, "no output gate"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "gated by other than SiLU"),
    ],
)
def test_settings_that_would_give_wrong_text_are_refused(tmp_path, variant, changes, message):
    with pytest.raises(InputError, match=message):
        open_checkpoint(str(edited(variant, tmp_path, lambda keys: keys.update(changes))))


def test_a_gguf_that_lists_too_few_layers_is_refused(tmp_path):
    def change(metadata, _):
        metadata["attention.head_count_kv"].pop()

    path = gguf_pins.save("granite4", built("granite4"), tmp_path / "short.gguf", change=change)
    with pytest.raises(InputError, match=r"head_count_kv is \[0, 2\], and must be a list of 3"):
        open_checkpoint(str(path))
