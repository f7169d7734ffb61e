"""The recorder and the file, with no ring."""

import errno
import json

import pytest

from pipeline import InputError
from pipeline.batch import Batch, Span
from pipeline.bench.trace.read import read_trace
from pipeline.trace import recorder, tracer
from pipeline.trace.recorder import Kind, Recorder, Slice
from pipeline.trace.tracer import Tracer
from tests.processes import eventually
from tests.trace.traces import load

AHEAD = 3600 * 10**9


def batch(number, start=5, tokens=1):
    return Batch(number, (Span(0, start, tokens, 1),))


def started(path, placement=(range(2),)):
    made = Tracer(str(path), "model", [[layers] for layers in placement], [])
    made.start()
    return made


def work(made, number):
    made.recorder.lap(Kind.WAIT, batch(number))
    made.recorder.lap(Kind.COMPUTE, batch(number))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(tracer, "_WRITE_EVERY_S", 0.01)
    return tmp_path / "trace.json"


def await_text(path, text):
    eventually(lambda: path.exists() and text in path.read_text(), lambda: text)


def test_a_recorder_that_is_off_reads_no_clock_and_keeps_nothing(monkeypatch):
    monkeypatch.setattr(recorder, "now", lambda: pytest.fail("the clock was read"))
    off = Recorder()
    off.lap(Kind.COMPUTE, batch(0))
    assert off.take() == []


def test_laps_follow_on_from_each_other_and_know_their_phase():
    on = Recorder()
    on.start()
    batches = [batch(0, 0, 1), batch(1, 1, 9), Batch(2, (), (0,)), batch(3)]
    for one in batches:
        on.lap(Kind.COMPUTE, one)
    first, second, third = on.take()
    assert (first.end, second.end) == (second.start, third.start)
    seen = [(one.batch, one.tokens, one.prefill) for one in (first, second, third)]
    assert seen == [(0, 1, True), (1, 9, True), (3, 1, False)]


def test_a_recorder_that_is_never_emptied_stops_growing(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_HELD", 10)
    on = Recorder()
    on.start()
    for number in range(25):
        on.lap(Kind.COMPUTE, batch(number))
    assert ([one.batch for one in on.take(99)], on.dropped) == (list(range(10)), 15)


def test_a_workers_slices_land_on_the_heads_clock(path):
    made = started(path, [range(2), range(2, 5)])
    work(made, 0)
    made.recorder.lap(Kind.SEND, batch(0), 64, "f16")
    asked = recorder.now()
    start = asked + AHEAD + 7_000_000
    theirs = Slice("decode", start, start + 30_000, 0, 1, False, 64, 'f"16')
    made.hear(1, (asked, asked + AHEAD + 50_000, asked + 100_000), [theirs], 3)
    made.close("it broke")
    about, slices = load(path)
    sent, decoded = slices[0, "send", 0], slices[1, "decode", 0]
    assert 7000 - 1 <= decoded["ts"] - sent["ts"] < 10**8
    assert (decoded["dur"], decoded["args"]["datatype"]) == (30, 'f"16')
    assert (about["version"], about["state"], about["error"]) == (1, "failed", "it broke")
    worker = about["ranks"][1]
    assert (worker["layers"], worker["dropped_spans"], worker["complete"]) == ([[2, 5]], 3, False)
    assert worker["clock"]["offset_us"] == AHEAD / 1000
    assert 50 <= worker["clock"]["uncertainty_us"] < 52


def test_the_file_is_whole_during_the_run_and_ends_at_its_limit(path, monkeypatch, caplog):
    monkeypatch.setattr(tracer, "MAX_FILE_BYTES", tracer._ROOM_FOR_THE_END + 3000)
    made = started(path)
    work(made, 0)
    await_text(path, '"name":"compute","cat"')
    assert load(path)[0]["state"] == "running"
    for number in range(1, 100):
        work(made, number)
    made.close()
    about, slices = load(path)
    assert "limit" in about["stopped"]
    assert len(slices) + about["ranks"][0]["dropped_spans"] == 199
    assert len(read_trace(str(path)).events) == len(slices) < 30
    assert caplog.text.count("ends here") == 1


def test_a_full_disk_leaves_what_was_written(path, monkeypatch, caplog):
    class Full(tracer.FileIO):
        def write(self, data):
            room = 2000 - self.tell()
            if room <= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data[:room])

    monkeypatch.setattr(tracer, "FileIO", Full)
    made = started(path)
    work(made, 0)
    await_text(path, '"name":"compute","cat"')
    for number in range(1, 100):
        work(made, number)
    made.close()
    about, slices = load(path)
    assert (0, "compute", 0) in slices
    assert "No space left" in about["stopped"]
    assert "No space left" in caplog.text


def test_a_run_with_no_batch_spares_an_older_file(path):
    started(path).close("no answer")
    assert json.loads(older := path.read_text())["otherData"]["error"] == "no answer"
    started(path).close("another failure")
    assert path.read_text() == older
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "cause"),
    [(".", "a folder"), ("new/", "a folder"), ("no/t.json", "No such file"), ("m", "both name")],
)
def test_a_bad_path_is_refused(tmp_path, name, cause):
    (tmp_path / "m").touch()
    with pytest.raises(InputError, match=cause):
        tracer.check_path(f"{tmp_path}/{name}", str(tmp_path / "m"))
