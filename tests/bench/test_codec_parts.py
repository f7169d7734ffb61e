"""The codec bench's parts that need no ring."""

import csv
import io
import math
import os
import random
import tracemalloc
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from matplotlib.text import Annotation, Text
from rich.console import Console

from cli import text_files
from cli.text_files import LongText, read_text
from pipeline import ContextParams, InputError
from pipeline.bench.codecs import passes, windows
from pipeline.bench.codecs.candidates import candidates, placements
from pipeline.bench.codecs.plot import draw
from pipeline.bench.codecs.report import CodecsReport, Row, with_fronts
from pipeline.bench.codecs.statistics import (
    GroupedMean,
    TokenMean,
    paired,
    paired_shares,
    pareto_front,
)
from pipeline.bench.codecs.windows import Windows
from pipeline.bench.journal import Journal
from pipeline.bench.output import check_writable, write_file
from pipeline.bench.params import CodecsParams, check_cuts
from tests.codec_registry import EXAMPLES, own_registry
from tests.model.test_tokenizer_folder import (  # noqa: F401
    COMMON,
    RARE,
    as_files,
    bpe,
    gguf_keys,
    load,
    spm,
)


class Pieces:
    def __init__(self, *pieces):
        self.pieces, self.characters = pieces, sum(map(len, pieces))

    def __iter__(self):
        return iter(self.pieces)


@pytest.fixture(params=["bpe", "spm"])
def tokenizer(request, tmp_path):
    if request.param == "bpe":
        return load(tmp_path, as_files(request.getfixturevalue("bpe")))
    return load(metadata=gguf_keys(request.getfixturevalue("spm"), add_eos_token=True))


