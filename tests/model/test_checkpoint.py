import itertools
import json
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.manifest import model_hash
from tests import tiny_models
from tests.in_process import Model, built, reference_logits, saved
from tests.tiny_models import read_gguf

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
SAVERS = {
    "safetensors": lambda model, at: tiny_models.save_safetensors(model, at),
    "shards": lambda model, at: tiny_models.save_safetensors(model, at, shard_size=100_000),
    "gguf": lambda model, at: tiny_models.save_gguf(model, at / "m.gguf"),
    "parts": lambda model, at: tiny_models.save_gguf(model, at / "m.gguf", split_max_tensors=8),
}


@pytest.fixture(scope="module")
def llama():
    return tiny_models.build("llama-bias")


def all_names(checkpoint):
    return checkpoint.layer_tensors(range(checkpoint.config.layers)) + checkpoint.end_tensors()


def values(checkpoint, name, shape):
    if len(shape) == 1:
        return checkpoint.vector(name, *shape)
    stored = checkpoint.matrix(name, *shape)
    return gguf.dequantize(stored.read(0, stored.rows), gguf.GGMLQuantizationType[stored.type])


@pytest.mark.parametrize("layout", SAVERS)
@pytest.mark.parametrize("variant", ["llama-bias", "llama3", "mistral", "qwen2", "qwen3"])
def test_every_tensor_is_the_models_own(variant, layout, tmp_path):
    model = tiny_models.build(variant)
    checkpoint = open_checkpoint(str(SAVERS[layout](model, tmp_path)))
    expected = tiny_models.gguf_names(model)
    divisors = ["rope_freqs.weight"] * (variant == "llama3" and checkpoint.format == "gguf")
    assert sorted(all_names(checkpoint)) == sorted([*expected, *divisors])
    for name, parameter in expected.items():
        np.testing.assert_array_equal(values(checkpoint, name, parameter.shape), parameter)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_safetensors(dtype, tmp_path):
    model = tiny_models.build("qwen2").to(dtype)
    checkpoint = open_checkpoint(str(tiny_models.save_safetensors(model, tmp_path)))
    for name, parameter in tiny_models.gguf_names(model).items():
        np.testing.assert_array_equal(values(checkpoint, name, parameter.shape), parameter.float())


def test_any_row_range_of_a_quantised_interleaved_matrix(llama, tmp_path):
    checkpoint = open_checkpoint(str(tiny_models.save_gguf(llama, tmp_path / "m.gguf", "Q4_0")))
    keys = llama.model.layers[1].self_attn.k_proj.weight.detach().numpy()
    expected = gguf.quantize(keys, gguf.GGMLQuantizationType.Q4_0)
    stored = checkpoint.matrix("blk.1.attn_k.weight", 32, 64)
    for start, stop in itertools.combinations_with_replacement(range(33), 2):
        np.testing.assert_array_equal(stored.read(start, stop), expected[start:stop])
    with pytest.raises(IndexError):
        stored.read(16, 33)


@pytest.mark.parametrize("variant", ["llama-bias", "llama3", "qwen2-yarn", "qwen3"])
def test_the_writer_for_any_shape_agrees_with_llama_cpps_converter(variant, tmp_path):
    ours = gguf.GGUFReader(tiny_models.save_gguf(built(variant), tmp_path / "m.gguf"))
    theirs = gguf.GGUFReader(saved(variant, "gguf"))
    assert {key: field.contents() for key, field in ours.fields.items()} == {
        key: field.contents() for key, field in theirs.fields.items()
    }
    wanted = {tensor.name: tensor.data for tensor in theirs.tensors}
    for tensor in ours.tensors:
        np.testing.assert_allclose(tensor.data, wanted[tensor.name], rtol=1e-6)


def test_the_parts_have_the_keys_that_llama_gguf_split_writes(tmp_path):
    SAVERS["parts"](built("llama3"), tmp_path)
    second = read_gguf(tmp_path / "m-00002-of-00004.gguf").metadata
    assert dict(second) == {"split.no": 1, "split.count": 4, "split.tensors.count": 30}


