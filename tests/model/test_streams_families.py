"""What the conformance test leaves out of the families with several residual streams."""

import json
import math
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline import Ring
from pipeline.batch import Batch, Commit, Fork, Span
from pipeline.errors import InputError, WireError
from pipeline.model.check import check
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.config.plain import from_plain, to_plain
from pipeline.model.files.safetensors_model import text_model
from tests import tiny_models
from tests.in_process import TOKENS, Model, built, expected, reference_logits, saved
from tests.layer_dumps import dump, load

variants = pytest.mark.parametrize("variant", ["deepseek-v4", "glm5-next", "qwen4"])
_SPARSE, _DENSE = "compressed_sparse_attention", "heavily_compressed_attention"


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=5e-4)


def changed(variant, folder, config=None, tensors=None):
    """A copy of the saved model, after these functions have edited its text config and tensors."""
    shutil.copytree(saved(variant), folder, dirs_exist_ok=True)
    values, weights = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    values.get("text_config", values).update(config or {})
    (folder / "config.json").write_text(json.dumps(values))
    weights = {name: one.clone() for name, one in weights.items()}
    if tensors:
        tensors(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("deepseek-v4", {"compress_rates": {_SPARSE: 2, _DENSE: 7}, "hc_mult": 3, "o_groups": 1}),
        (
            "glm5-next",
            {
                "linear_attn_config": {
                    "num_heads": 2,
                    "head_dim": 24,
                    "gate_lower_bound": None,
                    "safe_gate": False,
                }
            },
        ),
        (
            "glm5-next",
            {
                "layer_types": ["indexed_attention"] * 3,
                "indexer_types": ["full", "shared", "full"],
                "index_kpool": 2,
            },
        ),
        (
            "qwen4",
            {
                "output_gate_type": None,
                "ngram_size": 4,
                "ple_embed_dim": 36,
                "seed": 7,
                "ple_layer_ids": [1],
            },
        ),
    ],
)
def test_other_shapes_as_transformers_saves_them(variant, changes, tmp_path):
    model, tokens = tiny_models.build(variant, **changes), list(TOKENS)
    tokens[5] = tokens[62] = tokens[64] = tokens[65] = tiny_models.EOS_ID  # which ends an n-gram
    model.save_pretrained(tmp_path)
    assert_close(Model(tmp_path).logits(tokens, chunk=21), reference_logits(model, tokens))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "key"),
    [("deepseek-v4", "index_topk"), ("glm5-next", "index_topk"), ("qwen4", "indexer_budget")],
)
def test_the_tiny_indexers_do_drop_positions(variant, key, tmp_path):
    differences = abs(Model(changed(variant, tmp_path, {key: 200})).logits() - expected(variant))
    assert differences[:51].max() < 5e-4 < 0.1 < differences[51:].max()


@variants
@pytest.mark.slow_unless(variant=["qwen4"])
def test_forks_and_dumps_go_on_from_inside_an_entry(variant):
    """Past the first page of entries, which a fork shares and must not write to."""
    tokens, other = (TOKENS * 2)[:290], TOKENS[::-1][:20]
    model, target = Model(saved(variant)), Model(saved(variant), [1, 2])
    wanted = model.run((9, 0, tokens))

    def run(sequence, start, ids, **changes):
        batch = Batch(0, (Span(sequence, start, len(ids), len(ids)),), ids=tuple(ids), **changes)
        return model.ends.logits(model.forward(batch, model.ends.embed(ids)))

    run(0, 0, tokens[:270], commits=(Commit(0, 253),))
    forked = run(1, 258, other, forks=(Fork(0, 1, 258),))
    np.testing.assert_array_equal(forked, model.run((8, 0, tokens[:258] + other))[258:])
    np.testing.assert_array_equal(run(0, 270, tokens[270:]), wanted[270:])
    run(0, 255, tokens[255:257], commits=(Commit(0, 257),))
    dumps = dump(model.shards[0], 0)
    assert {load(shard, 5, dumps) for shard in target.shards} == {257}
    np.testing.assert_array_equal(target.run((5, 257, tokens[257:])), wanted[257:])


@variants
@pytest.mark.slow
def test_a_session_goes_on_in_a_ring_with_a_group(variant, tmp_path):
    sampled = {"temp": 1, "seed": 3, "max_tokens": 20, "ignore_eos": True}
    files, replies = [tmp_path / "alone", tmp_path / "ring"], []
    for file, options in zip(files, [{}, {"local": 3, "tensor_parallel": 2}], strict=True):
        with Ring(saved(variant), threads=1, draft="none", chunk_size=32, **options) as ring:
            chat, restored = ring.conversation(), ring.conversation()
            first = chat.generate(TOKENS[:121], **sampled)
            chat.save(file)
            restored.restore(files[0])
            replies.append(restored.generate([*TOKENS[:121], *first.tokens, 5], **sampled))
    assert files[0].read_bytes() == files[1].read_bytes()
    assert replies[1].cached_tokens > 121
    assert replies[0].logprobs == replies[1].logprobs


