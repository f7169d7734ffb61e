import copy
import json
from dataclasses import replace

import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipeline.errors import InputError
from pipeline.model.architectures import ARCHITECTURES
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.config import RopeConfig
from pipeline.model.files.gguf_config import config_from_gguf
from pipeline.model.files.transformers_config import config_from_json
from tests import tiny_models

JSON = {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "intermediate_size": 96,
    "num_attention_heads": 32,
    "vocab_size": 300,
}
GGUF = {
    "block_count": 4,
    "embedding_length": 512,
    "feed_forward_length": 96,
    "attention.head_count": 32,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "context_length": 2048,
}


def from_json(family="llama", **values):
    return config_from_json(JSON | values, ARCHITECTURES[family], "model")


def from_gguf(values):
    metadata = {f"llama.{key}": value for key, value in (GGUF | values).items()}
    return config_from_gguf(metadata, ARCHITECTURES["llama"], "model", 300)


def reference(family, **values):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(JSON | values))


@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_both_formats_give_one_config_but_for_what_the_converter_drops(variant, tmp_path):
    model = tiny_models.build(variant)
    expected = open_checkpoint(str(tiny_models.save_safetensors(model, tmp_path))).config
    plain_rope = RopeConfig(expected.rope.theta)
    changes = {
        "mistral": {"architecture": "llama", "windows": (0, 0, 0)},
        "llama-dynamic": {"rope": plain_rope, "context": 512},
        "llama3": {"rope": plain_rope},  # rope_freqs.weight stands in for the scaling
    }
    path = tiny_models.save_gguf(model, tmp_path / "m.gguf", keep_window=False)
    assert open_checkpoint(str(path)).config == replace(expected, **changes.get(variant, {}))


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_absent_keys_take_transformers_defaults(family):
    ours, theirs = from_json(family), reference(family)
    assert ours.rope == RopeConfig(theirs.rope_parameters["rope_theta"])
    assert ours.kv_heads == theirs.num_key_value_heads
    assert ours.head_dim == getattr(theirs, "head_dim", 16)
    assert (ours.context, ours.norm_eps) == (theirs.max_position_embeddings, theirs.rms_norm_eps)
    assert set(ours.windows) == {getattr(theirs, "sliding_window", None) or 0}


def test_old_and_new_rope_keys_mean_the_same():
    old = from_json(rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2})
    new = from_json(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    assert old == new
    assert (new.rope, new.context) == (RopeConfig(5e5, "linear", 2.0), 4096)
    assert from_gguf({"rope.freq_base": 5e5, "rope.scale_linear": 2.0}) == new


@pytest.mark.parametrize(
    "extra", [{}, {"attention_factor": 1.5}, {"mscale": 0.7, "mscale_all_dim": 1.2}, {"mscale": 2}]
)
def test_yarns_attention_factor_is_transformers(extra):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, **extra}
    config = from_json("qwen2", rope_scaling=scaling)
    _, expected = ROPE_INIT_FUNCTIONS["yarn"](reference("qwen2", rope_scaling=scaling))
    assert config.rope.attention_factor == pytest.approx(expected, rel=1e-12)
    assert config.context == 131072


def test_windows_and_yarns_options_survive_gguf(tmp_path):
    rope = tiny_models.VARIANTS["qwen2-yarn"]["rope_parameters"]
    model = tiny_models.build(
        "qwen3",
        rope_parameters=rope | {"attention_factor": 1.3, "beta_fast": 16.0, "truncate": False},
        use_sliding_window=True,
        sliding_window=9,
        max_window_layers=1,
    )
    config = open_checkpoint(str(tiny_models.save_gguf(model, tmp_path / "m.gguf"))).config
    assert config == open_checkpoint(str(tiny_models.save_safetensors(model, tmp_path))).config
    assert (config.windows, config.rope.beta_fast, config.rope.truncate) == ((0, 9, 9), 16, False)


@pytest.mark.parametrize(
    ("family", "values", "windows"),
    [
        ("llama", {}, (0, 0, 0, 0)),
        ("mistral", {}, (7, 7, 7, 7)),
        ("mistral", {"sliding_window": None}, (0, 0, 0, 0)),
        ("qwen2", {"max_window_layers": 2}, (0, 0, 0, 0)),
        ("qwen2", {"max_window_layers": 2, "use_sliding_window": True}, (0, 0, 7, 7)),
        (
            "qwen3",
            {
                "layer_types": ["sliding_attention", "full_attention"] * 2,
                "use_sliding_window": True,
            },
            (7, 0, 7, 0),
        ),
    ],
)
def test_windows(family, values, windows):
    assert from_json(family, **{"sliding_window": 7} | values).windows == windows


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'. Supported: llama, "),
        ({"mlp_bias": True}, "MLP biases"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial rotary"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config .awq"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"num_key_value_heads": 5}, "impossible attention"),
    ],
)
def test_a_config_that_would_give_wrong_text_is_refused(values, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(JSON | {"model_type": "llama"} | values))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(InputError, match=message):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"expert_count": 8}, "mixture of experts"),
        ({"rope.dimension_count": 8}, "partial rotary"),
        ({"rope.scaling.type": "longrope"}, "longrope"),
        ({"attention.causal": False}, "bidirectional"),
        ({"attention.head_count_kv": [8, 4, 8, 4]}, "head_count_kv is .8, 4"),
        ({"block_count": None}, "llama.block_count is missing"),
    ],
)
def test_metadata_that_would_give_wrong_text_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        from_gguf(values)