@pytest.mark.parametrize("fragments", [COMMON + RARE + ["<s>"], ["the", "at", "中", "12"], [" "]])
def test_windows_are_those_of_the_whole_text(tokenizer, fragments, monkeypatch, caplog):
    monkeypatch.setattr(windows, "STRETCH", 64)
    pieces = random.Random(0).choices(fragments, k=3000)
    whole = tokenizer.encode("".join(pieces))
    made = Windows(Pieces(*pieces), tokenizer, 7, None)
    assert not made.expected()[1]
    assert list(made) == [whole[at : at + 7] for at in range(0, len(whole) - 6, 7)]
    assert made.expected() == (len(whole) // 7, True)
    assert list(Windows(Pieces(*pieces), tokenizer, len(whole), 3)) == [whole]
    assert not caplog.records


@pytest.mark.slow
def test_reading_a_text_takes_memory_that_does_not_grow(tokenizer, tmp_path, monkeypatch):
    def peak(lines):
        (tmp_path / "text").write_text("the other cat\n" * lines)
        tracemalloc.start()
        text = LongText(str(tmp_path / "text"))
        assert sum(1 for _ in Windows(text, tokenizer, 512, None)) > lines // 512
        text.close()
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    monkeypatch.setattr(text_files, "_PIECE_LENGTH", 4096)
    assert peak(9000) < peak(1500) + 50_000  # the longer text alone is 126,000 bytes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_blocks_may_end_anywhere_in_a_file(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(text_files, "_PIECE_LENGTH", 5)
    (tmp_path / "text").write_bytes(("中é\r\n\r🦙\n" * 9 + "\r\n").encode(encoding))
    text = LongText(str(tmp_path / "text"))
    assert "".join(text) == "".join(text) == "中é\n\n🦙\n" * 9
    assert text.characters == 54
    text.close()


def test_a_bad_byte_far_into_a_file_is_refused_at_once(tmp_path):
    (tmp_path / "text").write_bytes("中".encode() * 100_000 + b"\xff")
    for read in (LongText, read_text):
        with pytest.raises(InputError, match="not UTF-8 at byte 300000"):
            read(str(tmp_path / "text"))


@pytest.mark.parametrize("limit", [0, 1 << 20], ids=["in a file", "in memory"])
def test_kl_is_accurate_from_tiny_to_huge(monkeypatch, limit):
    monkeypatch.setattr(passes, "MAX_REFERENCE_BYTES_IN_MEMORY", limit)
    rng = np.random.default_rng(0)
    sizes = (1e-3, 1e-1, 1, 1e3)
    exact = (4 * rng.standard_normal((len(sizes), 20_000)) + 20).astype(np.float32)
    with passes.Reference(*exact.shape) as reference:
        for index, row in enumerate(exact):
            reference.record(index, row)
        for index, (row, size) in enumerate(zip(exact, sizes, strict=True)):
            noisy = (row + size * rng.standard_normal(len(row))).astype(np.float32)
            p, q = (torch.tensor(x).double().log_softmax(0) for x in (row, noisy))
            kl, top1 = reference.compare(index, noisy)
            assert kl == pytest.approx(float((p.exp() * (p - q)).sum()), rel=1e-3)
            assert top1 == (p.argmax() == q.argmax())
            assert reference.compare(index, row) == (0, True)


def test_standard_errors_match_the_real_scatter_of_correlated_tokens():
    rng = np.random.default_rng(0)
    means, errors = [], []
    for _ in range(200):
        mean = TokenMean()
        for window in rng.standard_normal((12, 1)) + rng.standard_normal((12, 63)):
            mean.add_window(window.tolist())
        means.append(mean.mean)
        errors.append(mean.standard_error)
    assert np.mean(errors) == pytest.approx(np.std(means), rel=0.15)  # by token, it would be 1/6


def test_one_window_takes_its_error_from_blocks():
    values = np.random.default_rng(0).standard_normal(64)
    mean = TokenMean()
    mean.add_window(values.tolist())
    blocks = values.reshape(8, 8).mean(axis=1)
    assert mean.standard_error == pytest.approx(blocks.std(ddof=1) / math.sqrt(8))
    lone = GroupedMean()
    lone.add(3, 2)
    assert (lone.mean, lone.standard_error) == (1.5, None)


def test_a_few_changed_answers_are_no_proof():
    theirs = [True] * 100
    value, low, high = paired_shares([False] * 4 + theirs[4:], theirs)  # McNemar's p is 0.125
    assert (value, low, high) == pytest.approx((-0.04, -0.0857, 0.0072), abs=1e-4)
    assert paired_shares([False] * 12 + theirs[12:], theirs).high < 0


def test_a_row_that_decodes_with_another_type_is_off_the_decode_front():
    row = replace(SWEEP[0], tokens_per_s=1, decode_tokens_per_s=1, link_datatypes=["rot4"])
    for decoded, is_on in ("rot4", True), ("f32", False):
        (marked,) = with_fronts([replace(row, decode_datatypes=[decoded], pareto_decode=False)])
        assert (marked.pareto_prefill, marked.pareto_decode) == (True, is_on)


def test_a_paired_interval_covers_the_truth_though_windows_differ_far_more():
    rng, covered = np.random.default_rng(0), []
    for seed in range(150):
        windows = rng.uniform(1, 9, 8)
        ours = 1.1 * windows + rng.normal(0, 0.1, 8)
        difference, ratio = paired(ours, windows, seed)
        covered.append((difference.low < 0.5 < difference.high, ratio.low < 1.1 < ratio.high))
        assert difference.low > 0
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.045)
    assert paired([2, 4], [1, 1], 0) == ((2, None, None), (3, None, None))
    assert paired(range(6), [0] * 6, 0)[1] == (None, None, None)
    assert paired([1, 0] * 9, [1, 0] * 9, 0) == ((0, None, None), (1, None, None))


def test_the_front_is_what_nothing_beats():
    points = [tuple(one) for one in np.random.default_rng(0).integers(0, 6, (40, 2)).cumsum(axis=1)]
    beaten = [any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points) for p in points]
    assert pareto_front(points) == [not one for one in beaten]


