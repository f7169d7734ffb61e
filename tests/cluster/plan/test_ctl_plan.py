"""pipeline-ctl plan, for machines in a file."""

import json
import re

import pytest

from cli.ctl import make_parser
from cli.plan import read_machines
from pipeline.errors import InputError
from tests.in_process import saved
from tests.processes import ROOT

# Version 1 of the format, which every later release must read.
MACHINES = """version = 1
link = "1gbit,0.1ms"

[[machine]]
name = "[bold]desk"
memory = "8GiB"
memory_rate = "1MB/s"
gops = 0.01

[[machine]]
name = "laptop"
memory = "4GiB"
memory_rate = "2MB/s"
disk_rate = "1GB/s"
layer_us = 40
host = "one"

[[machine]]
name = "far"
memory = "2GiB"
memory_rate = "1MB"
link = "1mbit,900ms"

[[path]]
from = "laptop"
to = "far"
link = "2mbit,800ms"
"""


@pytest.fixture
def plan(tiny, tmp_path, capsys):
    def run(*flags, text=MACHINES):
        (path := tmp_path / "machines.toml").write_bytes(text.encode())
        parsed = make_parser().parse_args(["plan", "-m", tiny, "--machines", str(path), *flags])
        parsed.command(parsed)
        return capsys.readouterr().out

    return run


def test_the_plan_as_json_and_as_text(plan):
    named, chosen = (json.loads(plan("--json", *more)) for more in ([], ["--optimize", "latency"]))
    assert [rank["layers"] for rank in named["ranks"]] == [[[0, 1]], [[1, 6]], [[6, 7]]]
    assert named["ranks"][1]["link"] == {"bytes_per_s": 250e3, "delay_s": 0.8}
    assert "without far" in named["notes"][0]
    assert not named["left_out"]
    assert chosen["left_out"] == ["far"]
    assert chosen["decode_tokens_per_s"] > 2 * named["decode_tokens_per_s"]
    assert re.search(r"0  \[bold\]desk +2: 0-1.*Predicted", plan("--layer-split", "2/2/3"), re.S)
    assert json.loads(plan("--json", "-lw", "1", "--layer-split", "2/2/3"))["laps"] == 2


def test_the_file_may_come_from_windows_or_from_describe(plan):
    expected = plan("--json")
    assert plan("--json", text="\ufeff" + MACHINES.replace("\n", "\r\n")) == expected
    assert plan("--json", text=plan("--describe")) == expected


def test_the_manuals_example_is_read(tmp_path):
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/speed.md").read_text(), re.S)[1]
    (tmp_path / "file").write_text(example)
    assert len(read_machines(str(tmp_path / "file"))[0]) == example.count("[[machine]]")


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (MACHINES, "", "lacks machine"),
        (MACHINES, "[machine]\nname = 'a'", "double brackets"),
        (MACHINES, '{"machine": [1]}', "machine 1 of .* is not a table"),
        ("version = 1", "version = 2", "this release reads 1"),
        ("gops = 0.01", "gops = ", "neither TOML nor JSON.*line 8"),
        ("gops = 0.01", "gops = nan", "machine 1 of .*gops: nan is not a number"),
        ('memory = "4GiB"', 'memroy = "4GiB"', "machine 2 of .*'memroy'; try memory"),
        ('memory = "4GiB"', "", "machine 2 of .* lacks memory"),
        ('"2GiB"', '"lots"', "'lots' is not a size"),
        ('name = "far"', 'name = "laptop"', "two machines named laptop"),
        ('name = "far"', 'name = "\\u001b[2J"', "is not a name"),
        ('to = "far"', 'to = "near"', "path 1 of .* does not join"),
        ("1mbit,900ms", "fast", "not a rate and a delay"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(plan, old, new, problem):
    with pytest.raises(InputError, match=problem):
        plan(text=MACHINES.replace(old, new))


def test_an_illegal_split_is_refused_as_a_start_refuses_it(plan):
    with pytest.raises(InputError, match="The nearest --layer-split is"):
        plan("-m", str(saved("gemma4-e")), "--layer-split", "2/2/3")


def test_flags_that_describe_machines_conflict_with_the_file(plan):
    with pytest.raises(InputError, match="--machines conflicts with --max-memory"):
        plan("--max-memory", "1GiB")