def test_every_way_to_name_a_local_model(llama, tmp_path):
    SAVERS["parts"](llama, tmp_path / "parts")
    SAVERS["shards"](llama, tmp_path / "shards")
    SAVERS["safetensors"](llama, tmp_path / "single")
    SAVERS["gguf"](llama, tmp_path / "odd").rename(tmp_path / "odd/qwen3.safetensors")
    (tmp_path / "link").symlink_to(sorted((tmp_path / "parts").iterdir())[2])
    paths = [*tmp_path.iterdir(), *tmp_path.glob("*/*.gguf"), *tmp_path.glob("*/*.safetensors")]
    assert len({open_checkpoint(str(path)).config for path in paths}) == 1


def test_side_files(llama, tmp_path):
    folder = open_checkpoint(str(SAVERS["safetensors"](llama, tmp_path)))
    assert folder.side_file("tokenizer.json") == tmp_path / "tokenizer.json"
    assert folder.side_file("tokenizer.model") is None
    assert folder.gguf_metadata is None
    assert open_checkpoint(str(SAVERS["gguf"](llama, tmp_path))).side_file("tokenizer.json") is None


@pytest.mark.parametrize("pointers", [False, True])
@pytest.mark.parametrize("layout", ["shards", "parts"])
@pytest.mark.parametrize("variant", ["llama", "llama3", "qwen2"])
def test_a_rank_needs_only_the_shards_with_its_layers(variant, layout, pointers, tmp_path):
    SAVERS[layout](tiny_models.build(variant), tmp_path / "all")
    whole = open_checkpoint(str(tmp_path / "all"))
    own = whole.layer_tensors(range(1))
    kept = {whole.shards(name)[0] for name in own}
    absent = {whole.shards(name)[0] for name in all_names(whole)} - kept
    absent -= {path.name for path in (tmp_path / "all").glob("m-00001-*")}
    folder = shutil.copytree(tmp_path / "all", tmp_path / "some")
    for shard in absent:
        (folder / shard).write_text(LFS_POINTER) if pointers else (folder / shard).unlink()

    partial = open_checkpoint(str(folder))
    assert (partial.config, all_names(partial)) == (whole.config, all_names(whole))
    partial.fetch(own)
    name = "blk.2.ffn_up.weight"
    assert not partial.is_on_disk(name)
    with pytest.raises(InputError, match=whole.shards(name)[0]):
        partial.fetch([name])
    shutil.copy(tmp_path / "all" / whole.shards(name)[0], folder)
    np.testing.assert_array_equal(values(partial, name, (96, 64)), values(whole, name, (96, 64)))


def test_split_files_that_do_not_fit_together(llama, tmp_path):
    first = SAVERS["parts"](llama, tmp_path)
    _, second, third, *_ = sorted(tmp_path.iterdir())
    shutil.copy(third, second)
    with pytest.raises(InputError, match="is not part 2 of"):
        open_checkpoint(str(first))
    second.unlink()
    renamed = first.rename(tmp_path / "renamed.gguf")
    with pytest.raises(InputError, match="found by their names"):
        open_checkpoint(str(renamed))
    with pytest.raises(InputError, match=f"lacks {first.name}, which holds the metadata"):
        open_checkpoint(str(third))


@pytest.mark.parametrize("layout", SAVERS)
def test_a_cut_off_file_is_refused_at_open_and_at_read(llama, layout, tmp_path):
    model = str(SAVERS[layout](llama, tmp_path))
    checkpoint = open_checkpoint(model)
    stored = checkpoint.matrix("blk.2.ffn_up.weight", 96, 64)
    path, tensor = checkpoint.locate(stored.name)
    path.write_bytes(path.read_bytes()[: tensor.offset + tensor.size - 1])
    with pytest.raises(InputError, match=f"{path.name} is cut off"):
        open_checkpoint(model)
    with pytest.raises(InputError, match=f"{path.name} has changed"):
        stored.read(95, 96)


