"""Files of the plain MoE families that today's transformers and converter do not write."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import save_file

from pipeline.errors import InputError
from tests import gguf_pins, tiny_models
from tests.in_process import Model, built, expected, reference_logits, saved


def assert_logits(path, wanted):
    np.testing.assert_allclose(Model(path).logits(), wanted, atol=5e-4)


def edited(variant, folder, **changes):
    """A copy of the saved model. A change of None removes the key."""
    shutil.copytree(saved(variant), folder / "copy")
    path = folder / "copy" / "config.json"
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))
    return path.parent


@pytest.mark.parametrize(
    "variant", ["mixtral", "qwen2-moe", "qwen3-moe", "qwen3-vl-moe", "granite-moe-shared"]
)
def test_experts_fused_as_transformers_holds_them(variant, tmp_path):
    folder, weights = edited(variant, tmp_path), tiny_models.weights(built(variant))
    assert any(name.endswith("experts.gate_up_proj") for name in weights)
    save_file(weights, folder / "model.safetensors")
    assert_logits(folder, expected(variant))


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("mixtral", {"rope_parameters": None, "head_dim": None, "rms_norm_eps": None}),
        ("qwen2-moe", {"layer_types": None, "qkv_bias": None}),
        ("qwen3-moe", {"num_local_experts": None, "num_experts": 6, "mlp_only_layers": None}),
        ("deepseek-v3", {"model_type": "kimi_k2"}),
        ("glm4-moe", {"rope_parameters": None, "rope_theta": 10000, "partial_rotary_factor": 0.5}),
        ("glm4-moe-lite", {"mlp_layer_types": None, "partial_rotary_factor": 1.0}),
    ],
)
def test_configs_with_the_hubs_older_keys(variant, changes, tmp_path):
    assert_logits(edited(variant, tmp_path, **changes), expected(variant))


def test_qwen3_moe_with_a_window_and_weights_that_are_not_normalised(tmp_path):
    changes = {"use_sliding_window": True, "sliding_window": 9, "norm_topk_prob": False}
    wanted = reference_logits(tiny_models.build("qwen3-moe", **changes))
    assert_logits(edited("qwen3-moe", tmp_path, **changes), wanted)


@pytest.mark.parametrize("variant", ["qwen2-moe", "qwen3-moe"])
def test_dense_layers_among_the_experts(variant, tmp_path):
    model = tiny_models.build(
        variant, num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3]
    )
    assert [hasattr(layer.mlp, "experts") for layer in model.model.layers] == [0, 1, 0, 0]
    assert_logits(tiny_models.save_safetensors(model, tmp_path), reference_logits(model))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"topk_method": "group_limited_greedy"}, "groups"), ({"norm_topk_prob": True}, "normalised")],
)
def test_deepseek_v2s_other_routings_are_refused(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        Model(edited("deepseek-v2-lite", tmp_path, **changes))


def test_an_early_gguf_of_the_full_deepseek_v2_is_known_by_its_shape(tmp_path):
    def enlarge(metadata, tensors):
        del metadata["expert_group_count"]
        metadata.update(expert_count=160, embedding_length=5120)

    model = built("deepseek-v2-lite")
    with pytest.raises(InputError, match="choice of groups"):
        Model(gguf_pins.save("deepseek-v2-lite", model, tmp_path / "m.gguf", change=enlarge))


def test_qwen3_vls_experts_are_refused_if_their_shape_does_not_show_their_order(tmp_path):
    model = tiny_models.build("qwen3-vl-moe", moe_intermediate_size=32)
    with pytest.raises(InputError, match="is square"):
        Model(tiny_models.save_safetensors(model, tmp_path))


def test_a_mixtral_gguf_with_a_tensor_for_each_expert(tmp_path):
    def unstack(metadata, tensors):
        for name in [name for name in tensors if "_exps" in name]:
            for number, matrix in enumerate(tensors.pop(name)):
                tensors[name.replace("_exps", f".{number}")] = matrix

    path = gguf_pins.save("mixtral", built("mixtral"), tmp_path / "m.gguf", change=unstack)
    assert_logits(path, expected("mixtral", "gguf"))


def test_a_qwen_gguf_that_does_not_state_its_experts_width(tmp_path):
    def unstate(metadata, tensors):
        del metadata["expert_feed_forward_length"]

    path = gguf_pins.save("qwen2-moe", built("qwen2-moe"), tmp_path / "m.gguf", change=unstate)
    assert_logits(path, expected("qwen2-moe", "gguf"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 7}, "7 of 6 experts"),
        ({"num_experts": 2**30}, "The limits are"),
        ({"num_experts": 5}, "experts.5"),
        ({"mlp_only_layers": 3}, "a list of layer numbers"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused(changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        Model(edited("qwen2-moe", tmp_path, **changes))
