"""pipeline-bench trace, on a stored trace of version 1 whose times are easy to add up."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cli.bench import make_parser
from pipeline import InputError
from pipeline.bench.trace import read, report
from pipeline.bench.trace.report import as_gantt, as_tables
from pipeline.bench.trace.timeline import make_timeline, summarise

STORED = Path(__file__).with_name("trace_version_1.json")
TEXT = STORED.read_text()


@pytest.fixture
def bench(capsys, monkeypatch):
    def run(*words):
        flags = make_parser().parse_args(["trace", *map(str, words)])
        flags.command(flags)
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "52")
    return run


def spent(rank):
    return {kind: round(1000 * seconds) for kind, seconds in rank["seconds"].items() if seconds}


def test_where_the_time_went(bench):
    summary = json.loads(bench(STORED, "--json"))
    prefill, decode = summary["phases"]
    assert (summary["to_s"], summary["idle_s"]) == (2, 0.5)
    assert (prefill["batches"], prefill["tokens"], prefill["seconds"]) == (2, 32, 1)
    assert spent(prefill["ranks"][0]) == {
        "compute": 200,
        "encode": 20,
        "send": 20,
        "decode": 10,
        "output": 100,
        "sample": 50,
        "wait": 600,
    }
    assert prefill["links"][0] == {
        "sender": 0,
        "receiver": 1,
        "datatypes": ["f16"],
        "bytes": 4096,
        "seconds": 0.6,
        "busy_share": 0.6,  # two batches overlap on it, and count once
    }
    assert prefill["bottleneck"] == {"name": "link 0 -> 1", "kind": "transfer", "busy_share": 0.6}
    assert spent(decode["ranks"][1]) == {"decode": 10, "compute": 300, "send": 10, "wait": 180}
    assert decode["bottleneck"] == {"name": "rank 1", "kind": "compute", "busy_share": 0.64}
    assert summary["ranks"][1]["clock"]["drift_ppm"] == 12.5
    assert len(summary["notes"]) == 2


def test_a_window_cuts_the_spans_that_cross_it(bench):
    (phase,) = json.loads(bench(STORED, "--json", "--from", 1.6, "--to", 1.7))["phases"]
    assert [spent(rank) for rank in phase["ranks"]] == [{"wait": 100}, {"compute": 100}]


def test_a_send_counts_only_until_its_batch_has_arrived(bench, tmp_path):
    late = TEXT.replace('"ts":1550000,"dur":10000', '"ts":1550000,"dur":320000')
    (tmp_path / "late.json").write_text(late)
    decode = json.loads(bench(tmp_path / "late.json", "--json"))["phases"][1]
    assert (spent(decode["ranks"][0])["send"], decode["bottleneck"]["name"]) == (20, "rank 1")


def test_the_terminal_chart(bench):
    lines = [line.rstrip() for line in bench(STORED, "--to", 1).splitlines()]
    assert lines[0] == "[bold]$\\nope$ [2J.gguf"
    assert "Prefill: 32 tokens in 2 batches, 1.00 s. Bottleneck: link 0 -> 1" in "".join(lines)
    first = lines.index("prefill     " + "#" * 40)
    assert re.fullmatch(r"rank 0 +CCCCECCCC[ES]\.{23}dOOOOTT", lines[first + 1])
    assert lines[first + 2 : first + 4] == [
        "link 0 -> 1     ========================-",
        "rank 1      ................DCCCC.......DCCCCs......",
    ]


@pytest.mark.parametrize("most_bars", [300, 1])
def test_the_plot_is_drawn_with_the_models_name_as_plain_text(
    bench, tmp_path, monkeypatch, most_bars
):
    monkeypatch.setattr(report, "_MOST_BARS", most_bars)
    bench(STORED, "--plot", tmp_path / "gantt.svg")
    picture = (tmp_path / "gantt.svg").read_text()
    for text in ("$\\nope$", "layers 3 to 6", "in transit", report.COLOURS["output"]):
        assert text in picture
    assert ("share of time" in picture) == (most_bars == 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("GGUF\x03", "it is not JSON"),
        ("[" * 100_000, "it is not JSON"),
        ('{"traceEvents":[{"ph":"X","name":"send"}]}', "not a trace that --trace wrote"),
        (TEXT[:5], "cut off"),
        (TEXT[:-200], "cut off"),
        (TEXT.replace('"version": 1', '"version": 2').replace('"dur"', '"d"'), "version 2"),
        (TEXT.replace('"dur":300000', '"dur":NaN'), "damaged: 'dur'"),
        (TEXT.replace('"pid":2', '"pid":3'), "damaged: an event's"),
        (TEXT.replace('"ph":"X"', '"ph":"i"'), "has no spans"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_its_cause(bench, tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        bench(tmp_path / "bad.json")


def test_a_file_past_the_limit_is_refused_unread(bench, tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(InputError, match="larger than 256 MiB"):
        bench(tmp_path / "huge.json")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--from", 9], "past the trace's end, at 2.000 s"),
        (["--from", 1, "--to", 1], "must be later"),
        (["--to", "soon"], "--to: 'soon' is not a number"),
        (["--plot", "gantt.txt"], "does not end in"),
    ],
)
def test_bad_flags(bench, flags, cause):
    with pytest.raises(InputError, match=cause):
        bench(STORED, *flags)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@given(
    place=st.integers(1, len(list(places(json.loads(TEXT))))),
    value=st.sampled_from([None, -1, 0, 1e300, 2**53, 10**30, "x", [], [[]], {}, {"ph": "X"}]),
)
def test_any_one_wrong_field_is_refused_or_shown(tmp_path_factory, place, value):
    content = json.loads(TEXT)
    holder, key = list(places(content))[-place]
    holder[key] = value
    (path := tmp_path_factory.getbasetemp() / "changed.json").write_text(json.dumps(content))
    try:
        timeline = make_timeline(read.read_trace(str(path)))
    except InputError as error:
        assert str(path) in str(error)  # noqa: PT017
    else:
        assert as_tables(summarise(timeline)).renderables
        assert as_gantt(timeline, 80).renderables