@pytest.mark.parametrize(
    ("files", "target", "message"),
    [
        ({}, "absent.gguf", "no model file or folder"),
        ({}, "", "holds no safetensors or GGUF"),
        ({"notes.gguf": "some text"}, "notes.gguf", "neither GGUF nor safetensors"),
        ({"m.gguf": LFS_POINTER}, "m.gguf", "git lfs pull"),
        ({"m.gguf": LFS_POINTER}, "", "git lfs pull"),
        ({"a.gguf": "", "b.gguf": ""}, "", "several GGUF models: a.gguf, b.gguf"),
        ({"config.json": "{}", "pytorch_model.bin": ""}, "", "pickled"),
        ({"model.safetensors": ""}, "", "lacks config.json"),
        ({"config.json": "{", "model.safetensors": ""}, "", "not valid JSON"),
    ],
)
def test_what_is_not_a_model_is_explained(files, target, message, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        open_checkpoint(str(tmp_path / target))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"model.layers.0.mlp.up_proj.bias": "x"}, "not supported.*layers.0.mlp.up_proj.bias"),
        ({"model.layers.3.mlp.up_proj.weight": "x"}, "not supported.*layers.3"),
        ({"model.norm.weight": "../other.safetensors"}, "files in the model's folder"),
    ],
)
def test_an_index_with_strange_entries_is_refused(llama, entry, message, tmp_path):
    path = SAVERS["shards"](llama, tmp_path) / "model.safetensors.index.json"
    shards = json.loads(path.read_text())["weight_map"]
    shards["model.layers.0.self_attn.rotary_emb.inv_freq"] = "x"  # harmless
    path.write_text(json.dumps({"weight_map": shards}))
    open_checkpoint(str(tmp_path))
    path.write_text(json.dumps({"weight_map": shards | entry}))
    with pytest.raises(InputError, match=message):
        open_checkpoint(str(tmp_path))


def test_a_wrong_shape_type_or_tensor_is_refused_by_name(llama, tmp_path):
    checkpoint = open_checkpoint(str(SAVERS["gguf"](llama, tmp_path)))
    with pytest.raises(InputError, match=r"\[96, 64\], but the config implies \[64, 96\]"):
        checkpoint.matrix("blk.0.ffn_up.weight", 64, 96)
    doubles = SAVERS["safetensors"](tiny_models.build("llama").double(), tmp_path / "doubles")
    with pytest.raises(InputError, match="as F64"):
        open_checkpoint(str(doubles)).matrix("blk.0.ffn_up.weight", 96, 64)
    biased = SAVERS["gguf"](tiny_models.build("llama", mlp_bias=True), tmp_path)
    with pytest.raises(InputError, match=r"not supported.*blk.0.ffn_gate.bias"):
        open_checkpoint(str(biased))


def test_a_local_model_imports_no_heavy_library(llama, tmp_path):
    script = (
        "import sys, pipeline.model.manifest, pipeline.model.checkpoint as c\n"
        "c.open_checkpoint(sys.argv[1]).vector('output_norm.weight', 64)\n"
        "assert not {'torch', 'transformers', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, SAVERS["gguf"](llama, tmp_path)], check=True)


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_output_matrix_is_used_although_the_config_ties_it(tmp_path, differs):
    folder = shutil.copytree(saved("llama3"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    output = tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    output[7] += differs
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    ours, theirs = Model(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    np.testing.assert_allclose(ours.logits(), reference_logits(theirs), atol=5e-4)
    assert (ours.shards[0].weight_bytes > Model(saved("llama3")).shards[0].weight_bytes) == differs
    assert model_hash(open_checkpoint(str(folder))) == model_hash(
        open_checkpoint(str(saved("llama3")))
    )
