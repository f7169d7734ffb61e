"""What fuzzing has found. scripts/sanitize runs the fuzzer itself."""

import json
import shutil

import pytest

from pipeline import InputError, WireError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.config.plain import from_plain, to_plain
from tests.in_process import saved


def test_a_rope_theta_of_one_is_refused(tmp_path):
    shutil.copytree(saved("gpt-oss"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="rope is impossible: its theta"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("variant", "part", "field", "value", "cause"),
    [
        ("gemma3", "mlp", "activation", "gelu", "unknown activation 'gelu'"),
        ("gpt-oss", "mlp", "activation", "", "unknown activation ''"),
        ("gpt-oss", "mlp", "scoring", "SOFTMAX", "unknown scoring"),
        ("gpt-oss", "rope", "scaling", "yar", "unknown scaling 'yar'"),
        ("gpt-oss", "rope", "beta_slow", 0, "its beta_slow is 0"),
        ("gpt-oss", "rope", "original_context", 0, "its original context is 0"),
    ],
)
def test_a_listed_config_is_checked_as_a_files_is(variant, part, field, value, cause):
    plain = to_plain(open_checkpoint(str(saved(variant))).config)
    mixer, mlp = plain["blocks"][0]
    {"mlp": mlp, "rope": mixer["rope"]}[part][field] = value
    with pytest.raises(WireError, match=cause):
        from_plain(plain)