def test_deepseek_v4_in_fp8_with_fp4_experts(tmp_path):
    values = {}

    def quantise(tensors):
        random = torch.Generator().manual_seed(0)
        for name in [name for name in tensors if name.endswith(("w1.weight", "wq_b.weight"))]:
            (rows, columns), scale = tensors[name].shape, name.replace("weight", "scale")
            if ".experts." in name:
                codes = torch.randint(16, (rows, columns), generator=random, dtype=torch.uint8)
                powers, repeats = (rows, columns // 32), (1, 32)
                plain = torch.tensor(gguf.quants.MXFP4.kvalues)[codes.long()] / 2
                tensors[name] = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)
            else:
                powers, repeats = (-(-rows // 128), 1), (128, 128)
                plain = tensors[name] = (16 * tensors[name]).to(torch.float8_e4m3fn)
            exponents = torch.randint(121, 124, powers, generator=random, dtype=torch.uint8)
            tensors[scale] = exponents.view(torch.float8_e8m0fnu)
            factors = torch.kron(torch.exp2(exponents - 127.0), torch.ones(repeats))
            values[name] = (plain.float() * factors[:rows, :columns]).numpy()

    scheme = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    folder = changed(
        "deepseek-v4", tmp_path, {"quantization_config": scheme, "expert_dtype": "fp4"}, quantise
    )
    checkpoint = open_checkpoint(str(folder))
    assert check(str(folder)).stored_type("blk.0.ffn_gate_exps.weight") == "MXFP4"
    for ours, theirs in [
        ("ffn_gate_exps", "ffn.experts.0.w1"),
        ("indexer.attn_q_b", "attn.indexer.wq_b"),
    ]:
        wanted = values[f"layers.1.{theirs}.weight"]
        np.testing.assert_array_equal(
            checkpoint.tensor(f"blk.1.{ours}.weight").read_floats(0, len(wanted)), wanted
        )
    assert np.isfinite(Model(folder).logits(TOKENS[:9])).all()


def test_an_ngram_table_in_fp8_has_one_scale_for_all_its_parts(tmp_path):
    def quantise(tensors):
        for name in [name for name in tensors if ".shard_" in name]:
            tensors[name] = (4 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[name.partition("shard_")[0] + "weight_scale"] = torch.tensor([0.25])

    folder = changed("qwen4", tmp_path, {"quantization_config": {"quant_method": "fp8"}}, quantise)
    table = open_checkpoint(str(folder)).floats("ngram_embd")
    [plain] = (
        one
        for name, one in tiny_models.weights(built("qwen4")).items()
        if "ngram_embedding" in name
    )
    np.testing.assert_array_equal(
        table, ((4 * plain).to(torch.float8_e4m3fn).float() / 4)[: len(table)]
    )


@pytest.mark.parametrize(
    ("variant", "config", "message"),
    [
        ("qwen4", {"seed": 5}, "layer_multipliers .* is not what config.json implies"),
        ("qwen4", {"ple_layer_ids": [2]}, "in a layer that has no delta net"),
        ("qwen4", {"ple_layer_ids": [1, 3]}, "in more than one layer"),
        ("qwen4", {"indexer_budget": 49}, "must be a multiple of 4"),
        ("glm5-next", {"index_kpool_always_select_tail": False}, "may leave out the latest"),
        ("glm5-next", {"indexer_types": ["full", "shared", "full"]}, "has no indexer, and follows"),
        ("glm5-next", {"hc_mult": 9}, "hc_mult is 9"),
        ("deepseek-v4", {"compress_ratios": [0, 2, 128]}, "other than by 4 or by 128"),
        ("deepseek-v4", {"o_groups": 3}, "do not fit each other in layer 0"),
    ],
)
def test_what_would_give_wrong_text_is_refused(variant, config, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Model(changed(variant, tmp_path, config))


def test_a_route_to_an_expert_that_is_not_there_is_refused(tmp_path):
    folder = changed(
        "deepseek-v4", tmp_path, None, lambda all: all["layers.0.ffn.gate.tid2eid"].add_(1)
    )
    with pytest.raises(InputError, match="Layer 0 routes to an expert that it lacks"):
        Model(folder)


@variants
def test_another_ranks_config_must_agree_on_its_streams(variant):
    config = open_checkpoint(str(saved(variant))).config
    plain = to_plain(config)
    assert from_plain(json.loads(json.dumps(plain))) == config
    plain["model"]["streams"] = 3
    with pytest.raises(WireError, match="its residual streams"):
        from_plain(plain)


# The keys that bear on the shape, from each model's published config.json.
V4_FLASH = {
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "vocab_size": 129280,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "num_hash_layers": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1048576,
    "rope_theta": 10000,
    "rms_norm_eps": 1e-6,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
}
GLM_FLASH = {
    "model_type": "glm5_next_text",
    "hidden_size": 4096,
    "num_hidden_layers": 45,
    "vocab_size": 154880,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "head_dim": 0,
    "qk_rope_head_dim": 0,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 256,
    "v_head_dim": 256,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "index_topk": 2048,
    "index_kpool": 4,
    "index_kpool_always_select_tail": True,
    "index_kpool_compress": True,
    "mhc": True,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 288,
    "num_experts_per_tok": 8,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "indexer_types": ["full"] * 45,
    "layer_types": (["linear_attention"] * 3 + ["deepseek_sparse_attention"]) * 11
    + ["linear_attention"],
    "linear_attn_config": {"num_heads": 64, "head_dim": 128, "gate_lower_bound": -5.0},
}
QWEN_FLASH = {
    "model_type": "qwen4_exp_text",
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "vocab_size": 248320,
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "eos_token_id": 248044,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "output_gate_type": "sigmoid",
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 2560,
    "split_ngram_parts": 128,
    "max_position_embeddings": 262144,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 12,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
}


@pytest.mark.parametrize(
    ("values", "billions"), [(V4_FLASH, 284), (GLM_FLASH, 313), (QWEN_FLASH, 177)]
)
def test_the_published_configs_load(values, billions):
    reader, keys = text_model(values, "config.json")
    config = reader.config(keys)
    shapes = config.end_tensors()
    for layer in range(config.layers):
        shapes |= config.layer_tensors(layer)
    assert round(sum(map(math.prod, shapes.values())) / 1e9) == billions
    assert from_plain(to_plain(config)) == config
