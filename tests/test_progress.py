"""What a wait shows, in the log and on a terminal."""

import io
import logging
import re
import sys

import pytest

from pipeline import Ring, progress
from pipeline.model import stage
from pipeline.progress import Progress
from tests.processes import eventually


class Tty(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def only_this_tests_work(monkeypatch):
    """The display is the whole process's, where other tests' rings may live on."""
    monkeypatch.setattr(progress._display, "_open", type(progress._display._open)())


@pytest.fixture
def hurried(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pipeline")
    monkeypatch.setattr(progress, "SHOWN_AFTER_S", 0)
    monkeypatch.setattr(progress, "_LINE_EVERY_S", 0)
    monkeypatch.setattr(progress, "_TICK_S", 0.005)


def test_quick_work_shows_nothing(caplog):
    caplog.set_level(logging.INFO, "pipeline")
    with Progress("quick", 3):
        assert progress.under_way() == []
    assert caplog.text == ""


def test_work_that_is_dropped_unfinished_is_no_longer_shown():
    work = Progress("dropped", 3)
    assert progress.under_way(0) == [work]
    del work
    assert progress.under_way(0) == []


def test_slow_work_is_logged_and_hides_what_contains_it(hurried, caplog):
    with Progress("starting", is_outer=True) as outer:
        with Progress("hashing", 4 << 20) as inner:
            inner.advance(1 << 20)
            assert progress.under_way() == [inner]
            line = "hashing [#####...............] 1.0 MiB of 4.0 MiB"
            eventually(lambda: line in caplog.text, lambda: caplog.text)
        eventually(lambda: progress.under_way() == [outer], progress.under_way)


def test_a_terminal_gets_one_line_which_never_covers_a_reply(hurried, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Tty())
    with Progress("loading", 2, "layers"):
        eventually(lambda: screen.getvalue().count("0 of 2 layers") > 1, screen.getvalue)
        progress.lend_line(True)
        shown, ticks = screen.getvalue(), []
        with Progress("other", 1, read=lambda: ticks.append(1) or 0):
            eventually(lambda: len(ticks) > 3, str)
        assert screen.getvalue() == shown
        progress.lend_line(False)
    assert shown.endswith("\r\x1b[K")
    assert "\n" not in screen.getvalue()


def test_each_slow_part_of_a_run_has_its_progress(tiny, monkeypatch, tmp_path):
    seen, begin, forward = [], progress._display.add, stage.Stage.forward

    def watched(self, batch, x):
        seen.extend(str(one) for one in progress.under_way(0))
        return forward(self, batch, x)

    monkeypatch.setattr(progress._display, "add", lambda one: seen.append(one.label) or begin(one))
    monkeypatch.setattr(stage.Stage, "forward", watched)
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path))
    with Ring(tiny, threads=1, quant="q8_0", chunk_size=8, draft="none") as ring:
        with ring.conversation() as conversation:
            conversation.generate([1] * 20, max_tokens=3)
            conversation.save(tmp_path / "saved")
        assert progress.under_way(0) == []
    words = {one.split()[0] for one in seen}
    assert words >= {"starting", "checking", "quantising", "loading", "hashing", "saving"}
    assert re.findall(r"reading the prompt \S+ (\d+) of 20 tokens", " ".join(seen)) == [
        "0",
        "8",
        "16",
    ]
