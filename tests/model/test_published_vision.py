"""The published models' vision settings, with files that have transformers' shapes and no data."""

import json
import math

import pytest
import torch
import transformers

from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.vision import open_vision
from pipeline.model.vision.decode import Size

pytestmark = pytest.mark.slow

_SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
_SO400M |= {"num_attention_heads": 16}
_QWEN = {"size": {"longest_edge": 16777216, "shortest_edge": 65536}, "patch_size": 16}
_QWEN |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_GEMMA4 = {"do_normalize": False, "max_soft_tokens": 280, "resample": 3}
_OLD_ROPE = {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}

# The wrapper's type, its text model's width, its tower, and its image processor's class and file.
PUBLISHED = {
    "Qwen3-VL-2B": (
        *("qwen3_vl", 2048),
        {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
        | {"deepstack_visual_indexes": [5, 11, 17]},
        *("Qwen2VL", _QWEN),
    ),
    "Qwen3.5-9B": ("qwen3_5", 4096, {"out_hidden_size": 4096}, "Qwen2VL", _QWEN),
    "gemma-3-4b": (
        *(
            "gemma3",
            2560,
            _SO400M | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        ),
        *(
            "Gemma3",
            {"size": {"height": 896, "width": 896}, "do_pan_and_scan": None, "resample": 2},
        ),
    ),
    "gemma-4-E2B": ("gemma4", 1536, {"use_clipped_linears": True} | _OLD_ROPE, "Gemma4", _GEMMA4),
    "gemma-4-31B": (
        *("gemma4", 5376),
        _SO400M | {"head_dim": 72, "num_key_value_heads": 16, "standardize": True} | _OLD_ROPE,
        *("Gemma4", _GEMMA4),
    ),
    "gemma-4-12B": ("gemma4_unified", 3840, {"model_patch_size": 48}, "Gemma4", _GEMMA4),
    "Mistral-Small-3.1": (
        *("mistral3", 5120),
        {"model_type": "pixtral", "image_size": 1540, "patch_size": 14, "hidden_act": "silu"},
        *("Pixtral", {"size": {"longest_edge": 1540}, "patch_size": {"height": 14, "width": 14}}),
    ),
}


def save_without_data(config, folder):
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    header, size = {}, 0
    for name, tensor in model.state_dict().items():
        offsets = [size, size := size + 2 * tensor.numel()]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    config.save_pretrained(folder)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_tower_has_our_shapes_and_its_processors_size(name, tmp_path):
    kind, hidden, tower, processor, settings = PUBLISHED[name]
    text = {"hidden_size": hidden, "num_hidden_layers": 1, "vocab_size": 32}
    text |= {"intermediate_size": 32, "layer_types": ["full_attention"]}
    text |= {"vocab_size_per_layer_input": 32} if kind == "gemma4" else {}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(tower))
    save_without_data(config, tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(saved | {"vision_config": tower}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))

    vision = open_vision(open_checkpoint(str(tmp_path)))
    for tensor, recipe in vision.checkpoint.weights.recipes.items():
        assert vision.checkpoint.tensor(tensor).shape == recipe.shape

    settings = settings | ({"patch_size": 28} if kind == "mistral3" else {})
    theirs = getattr(transformers, f"{processor}ImageProcessorPil")(**settings)
    inputs = theirs([torch.zeros(3, 900, 1600, dtype=torch.uint8).numpy()])
    rows = inputs.get("num_soft_tokens_per_image", [256])[0]
    if "image_grid_thw" in inputs:
        rows = inputs["image_grid_thw"].prod() // 4
    elif "image_sizes" in inputs:
        rows = math.prod(inputs["image_sizes"][0]) // 28**2
    assert vision.family.layout(Size(1600, 900)).rows == rows
