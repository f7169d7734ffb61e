"""The threaded reader, on files of its own and with a system call that misbehaves."""

import errno
import gc
import os
import threading
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import RingError
from pipeline.kernels import read_queue
from pipeline.kernels.interface import StoredMatrix
from pipeline.kernels.native import NativeOps
from pipeline.model.files import disk_reader
from pipeline.model.files.blob import Extent, TensorInfo
from pipeline.model.files.disk_reader import AlignedFiles, Buffer, DiskReader, rows_of
from pipeline.model.files.tensor import in_file
from tests.kernels.random_weights import random_matrix
from tests.processes import PATIENCE, eventually

DATA = np.random.default_rng(0).integers(1, 256, 32 + 256 * 1024, np.uint8)
WHOLE = TensorInfo("F32", (256, 256), 32, 256 << 10)
PREADV = os.preadv


class Copying:
    """Ops whose matrices are arrays of the stored bytes."""

    backend, fill_rows = "copying", 4

    def fill(self, matrix, first, rows):
        matrix[first : first + len(rows)] = rows


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_reader, "_PAUSES", (0, 0, 0))
    DATA.tofile(tmp_path / "weights")
    return tmp_path / "weights"


def start(reader, path, first=0, rows=256, prefetch=False):
    """Rows of 1 KiB, the last of which ends the file at no boundary."""
    tensor = in_file("t", path, WHOLE)
    stored = rows_of(StoredMatrix("t", "F32", 256, 256, tensor.read_rows), first, rows)
    out = np.zeros((rows, 1024), np.uint8)
    return reader.fill(Copying(), [(stored, out)], prefetch), out


def test_any_extent_is_read_exactly(path):
    @given(st.integers(0, len(DATA) - 1), st.integers(1, len(DATA)), st.sampled_from([4, 6, 999]))
    def check(offset, size, kib):
        with closing(AlignedFiles(kib << 10)) as files:
            wanted = DATA[offset : offset + size]
            assert np.array_equal(files.read(Extent(path, offset, len(wanted)), Buffer()), wanted)

    check()


def test_pieces_are_aligned_bounded_and_read_side_by_side(path, monkeypatch):
    calls, together = [], threading.Barrier(4, timeout=PATIENCE)

    def preadv(descriptor, buffers, offset):
        calls.append((np.frombuffer(buffers[0], "u1").ctypes.data, offset, len(buffers[0])))
        together.wait()
        return PREADV(descriptor, buffers, offset)

    with closing(DiskReader(20 << 10, 4)) as reader:
        reader.files.hold([path])
        monkeypatch.setattr(os, "preadv", preadv)
        job, out = start(reader, path)
        job.wait()
    assert np.array_equal(out.ravel(), DATA[32:])
    assert len(calls) == 16
    assert not (np.array(calls) % 4096).any()
    assert max(size for *_, size in calls) == 20 << 10
    assert reader.stats()["bytes_read"] == 256 << 10


@pytest.mark.parametrize("fault", ["error", "nothing", 100, 5000])
def test_a_read_that_fails_or_comes_short_is_tried_again(path, monkeypatch, fault):
    turns = iter(range(10**6))

    def preadv(descriptor, buffers, offset):
        if next(turns) != 2:
            return PREADV(descriptor, buffers, offset)
        if fault == "error":
            raise OSError(errno.EIO, "Input/output error")
        arrived = 0 if fault == "nothing" else fault
        PREADV(descriptor, buffers, offset)
        buffers[0][arrived:] = bytes(len(buffers[0]) - arrived)
        return arrived

    with closing(DiskReader(32 << 10, 1)) as reader:
        monkeypatch.setattr(os, "preadv", preadv)
        job, out = start(reader, path)
        job.wait()
    assert np.array_equal(out.ravel(), DATA[32:])


def test_a_file_that_lacks_one_byte_fails_with_its_name_and_offset(path):
    os.truncate(path, len(DATA) - 1)
    with closing(DiskReader(32 << 10, 3)) as reader:
        with pytest.raises(RingError, match=f"{path} at offset {len(DATA) - 1}, after 4 tries"):
            start(reader, path)[0].wait()
        start(reader, path, rows=255)[0].wait()


def test_a_file_system_without_direct_io_is_read_through_the_cache(path, monkeypatch, caplog):
    def preadv(descriptor, buffers, offset):
        monkeypatch.setattr(os, "preadv", PREADV)
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "preadv", preadv)
    with closing(DiskReader(32 << 10, 2)) as reader:
        job, out = start(reader, path)
        job.wait()
    assert np.array_equal(out.ravel(), DATA[32:])
    assert not reader.stats()["direct"]
    assert "no direct I/O" in caplog.text


def test_without_room_for_open_files(path, monkeypatch):
    monkeypatch.setattr(disk_reader, "_MOST_OPEN", 0)
    with closing(DiskReader(32 << 10, 3)) as reader:
        job, out = start(reader, path)
        job.wait()
    assert np.array_equal(out.ravel(), DATA[32:])


def test_a_file_that_is_replaced_after_the_load_is_still_the_one_read(path):
    with closing(DiskReader(32 << 10, 1)) as reader:
        reader.files.hold([path])
        path.unlink()
        path.write_bytes(bytes(len(DATA)))
        job, out = start(reader, path)
        job.wait()
    assert np.array_equal(out.ravel(), DATA[32:])


