"""pipeline-bench experts, on a tiny model."""

import json

import pytest

from cli.bench import make_parser
from pipeline import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.manifest import model_hash
from tests.in_process import saved

SHORT = ("-t", 1, "--prompt-tokens", 40, "-n", 4, "--runs", 2)


def bench(*words):
    flags = make_parser().parse_args(["experts", *map(str, words)])
    flags.command(flags)


@pytest.mark.slow
def test_the_sweep_counts_what_it_reads_and_draws_it(capsys, tmp_path):
    sweep = "--expert-slots", "2,18", "--chunk-kb", "8,4", "--io-threads", "2,1"
    model, plot = saved("granite-moe", "gguf"), tmp_path / "experts.svg"
    bench("-m", model, *SHORT, *sweep, "--expert-prefetch", "off", "--json", "--plot", plot)
    report = json.loads(capsys.readouterr().out)
    rows = {row["setting"]["varies"]: row for row in report["rows"]}
    assert list(rows) == ["base", "resident", "whole reads", "slots", "chunk", "threads"]
    assert report["identical"]
    decode, expert = rows["base"]["decode"], 3 * 32 * 64 * 4
    assert decode["bytes_per_token"] == pytest.approx((1 - decode["hit_rate"]) * 3 * 3 * expert)
    assert decode["hit_rate"] < rows["slots"]["decode"]["hit_rate"]
    assert rows["resident"]["decode"]["bytes_per_token"] == 0
    assert report["memory"]["slot_bytes"] == 2 * report["expert_bytes"]
    assert report["provenance"]["model_hash"] == model_hash(open_checkpoint(str(model)))
    assert "18 slots" in plot.read_text()


@pytest.mark.parametrize(
    ("variant", "words", "cause"),
    [
        ("llama", (), "has no routed experts"),
        ("granite-moe", ("--expert-slots", "4,0"), "--expert-slots: '0'"),
        ("granite-moe", ("--expert-slots", 4, "--expert-cache", "1MiB"), "conflict"),
        ("granite-moe", ("--expert-cache", "1KiB"), "cannot hold one expert"),
        ("granite-moe", ("-c", 43), "44 tokens do not fit"),
        ("granite-moe", ("--plot", "plot.txt"), "does not end in"),
        ("granite-moe", ("-f", "/dev/null"), "44 are needed"),
    ],
)
def test_bad_input_is_refused(variant, words, cause):
    with pytest.raises(InputError, match=cause):
        bench("-m", saved(variant, "gguf"), *SHORT, *words)
