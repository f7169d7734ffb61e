import json
import subprocess
import sys

import pytest
from rich.console import Console

from pipeline.bench.params import ServeParams
from pipeline.bench.serve import Answer, growth, measure_server, outcome
from tests.processes import PATIENCE, ROOT

# pipeline-run, with a head that keeps 16 MiB of a request, five times a second at the most.
LEAKING = """
import time
from cli.run import main
from pipeline.engine.core import EngineCore

submit, kept = EngineCore.submit, {}

def leaking(*arguments):
    if (moment := int(5 * time.monotonic())) not in kept:
        kept[moment] = b"x" * (16 << 20)
    return submit(*arguments)

EngineCore.submit = leaking
main()
"""
SOLO = Answer("a 🎉 b", "length", {"completion_tokens": 6})


@pytest.mark.parametrize(
    ("answer", "gave_up", "expected"),
    [
        (SOLO, False, "equal"),
        (SOLO, True, "equal"),
        (Answer("a 🎉 c", "length", SOLO.usage), False, "wrong"),
        (Answer(SOLO.text, "stop", SOLO.usage), False, "wrong"),
        (Answer(SOLO.text, "length", {"completion_tokens": 7}), False, "wrong"),
        (Answer("a \ufffd", "cancelled"), True, "cancelled"),
        (Answer("a", "cancelled"), False, "wrong"),
        (Answer("b", "cancelled"), True, "wrong"),
        (Answer("a"), True, "hung_up"),
    ],
)
def test_a_reply_is_held_to_its_solo_run(answer, gave_up, expected):
    assert outcome(answer, SOLO, gave_up) == expected


def test_growth_passes_over_the_warm_up_and_spikes_but_not_a_leak():
    settled = [*range(0, 400, 10), *[400] * 80]
    settled[100] = 900
    assert growth(settled) == 0
    assert growth([size + index for index, size in enumerate(settled)]) >= 40


@pytest.mark.slow
def test_every_part_runs_on_a_real_server(tiny):
    flags = f"""serve -m {tiny} --local 2 -t 1 --json --runs 1 --streams 2 -n 8 --chats 1
        --chat-tokens 400 --clients 4 --seconds 4 --max-growth 8MiB --prefix-cache 4MiB
        --cpu-moe"""
    command = [sys.executable, "-m", "cli.bench", *flags.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    (overhead,), turns, soak = report["overhead"], report["turns"], report["soak"]
    assert overhead["ratio"]["paired"] == overhead["http"][0] / overhead["python"][0]
    assert report["provenance"]["threads"] == [1, 1]
    assert turns["computed_tokens"][0] < 400 <= turns["prompt_tokens"][0]
    assert (soak["faults"], soak["passed"], done.returncode) == ([], True, 0)
    assert [len(rank["private_bytes"]) for rank in soak["memory"]] == [len(soak["times_s"])] * 2


@pytest.mark.slow
def test_the_same_soak_fails_on_a_leak_and_names_its_rank(tiny, monkeypatch):
    monkeypatch.chdir(ROOT)
    ring = {"model": tiny, "local": 2, "threads": 1, "prefix_cache": "4MiB"}
    params = ServeParams(parts="soak", clients=4, seconds=4, max_growth="8MiB")
    report = measure_server([sys.executable, "-c", LEAKING], ring, params, print)
    assert (report.soak.faults, report.failure()) == ([], "the soak failed")
    assert [rank.is_flat for rank in report.soak.memory] == [False, True]
    console = Console(record=True, width=200)
    console.print(report)
    assert "NOT flat" in console.export_text()