def test_demands_go_before_prefetches_that_came_first(path, monkeypatch):
    order, entered, go = [], threading.Event(), threading.Event()

    def preadv(descriptor, buffers, offset):
        entered.set()
        assert go.wait(PATIENCE)
        order.append(offset >> 10)
        return PREADV(descriptor, buffers, offset)

    with closing(DiskReader(12 << 10, 1)) as reader:
        reader.files.hold([path])
        monkeypatch.setattr(os, "preadv", preadv)
        early, hurried, dropped = (start(reader, path, at, 16, True)[0] for at in (0, 32, 64))
        assert entered.wait(PATIENCE)
        start(reader, path, 128, 16)
        hurried.hurry()
        dropped.cancel()
        go.set()
        early.wait()
        with pytest.raises(RingError, match="cancelled"):
            dropped.wait()
    assert order == [0, 128, 136, 32, 40, 8]


@pytest.mark.parametrize(("kib", "threads"), [(4, 5), (40, 2), (1 << 20, 1)])
def test_the_native_reader_needs_no_help_until_a_read_fails(path, monkeypatch, kib, threads):
    """Its 130 rows end the file, and only part of a panel."""
    ops, kind = NativeOps(1), "Q4_K"
    data = random_matrix(kind, 130, 1024)[0].read(0, 130)
    path.write_bytes(bytes(32) + data.tobytes())
    tensor = in_file("t", path, TensorInfo(kind, (130, 1024), 32, data.size))
    stored = StoredMatrix("t", kind, 130, 1024, tensor.read_rows)
    size, wanted = ops.matrix_bytes(stored), ops.take_rows(ops.matrix(stored), range(130))
    memory = ops.memory(12 * size)
    views = [ops.matrix_in(stored, memory, at * size) for at in range(12)]
    with closing(DiskReader(kib << 10, threads)) as reader:
        reader.files.hold([path])
        with monkeypatch.context() as patch:
            patch.setattr(os, "preadv", None)
            jobs = [reader.fill(ops, [(stored, view)], at % 2) for at, view in enumerate(views[1:])]
            jobs[9].hurry()
            jobs.pop(7).cancel()
            for job in jobs:
                job.wait()
        assert all(np.array_equal(ops.take_rows(m, range(130)), wanted) for m in views[1:8])
        assert all(np.array_equal(ops.take_rows(m, range(130)), wanted) for m in views[9:])

        os.truncate(path, 31 + data.size)
        with pytest.raises(RingError, match=f"{path} at offset {31 + data.size}"):
            reader.fill(ops, [(stored, views[0])]).wait()
        job = reader.fill(ops, [(stored, views[0])])
        eventually(lambda: job.done, lambda: "its end")
        assert not job.filled
        path.write_bytes(bytes(32) + data.tobytes())
        job.wait()
        assert np.array_equal(ops.take_rows(views[0], range(130)), wanted)


def test_the_native_reader_ends_every_demand_before_it_goes_on_prefetching(path):
    ops = NativeOps(1)
    stored = StoredMatrix("t", "F32", 256, 256, in_file("t", path, WHOLE).read_rows)
    pairs = [(stored, ops.matrix_in(stored, ops.memory(1 << 19), 0))]
    with closing(DiskReader(32 << 10, 1)) as reader:
        blocker, early = reader.fill(ops, pairs * 20), reader.fill(ops, pairs, prefetch=True)
        late = reader.fill(ops, pairs * 20)
        overtook = not blocker.done  # and so the prefetch had not begun
        early.wait()
        assert late.done or not overtook


def test_native_and_python_pieces_wait_in_one_queue(path):
    ops, go = NativeOps(1), threading.Event()
    stored = StoredMatrix("t", "F32", 256, 256, in_file("t", path, WHOLE).read_rows)
    with closing(DiskReader(32 << 10, 1)) as reader:
        reader.queue.start_pieces([lambda: go.wait(PATIENCE)])
        native = reader.fill(ops, [(stored, ops.matrix_in(stored, ops.memory(1 << 19), 0))])
        seen = [native.done]
        last = reader.queue.start_pieces([lambda: seen.append(native.filled)])
        go.set()
        last.wait()
    assert seen == [False, True]


def test_the_threads_of_a_reader_that_nobody_closes_end(path):
    reader = DiskReader(32 << 10, 3)
    start(reader, path)[0].wait()
    threads, files = list(reader.queue._threads), reader.files
    del reader
    gc.collect()
    eventually(lambda: not any(thread.is_alive() for thread in threads), lambda: "their end")
    assert len(threads) == 3
    files.close()


def test_without_the_c_extension_it_says_so_and_reads(path, monkeypatch, caplog):
    monkeypatch.setattr(read_queue, "_HAS_QUEUE", False)
    monkeypatch.delattr(read_queue, "_native")
    with closing(DiskReader(32 << 10, 3)) as reader:
        job, out = start(reader, path, prefetch=True)
        job.hurry()
        job.wait()
        os.truncate(path, 5000)
        with pytest.raises(RingError, match="Cannot read"):
            start(reader, path)[0].wait()
    assert np.array_equal(out.ravel(), DATA[32:])
    assert "one piece at a time" in caplog.text
