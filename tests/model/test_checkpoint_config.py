import copy
import json

import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.config.attention import RopeConfig
from pipeline.model.families import find_reader
from pipeline.model.files.gguf_config import GgufKeys
from pipeline.model.files.reader import Gguf
from pipeline.model.files.safetensors_model import text_model
from tests import tiny_models
from tests.in_process import saved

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


def read_json(values):
    reader, keys = text_model(values, "model")
    return reader.config(keys)


def from_json(family="llama", **values):
    return read_json(JSON | {"model_type": family} | values)


def from_gguf(values, family="llama"):
    metadata = {f"{family}.{key}": value for key, value in (GGUF | values).items()}
    keys = GgufKeys(metadata, "model", f"{family}.", embedding_rows=300)
    return find_reader(Gguf, family, keys).config(keys)


def rope_of(config):
    return config.blocks[-1].mixer.rope


def windows_of(config):
    return tuple(block.mixer.window for block in config.blocks)


def reference(family, **values):
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(JSON | values))


@pytest.mark.parametrize(
    "variant", ["llama-bias", "llama-linear", "qwen2-yarn", "qwen3", "granite"]
)
def test_both_formats_give_one_config(variant):
    configs = {open_checkpoint(str(saved(variant, form))).config for form in ("sharded", "gguf")}
    assert len(configs) == 1


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "phi3", "granite"])
def test_absent_keys_take_transformers_defaults(family):
    ours, theirs = from_json(family), reference(family)
    assert rope_of(ours) == RopeConfig(theirs.rope_parameters["rope_theta"])
    assert ours.blocks[0].mixer.kv_heads == theirs.num_key_value_heads
    assert ours.blocks[0].mixer.head_dim == getattr(theirs, "head_dim", 16)
    assert (ours.context, ours.norm_eps) == (theirs.max_position_embeddings, theirs.rms_norm_eps)
    assert set(windows_of(ours)) == {getattr(theirs, "sliding_window", None) or 0}


GEMMA_27B = {"num_hidden_layers": 62, "hidden_size": 5376, "num_attention_heads": 32}


@pytest.mark.parametrize(
    "text",
    [
        {},
        {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
        {"sliding_window_pattern": 3, "rope_local_base_freq": 500, "rope_theta": 7e5},
    ],
)
def test_gemmas_sparse_older_configs_mean_what_transformers_makes_of_them(text):
    text = text | {"model_type": "gemma3_text"}
    full = transformers.AutoConfig.for_model(**copy.deepcopy(text)).to_dict()
    assert "rope_theta" not in full
    assert read_json({"model_type": "gemma3", "text_config": text}) == read_json(full)


def test_a_gguf_of_gemma_27b_gets_the_scale_that_its_config_states():
    stated = from_json("gemma3_text", **GEMMA_27B, head_dim=128, query_pre_attn_scalar=168)
    sizes = {"block_count": 62, "embedding_length": 5376, "attention.key_length": 128}
    assert from_gguf(sizes, "gemma3").blocks[0].mixer.scale == stated.blocks[0].mixer.scale


def test_old_and_new_rope_keys_mean_the_same():
    old = from_json(rope_theta=5e5, rope_scaling={"type": "linear", "factor": 2})
    new = from_json(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5})
    assert old == new
    assert (rope_of(new), new.context) == (RopeConfig(5e5, "linear", 2.0), 4096)
    assert from_gguf({"rope.freq_base": 5e5, "rope.scale_linear": 2.0}) == new


@pytest.mark.parametrize(
    "extra", [{}, {"attention_factor": 1.5}, {"mscale": 0.7, "mscale_all_dim": 1.2}, {"mscale": 2}]
)
def test_yarns_attention_factor_is_transformers(extra):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, **extra}
    config = from_json("qwen2", rope_scaling=scaling)
    _, expected = ROPE_INIT_FUNCTIONS["yarn"](reference("qwen2", rope_scaling=scaling))
    assert rope_of(config).attention_factor == pytest.approx(expected, rel=1e-12)
    assert config.context == 131072


@pytest.mark.parametrize(
    ("stated", "scale"),
    [
        ({"attn_factor": 0.8782488562869419}, 1.0),  # DeepSeek-R1-0528-Qwen3-8B, as vLLM runs it
        ({"attn_factor": 1.0, "extrapolation_factor": 1.0}, 1.1386294),
        ({"attention_factor": 1.0}, 1.0),
        ({"attention_factor": 1.3}, 1.3),
    ],
)
def test_yarn_scales_alike_from_both_formats(stated, scale):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    names = {"extrapolation_factor": "yarn_ext_factor"}
    converted = {"type": "yarn", "factor": 4.0}
    converted |= {names.get(key, "yarn_attn_factor"): value for key, value in stated.items()}
    for config in (
        from_json("qwen3", rope_scaling=scaling | stated),
        from_gguf({f"rope.scaling.{key}": value for key, value in converted.items()}, "qwen3"),
    ):
        assert rope_of(config).attention_factor == pytest.approx(scale, rel=1e-7)


MISTRAL_7B = {
    "block_count": 32,
    "embedding_length": 4096,
    "feed_forward_length": 14336,
    "attention.head_count_kv": 8,
    "context_length": 32768,
    "rope.freq_base": 1e4,
}
PHI3_MINI = {"block_count": 32, "embedding_length": 3072, "context_length": 4096}


@pytest.mark.parametrize(
    ("family", "values", "window"),
    [
        ("llama", MISTRAL_7B, 4096),
        ("llama", MISTRAL_7B | {"rope.freq_base": 1e6}, 0),  # v0.2 and v0.3
        ("llama", MISTRAL_7B | {"rope.freq_base": 5e5}, 0),  # Llama 3
        ("llama", MISTRAL_7B | {"attention.sliding_window": 0}, 0),
        ("phi3", PHI3_MINI, 2047),
        ("phi3", PHI3_MINI | {"context_length": 131072}, 0),
    ],
)
def test_a_released_models_shape_gives_the_window_that_its_gguf_lacks(family, values, window):
    assert set(windows_of(from_gguf(values, family))) == {window}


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
    assert (windows_of(config), rope_of(config).beta_fast, rope_of(config).truncate) == (
        (0, 9, 9),
        16,
        False,
    )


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
    assert windows_of(from_json(family, **{"sliding_window": 7} | values)) == windows


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'. Supported: .*llama, "),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 30.0}, "soft-capping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"text_config": {"model_type": "gpt2"}}, "unsupported architecture 'gpt2'"),
        ({"head_dim": 2**30}, "impossible attention"),
        ({"mlp_bias": True}, "MLP biases"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial rotary"),
        ({"quantization_config": {"quant_method": "exl2"}}, "quantization_config .exl2"),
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
        ({"logit_scale": 8.0}, "scaled activations"),
        ({"final_logit_softcapping": 30.0}, "soft-capping"),
        ({"hadamard.version": 1}, "Hadamard"),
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