def test_options_are_swept_only_where_they_change_something():
    def swept(*sweep, local=3, **options):
        found, baseline = candidates(
            ContextParams(model="m", local=local, comm_plugin=EXAMPLES),
            CodecsParams(file="t", sweep=sweep, **options),
        )
        return list(map(str, found)), str(baseline)

    with own_registry():
        ContextParams(model="m", comm_plugin=EXAMPLES)
        listed = "f16,f16/f16/f32,f32/f32,int8,int8:exact=1,delta/int8:exact=2"
        assert swept("exact=1,4", "weight=0,0.0,1", comm_datatype=listed)[0] == [
            *("f32", "f16", "int8:exact=1", "int8:exact=4"),
            *("delta:weight=0.0/int8:exact=2", "delta:weight=1.0/int8:exact=2"),
        ]
        assert len(swept("bits=2.5,3", comm_datatype="shaped,rot3")[0]) == 4
        assert swept(comm_datatype="f16", baseline="sparse 25%") == (
            ["f32", "f16", "sparse 25%"],
            "sparse 25%",
        )
        for sweep, cause in ("bits=8", "none of the datatypes"), ("exact=-1", "option exact"):
            with pytest.raises(InputError, match=cause):
                swept(sweep, comm_datatype="int8")


JOURNAL = (
    b'{"format":"pipeline-run sweep","version":1,"bench":"b"}\n'
    b'{"facts":{"threads":[1,2]}}\n{"results":{"a":1}}\n'
)


def test_version_1_of_a_sweeps_file_opens_even_if_its_last_line_is_torn(tmp_path):
    (path := tmp_path / "sweep").write_bytes(JOURNAL + b'{"results":{"b"')
    with Journal(str(path), "b", int) as journal:
        journal.agree({"threads": (1, 2)})
        journal.add("c", 3)
        assert journal.results == {"a": 1, "c": 3}
        with pytest.raises(InputError, match=r"another threads: \[1, 2\] then, and \[2, 2\] now"):
            journal.agree({"new": 0, "threads": [2, 2]})
        if os.name == "posix":
            with pytest.raises(InputError, match="another sweep is using"):
                Journal(str(path), "b", int)
    assert path.read_bytes() == JOURNAL + b'{"results":{"c":3}}\n'


def test_a_run_with_no_result_binds_no_later_one(tmp_path):
    for host in "typo", "right":
        with Journal(str(tmp_path / "sweep"), "b", int) as journal:
            journal.agree({"host": host})
            if host == "right":
                journal.add("a", 1)
    journal = Journal(str(tmp_path / "sweep"), "b", int)
    with journal, pytest.raises(InputError, match="'right' then"):
        journal.agree({"host": "other"})


def test_an_edited_plugin_is_measured_again_and_nothing_else_is(tmp_path):
    file, keys = tmp_path / "mine.py", []
    for comment in "# wrong", "# right":
        file.write_text(f"import pipeline; pipeline.register_codec('mine', id, id)  {comment}")
        with own_registry():
            ring = ContextParams(model="m", local=2, comm_plugin=[file])
            found, _ = candidates(ring, CodecsParams(file="t", comm_datatype="f16,mine"))
        keys.append([one.key for one in found])
    assert [old == new for old, new in zip(*keys, strict=True)] == [True, True, False]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"my notes", "not a sweep's file"),
        (JOURNAL.replace(b'"version":1', b'"version":2'), "is version 2"),
        (JOURNAL.replace(b'"b"', b'"hosts"'), "of 'hosts'"),
        (JOURNAL.replace(b'"a":1', b'"a":"x"'), "damaged at byte 84"),
    ],
)
def test_a_file_that_cannot_be_resumed_is_left_as_it_is(tmp_path, content, cause):
    (path := tmp_path / "sweep").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        Journal(str(path), "b", int)
    assert path.read_bytes() == content


def test_cuts():
    assert placements(check_cuts("5, 2-9:3"), 10, 2) == [(5,), (2,), (8,)]
    assert placements(check_cuts("all/4,1/9"), 10, 3) == [(1, 4), (2, 4), (3, 4), (1, 9)]
    for cuts, cause in {
        "3": "has 2 cuts, as in 3/6",
        "4/4": "must rise",
        "0/4": "from 1 to 9",
        "3/4-10": "from 1 to 9",
        "1-5:0/7": "is not a cut",
    }.items():
        with pytest.raises(InputError, match=cause):
            placements(check_cuts(cuts), 10, 3)


