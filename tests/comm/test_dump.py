"""The dump's files and their reader, with no ring."""

import json
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import InputError, RingError
from pipeline.batch import Batch, Span
from pipeline.comm.dump import Dump, check_folder, read_dump, read_dumps

X = np.array([[1, -2, 0.5], [0, 1e5, 3]], np.float32)
STORED = bytes.fromhex(
    "00 0300000000000000 0200000000000000 1800000000000000"
    "0000803f 000000c0 0000003f 00000000 0050c347 00004040"
)
INDEX = (
    '{"format": "pipeline-run dump", "version": 2, "run": "00000000000000ff", "model": "m", '
    '"rank": 0, "ranks": 2}\n'
    '{"file": "send_0.bin", "batch": 4, "layer": 3, "datatype": "f16", "wire_bytes": 12, '
    '"rows": [{"sequence": 7, "start": 10, "tokens": 2}]}\n'
)
BATCH = Batch(4, (Span(7, 10, 2, 1),))


def dump(folder, run=255, rank=0):
    return Dump(str(folder), run, rank, 2, "m")


def send(made):
    made.write("send", BATCH, X, 12, "f16", 3)
    return made


def test_version_2_is_these_bytes(tmp_path):
    send(dump(tmp_path))
    assert {one.name: one.read_bytes() for one in tmp_path.iterdir()} == {
        "send_0.bin": STORED,
        "index.jsonl": INDEX.encode(),
    }
    values = read_dump(tmp_path / "send_0.bin")
    assert (values.dtype, values.tolist()) == (np.float32, X.tolist())


def test_a_folder_of_version_1_still_opens(tmp_path):
    (tmp_path / "send_0.bin").write_bytes(STORED)
    (tmp_path / "index.jsonl").write_text(INDEX.replace('"version": 2', '"version": 1'))
    ((layer, read),) = read_dumps(tmp_path).items()
    assert (layer, read.values.tolist(), read.ids) == (3, X.tolist(), None)
    assert (read.sequences.tolist(), read.positions.tolist()) == ([7, 7], [10, 11])


def test_a_folder_is_joined_in_order_and_a_torn_line_is_left_out(tmp_path):
    made = dump(tmp_path)
    for n in range(12):
        made.write("send", Batch(n, (Span(1, 2 * n, 2, 0),), ids=(n, n)), X + n, 24, "f32", 3)
    dump(tmp_path, rank=1).write("send", BATCH._replace(ids=(5, 6)), X[:1], 12, "f32", 7, last=True)
    with (tmp_path / "index.jsonl").open("a") as index:
        index.write('{"file": "send_12')
    read = read_dumps(tmp_path)
    assert np.array_equal(read[3].values, np.vstack([X + n for n in range(12)]))
    assert (read[3].ids[::2].tolist(), read[7].ids.tolist()) == (list(range(12)), [6])
    assert list(read_dumps(tmp_path, layers=[7])) == [7]
    with pytest.raises(InputError, match="from after 4 layers"):
        read_dumps(tmp_path, layers=[4])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 2', '"version": 3', "reads versions 1 to 2"),
        ('"tokens": 2', '"tokens": 999999999999', "is not the 999999999999 rows"),
        ('"layer": 3', '"ids": [1], "layer": 3', "is not the 2 rows"),
        ("send_0", "../send_0", "is damaged"),
        ("send_0", "send_1", "No such file"),
        ("send_0", "recv_0", "has no send_N.bin"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, old, new, cause):
    send(dump(tmp_path))
    (tmp_path / "index.jsonl").write_text(INDEX.replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_dumps(tmp_path)


def test_the_link_to_the_head_has_only_wanted_rows_and_skips_empty_batches(tmp_path):
    made = dump(tmp_path)
    made.write("recv", Batch(0, (Span(1, 0, 8, 0),)), X[:0], 0, "f32", 7, last=True)
    made.write("recv", Batch(1, (Span(2, 0, 4, 0), Span(1, 8, 5, 2))), X, 24, "f32", 7, last=True)
    _, entry = map(json.loads, (tmp_path / "index.jsonl").read_text().splitlines())
    assert (entry["file"], entry["batch"]) == ("recv_0.bin", 1)
    assert entry["rows"] == [{"sequence": 1, "start": 11, "tokens": 2}]


def test_ranks_and_runs_that_share_a_folder_keep_apart(tmp_path, caplog):
    places = {".": (1, 0), "rank_1": (1, 1), "run_2": (2, 0), "run_2/rank_1": (2, 1)}
    for run, rank in places.values():
        dump(tmp_path, run, rank).write("send", BATCH, X + 10 * run + rank, 12, "f16", 3)
    for place, (run, rank) in places.items():
        assert read_dump(tmp_path / place / "send_0.bin")[1, 0] == 10 * run + rank
    assert caplog.text.count("holds another run's dump") == 2
    with pytest.raises(InputError, match=r"already holds a dump \(send_0.bin\)"):
        check_folder(str(tmp_path))


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    for name, cause in [("file", "is a file"), ("file/below", "Not a directory")]:
        with pytest.raises(InputError, match=cause):
            check_folder(str(tmp_path / name))


def test_a_full_disk_is_named_and_leaves_no_part_of_a_file(tmp_path):
    resource = pytest.importorskip("resource")
    made, limits = send(dump(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    for rows in (np.ones((2, 999), np.float32), X):  # the data does not fit, then the index
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(INDEX) + 20, limits[1]))
        try:
            with pytest.raises(RingError, match=r"cannot write send_1.bin in .*too large"):
                made.write("send", BATCH, rows, 12, "f16", 3)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert sorted(one.name for one in tmp_path.iterdir()) == ["index.jsonl", "send_0.bin"]
        assert (tmp_path / "index.jsonl").read_text() == INDEX


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (STORED[:9], "cut off"),
        (STORED[:-1], "cut off: it has 23 bytes of data, not 24"),
        (STORED + b"x", "too long"),
        (b"\x01" + STORED[1:], "its type is 1"),
        (struct.pack("<BQQQ", 0, 3, 3, 24) + STORED[25:], "24 bytes for 3 tokens of 3"),
        (struct.pack("<BQQQ", 0, 1 << 20, 1 << 40, 1 << 62), "cut off"),
        (struct.pack("<BQQQ", 0, 0, 1 << 63, 0), "not a dump"),
    ],
)
def test_a_bad_file_is_refused_by_its_header(tmp_path, content, cause):
    (tmp_path / "bad.bin").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_dump(tmp_path / "bad.bin")


def test_what_is_no_file_is_refused(tmp_path):
    for path, cause in [(tmp_path, "not a file"), (tmp_path / "absent", "No such file")]:
        with pytest.raises(InputError, match=cause):
            read_dump(path)


@given(place=st.integers(0, 24), byte=st.integers(1, 255))
def test_any_change_to_the_header_is_caught(tmp_path_factory, place, byte):
    content = bytearray(STORED)
    content[place] ^= byte
    (path := tmp_path_factory.getbasetemp() / "changed.bin").write_bytes(content)
    with pytest.raises(InputError):
        read_dump(path)
