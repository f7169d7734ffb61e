"""The vision towers and their processors, held to transformers on tiny models."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load, save_file

from pipeline import ContextParams
from pipeline.cluster.worker.standby import prepare_model
from pipeline.kernels.choose import cpu_ops
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.manifest import ModelMismatch
from pipeline.model.pull import pull
from pipeline.model.tokenizer import load_tokenizer
from pipeline.model.vision import CannotSee, open_vision
from pipeline.model.vision.decode import Size
from tests import tiny_models, vision_models
from tests.model import mock_hub
from tests.vision_models import VARIANTS, encoded, picture

CHAT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "\nWhat is it?"}]}]
PICTURE = encoded(picture(61, 43))
build = cache(vision_models.build)
each_variant = pytest.mark.parametrize("variant", VARIANTS)
mostly_slow = pytest.mark.slow_unless(variant=("idefics3", "qwen3-vl"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(variant, format="safetensors"):
        write = vision_models.save_gguf if format == "gguf" else vision_models.save
        return write(variant, build(variant), tmp_path_factory.mktemp(variant))

    return save


@cache
def expected(variant, data=PICTURE):
    return vision_models.rows(build(variant), vision_models.inputs(variant, CHAT, [data]))


def opened(path, **options):
    return open_vision(open_checkpoint(str(path)), **options)


def rows_of(vision, data=PICTURE, ops=None, quant=None):
    return vision.tower(ops or cpu_ops("native", 1), quant).encode(vision.prepare(data))


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def edit_tensors(folder, change):
    tensors = load((folder / "model.safetensors").read_bytes())
    save_file(change(tensors), folder / "model.safetensors")


@mostly_slow
@each_variant
@pytest.mark.parametrize("format", ["safetensors", "gguf"])
def test_rows_and_tokens_are_those_of_transformers(variant, format, saved):
    checkpoint = open_checkpoint(str(saved(variant, format)))
    vision = open_vision(checkpoint, image_tokens=70 if "gemma4" in variant else 99)
    tokenizer, tower = load_tokenizer(checkpoint), vision.tower(cpu_ops("native", 1))
    for data in PICTURE, encoded(picture(9, 13)), encoded(picture(50, 170)):
        image, inputs = vision.prepare(data), vision_models.inputs(variant, CHAT, [data])
        text = vision_models.processor(variant).apply_chat_template(
            CHAT, add_generation_prompt=True
        )
        assert text.count(vision.marker) == 1
        tokens = tokenizer.encode(text.replace(vision.placeholder, image.text), add_special=False)
        assert tokens == inputs["input_ids"][0].tolist()
        assert tokens.count(vision.row_id) == image.rows <= vision.most_rows
        np.testing.assert_allclose(tower.encode(image), expected(variant, data), atol=5e-5)


@pytest.mark.slow
@each_variant
def test_the_torch_ops_agree_and_threads_change_no_bit(variant, saved):
    vision = opened(saved(variant))
    on_torch = rows_of(vision, ops=cpu_ops("torch", 1))
    np.testing.assert_allclose(on_torch, expected(variant), atol=5e-5)
    np.testing.assert_array_equal(rows_of(vision, ops=cpu_ops("native", 2)), rows_of(vision))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["idefics3", "qwen3-vl", "gemma4", "mistral3"])
def test_any_shape_is_resized_as_transformers_does(variant, saved):
    family, random = opened(saved(variant)).family, np.random.default_rng(0)
    sizes = [(1, 1), (8, 8), (12, 20), (72, 72), (400, 8), (8, 400), (1500, 28)]
    sizes += [(900, 9), (9, 900)] if variant == "gemma4" else []
    for width, height in [*sizes, *random.integers(5, 200, (25, 2)).tolist()]:
        inputs = vision_models.inputs(variant, CHAT, [encoded(picture(width, height))])
        theirs = vision_models.processor(variant).decode(inputs["input_ids"][0])
        ours = family.layout(Size(width, height)).text.join(family.around)
        assert f"user\n{ours}\nWhat" in theirs, (width, height)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["safetensors", "gguf"])
def test_what_the_text_model_must_know(format, saved):
    def traits(variant):
        vision = opened(saved(variant, format))
        return vision.both_ways, vision.deepstack, vision.rope_sections

    assert {variant: traits(variant) for variant in VARIANTS if any(traits(variant))} == {
        "qwen3-vl": ("", 3, (6, 5, 5)),
        "qwen3-vl-moe": ("", 1, (6, 5, 5)),
        "qwen3.5": ("", 0, (2, 1, 1)),
        "gemma3": ("all", 0, ()),
        "gemma4": ("sliding", 0, ()),
        "gemma4-unified": ("all", 0, ()),
    }


def test_qwens_rows_have_transformers_positions(saved):
    vision, inputs = opened(saved("qwen3-vl")), vision_models.inputs("qwen3-vl", CHAT, [PICTURE])
    theirs = build("qwen3-vl").model.get_rope_index(**inputs)[0][:, 0].numpy()
    at = np.flatnonzero(inputs["input_ids"][0] == vision.row_id)
    ours = vision.prepare(PICTURE).positions
    np.testing.assert_array_equal(at[0] + ours, theirs[:, at])
    assert theirs[0, at[-1] + 1] == at[0] + ours.max() + 1


@mostly_slow
@each_variant
def test_any_quant_gives_the_tower_eight_bits(variant, saved, monkeypatch):
    vision, ops, held = opened(saved(variant)), cpu_ops("native", 1), {}
    matrix = ops.matrix
    monkeypatch.setattr(ops, "matrix", lambda one: matrix(held.setdefault(one.name, one)))
    error = rows_of(vision, ops=ops, quant="q4_0") - expected(variant)
    assert 1e-3 < np.linalg.norm(error) / np.linalg.norm(expected(variant)) < 0.08
    assert [name for name in held if held[name].type != "Q8_0"] == ["v.patch_embd.weight"]
    saving = sum(
        one.rows * one.columns * (4 - 34 / 32) for one in held.values() if one.type != "F32"
    )
    assert vision.memory() - vision.memory("q8_0") == saving


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["idefics3", "gemma4-e", "mistral3"])
def test_a_quantised_mmproj_is_what_quant_makes(variant, saved, tmp_path):
    """Its `ffn_down` stays in floats, since only our padding makes that whole blocks."""
    path = vision_models.save_gguf(variant, build(variant), tmp_path, "Q8_0")
    np.testing.assert_array_equal(
        rows_of(opened(path, image_tokens=20), quant="q8_0"),
        rows_of(opened(saved(variant, "gguf"), image_tokens=20), quant="q8_0"),
    )


def test_an_early_mmproj_with_its_products_swapped(tmp_path):
    def swap(metadata, tensors):
        metadata["vision.feed_forward_length"] = 0
        names = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        tensors |= {re.sub("ffn_[a-z]+", lambda m: names[m[0]], n): t for n, t in tensors.items()}

    path = vision_models.save_gguf("idefics3", build("idefics3"), tmp_path, change=swap)
    np.testing.assert_allclose(rows_of(opened(path)), expected("idefics3"), atol=5e-5)


def test_mlx_names_the_tower_otherwise_and_has_the_channel_last(saved, tmp_path):
    def as_mlx(tensors):
        return {
            name.replace("model.visual", "vision_tower"): (
                tensor.movedim(1, -1).contiguous() if tensor.ndim == 5 else tensor
            )
            for name, tensor in tensors.items()
        }

    edit_tensors(folder := shutil.copytree(saved("qwen3-vl"), tmp_path / "mlx"), as_mlx)
    np.testing.assert_allclose(rows_of(opened(folder)), expected("qwen3-vl"), atol=5e-5)


def test_a_run_that_is_interrupted_leaves_the_tower_usable(saved):
    vision, calls = opened(saved("qwen3-vl")), []
    tower, image = vision.tower(cpu_ops("native", 1)), vision.prepare(PICTURE)
    whole = tower.encode(image, lambda: calls.append(None))
    assert len(calls) == 1 + vision.family.vit.layers
    with pytest.raises(IndexError):
        tower.encode(image, calls[1:].pop)
    np.testing.assert_array_equal(tower.encode(image), whole)


def test_a_digest_covers_the_file_the_settings_and_the_tower(saved, tmp_path):
    def digest(path, data=PICTURE, **options):
        return opened(path, **options).prepare(data).digest

    path = saved("qwen3-vl", "gguf")
    other = vision_models.save_gguf("qwen3-vl", build("qwen3-vl", 1), tmp_path)
    mmproj = str(other.with_name("mmproj-tiny-F32.gguf"))
    changed = digest(path, encoded(picture(61, 43, 1))), digest(path, image_tokens=9)
    assert len({digest(path), digest(path), digest(path, mmproj=mmproj), *changed}) == 4


@mostly_slow
@pytest.mark.parametrize("variant", ["idefics3", "qwen3-vl", "gemma4", "mistral3"])
def test_image_tokens_makes_a_picture_smaller(variant, saved):
    vision = opened(saved(variant), image_tokens=20)
    assert 9 <= len(rows_of(vision)) <= vision.most_rows <= 20 < len(expected(variant))


def test_the_mmproj_is_chosen_by_its_fit_its_name_and_its_precision(saved, tmp_path):
    def chosen():
        return set(opened(model).checkpoint.weights.homes.values())

    own, foreign = saved("idefics3", "gguf"), saved("qwen3-vl", "gguf")
    model, mmproj = shutil.copy(own, tmp_path / "Small-Q4_K_M.gguf"), "mmproj-tiny-F32.gguf"
    with pytest.raises(CannotSee, match="has no mmproj file"):
        chosen()
    shutil.copy(foreign.with_name(mmproj), tmp_path / "mmproj-Qwen-F16.gguf")
    with pytest.raises(CannotSee, match="is for another model"):
        chosen()
    for name in "mmproj-F32.gguf", "mmproj-model-f16.gguf":
        shutil.copy(own.with_name(mmproj), tmp_path / name)
        assert chosen() == {name}
    shutil.copy(own.with_name(mmproj), tmp_path / "mmproj-Tuned-F16.gguf")
    with pytest.raises(CannotSee, match="several mmproj files"):
        chosen()
    shutil.copy(own.with_name(mmproj), tmp_path / "Small.mmproj-Q8_0.gguf")
    assert chosen() == {"Small.mmproj-Q8_0.gguf"}


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config", {"vision_config": None}, "is a text model"),
        ("config", {"model_type": "llava"}, "unsupported vision tower 'llava'"),
        ("config", {"scale_factor": 4}, "6 patches in squares of 4"),
        ("preprocessor_config", {"image_std": [1, 0, 1]}, "three positive numbers"),
        ("preprocessor_config", {"do_resize": False}, "does not resize"),
        ("preprocessor_config", {"size": {"longest_edge": 10**6}}, "size.longest_edge is 1000000"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(file, change, message, saved, tmp_path):
    folder = shutil.copytree(saved("idefics3"), tmp_path / "model")
    edit_json(folder / f"{file}.json", lambda values: values.update(change))
    with pytest.raises(CannotSee, match=message):
        opened(folder)


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        ("vision_model|connector", {}, "saved without its vision tower"),
        ("post_layernorm.bias", {}, "lacks vision_model.post_layernorm.bias"),
        ("^$", {"model.connector.gate": torch.ones(1)}, "not supported: connector.gate"),
    ],
)
def test_a_tower_with_other_tensors_is_refused(dropped, added, message, saved, tmp_path):
    folder = shutil.copytree(saved("idefics3"), tmp_path / "model")
    edit_tensors(folder, lambda ts: {n: ts[n] for n in ts if not re.search(dropped, n)} | added)
    with pytest.raises(CannotSee, match=message):
        opened(folder)


def test_the_hubs_mmproj_is_downloaded_with_the_first_image(saved, tmp_path, monkeypatch):
    with mock_hub.serving(monkeypatch, tmp_path) as hub:
        hub.repos = {"org/tiny": saved("idefics3", "gguf").parent}
        vision = opened("org/tiny")
        digest = vision.prepare(PICTURE).digest
        assert vision.memory() == opened(saved("idefics3", "gguf")).memory()
        assert hub.weight_downloads() == []
        np.testing.assert_allclose(rows_of(vision), expected("idefics3"), atol=5e-5)
        assert hub.weight_downloads() == ["mmproj-tiny-F32.gguf"]
        assert opened("org/tiny").prepare(PICTURE).digest == digest
        tiny_models.flip_a_bit(vision.checkpoint, "mm.model.fc.weight")
        with pytest.raises(ModelMismatch, match="mmproj-tiny-F32"):
            rows_of(opened("org/tiny"))


def stand_by(model):
    prepare_model(open_checkpoint(model), ContextParams.of(model=model))


@pytest.mark.parametrize(
    ("format", "get"), [("safetensors", pull), ("gguf", pull), ("gguf", stand_by)]
)
def test_a_pulled_model_sees_with_no_network(format, get, saved, tmp_path, monkeypatch):
    path = saved("idefics3", format)
    with mock_hub.serving(monkeypatch, tmp_path) as hub:
        hub.repos = {"org/tiny": path.parent if format == "gguf" else path}
        get("org/tiny")
        hub.requests.clear()
        np.testing.assert_allclose(rows_of(opened("org/tiny")), expected("idefics3"), atol=5e-5)
        assert hub.requests == []


@pytest.mark.slow
def test_a_pixtral_tower_whose_gate_is_gelu(saved, tmp_path):
    folder, model = (
        shutil.copytree(saved("mistral3"), tmp_path / "json"),
        vision_models.build("mistral3"),
    )
    for layer in model.model.vision_tower.transformer.layers:
        layer.feed_forward.act_fn = torch.nn.GELU()
    wanted = vision_models.rows(model, vision_models.inputs("mistral3", CHAT, [PICTURE]))
    edit_json(folder / "config.json", lambda keys: keys["vision_config"].update(hidden_act="gelu"))

    def use_gelu(metadata, tensors):
        metadata["use_gelu"] = metadata.pop("use_silu")

    for path in folder, vision_models.save_gguf("mistral3", model, tmp_path, change=use_gelu):
        np.testing.assert_allclose(rows_of(opened(path)), wanted, atol=5e-5)