def row(datatype, bits, kl, cuts=(3,), kept=None):
    times = {"encode_us_per_row": 1, "decode_us_per_row": 1, "tokens_per_s": 9}
    return Row(
        **{"datatype": datatype, "sparse_percentage": kept, "cuts": list(cuts), **times},
        bits_per_value=bits,
        kl=kl,
        kl_standard_error=kl / 10,
        window=8,
        compress="none",
        link=None,
        model=r"=$\bad$[/x]",
        text="t",
    )


CROWD = [row(f"type{name}", 4.4 + i / 50, 0.01 + i / 1000) for i, name in enumerate("abcdefgh")]
SPREAD = [row("f32", 32, 0), row("f16", 16, 1e-6), row("q2_k", 2.6, 2)]
SWEEP = [replace(one, cuts=[cut, 9]) for cut in (2, 5) for one in CROWD + SPREAD]


@pytest.mark.parametrize("rows", [CROWD + SPREAD, SWEEP], ids=["bits", "cuts"])
def test_labels_stay_apart_and_inside_the_plot(rows):
    figure = draw(rows)
    figure.draw_without_rendering()
    (axes,) = figure.axes
    labels = [text for text in axes.texts if isinstance(text, Annotation)]
    named = {label.get_text().partition(",")[0] for label in labels}
    assert named == {one.datatype for one in rows} - {"f32"}
    boxes = [Text.get_window_extent(label) for label in labels]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert all(axes.bbox.count_contains(box.corners()) == 4 for box in boxes)


def test_each_link_has_a_front_and_a_panel_with_every_row():
    speeds = {"slow": (1, 2, 9), "fast": (9, 8, 8.5)}
    rows = with_fronts(
        [
            replace(one, link=link, tokens_per_s=speed)
            for link in speeds
            for one, speed in zip(SPREAD, speeds[link], strict=True)
        ]
    )
    assert [one.pareto_prefill for one in rows] == [True, True, True, True, False, False]
    for axes, link in zip(draw(rows, "speed").axes, speeds, strict=True):
        points = {label.get_text(): label.xy[0] for label in axes.texts}
        assert points == dict(zip(("f32", "f16", "q2_k"), speeds[link], strict=True))
        assert link in axes.get_title("left")


@pytest.mark.parametrize(("windows", "times"), [(8, 1), (3, 3)])
def test_quality_is_shown_by_link_only_if_one_was_cut_short(windows, times):
    rows = [replace(one, link="fast", windows=8) for one in SPREAD]
    rows += [replace(one, link="slow", windows=windows) for one in SPREAD]
    console = Console(file=io.StringIO(), width=200)
    console.print(CodecsReport([replace(one, positions=[4], kl_by_position=[1]) for one in rows]))
    lines = [line.split()[:2] for line in console.file.getvalue().splitlines()]
    assert lines.count(["slow", "f16"]) == times


def test_text_stays_text_and_nothing_need_be_plottable(tmp_path):
    rows = SPREAD[:1]
    for by in ("bits", "position", "speed"):
        CodecsReport(rows, by).plot(tmp_path / "plot.PDF")
    assert (tmp_path / "plot.PDF").read_bytes().startswith(b"%PDF")
    assert (
        next(csv.DictReader(io.StringIO(CodecsReport(rows).as_csv())))["model"]
        == f"'{rows[0].model}"
    )
    console = Console(file=io.StringIO(), width=200)
    console.print(CodecsReport(rows))
    assert rows[0].model in console.file.getvalue()


def test_a_narrow_terminal_folds_no_number():
    console = Console(file=io.StringIO(), width=50)
    console.print(CodecsReport(SWEEP))
    text = console.file.getvalue()
    assert text.count("Datatype") > 1
    assert (text.count("0.0100 ±0.0010"), text.count("Prefill tokens/s")) == (2, 1)


def test_a_file_is_checked_untouched_and_replaced_through_its_link(tmp_path):
    real, link = tmp_path / "real.csv", tmp_path / "link.csv"
    real.write_text("old")
    real.chmod(0o600)
    link.symlink_to(real)
    check_writable(link, "--csv")
    assert real.read_text() == "old"
    write_file(link, b"new")
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o600)
    assert sorted(os.listdir(tmp_path)) == ["link.csv", "real.csv"]
