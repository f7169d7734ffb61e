"""The stand-in driver's rules and the emulator's checks do fire."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint64, c_void_p
from functools import partial

import numpy as np
import pytest

from pipeline.errors import DeviceError
from pipeline.kernels.gpu import cuda
from pipeline.kernels.gpu.device import Launch
from tests.gpu.cuda.probes import download, probe, upload

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
FOURS = np.arange(4 * 128, dtype=np.uint32).reshape(128, 4)


def run_mistake(standin, which, groups=1):
    device = standin.open(90)
    x = upload(device, FOURS)
    device.launch(Launch(device.compile(probe("mistake")), (groups, 1), (x, which)))
    return download(device, x, np.uint32).reshape(128, 4)


def test_the_kernel_without_a_mistake_is_right(standin):
    assert (run_mistake(standin, 0)[:64] == FOURS[63::-1]).all()


@pytest.mark.parametrize(
    ("which", "groups", "finding", "error"),
    [
        (1, 1, "before its copy is awaited", 719),
        (2, 1, "a race for shared byte", 719),
        (3, 1, "not every thread reaches a barrier|a race", 719),
        (4, 1, "an index outside its array", 700),
        (5, 1, "a misaligned access", 716),
        (6, 1, "are in no buffer", 700),
        (7, 1, "not every thread reaches a barrier or a warp instruction", 719),
        (8, 1, "a float that its integer cannot hold", 719),
        (9, 1, "are in no buffer", 700),
        (10, 1, "a race for byte 0 ", 719),
        (0, 2, "a race for byte", 719),
    ],
)
def test_a_kernels_mistake_is_found_and_loses_the_device(standin, which, groups, finding, error):
    with pytest.raises(DeviceError, match=f"is lost: .*error {error} "):
        run_mistake(standin, which, groups)
    (found,) = standin.take_findings()
    assert any(words in found for words in finding.split("|")), found


def test_threads_run_in_a_new_order_each_time(standin):
    device = standin.open(90)
    out, orders = device.allocate(4 * 64), set()
    for _ in range(3):
        device.launch(Launch(device.compile(probe("arrivals")), (1, 1), (out,)))
        orders.add(tuple(download(device, out, np.int32)))
    assert [sorted(order) for order in orders] == 3 * [list(range(64))]


def test_bytes_that_are_read_again_are_counted(standin):
    device = standin.open(90)
    x = upload(device, FOURS)
    standin.start_counting()
    for expected in [(1024, 0, 0), (1024, 0, 1024)]:
        device.launch(Launch(device.compile(probe("mistake")), (1, 1), (x, 0)))
        device.wait()
        assert standin.reads(x) == expected


class Raw:
    """The driver as a careless host would call it, with a context pushed."""

    def __init__(self, standin):
        standin.plug(90, 90)
        gc.collect()  # or an earlier test's buffer might be freed during a strict capture
        self.standin, self.other = standin, cuda.open_device(1)
        self.driver = cuda.load_driver()
        self.call, self.get = self.driver.call, self.driver.get
        self.context = self.get("cuDevicePrimaryCtxRetain", c_void_p, 0)
        self.call("cuCtxPushCurrent", self.context)
        self.stream = self.get("cuStreamCreate", c_void_p, 1)
        self.memory = self.allocate()

    def allocate(self):
        return self.get("cuMemAlloc", c_uint64, 16)

    def zero(self, stream=None):
        self.call("cuMemsetD8Async", self.memory, 0, 16, stream or self.stream)

    def begin(self, mode):
        self.call("cuStreamBeginCapture", self.stream, mode)

    def end(self):
        graph = c_void_p()
        self.call("cuStreamEndCapture", self.stream, byref(graph))
        return graph.value

    def in_thread(self, work):
        def run():
            self.call("cuCtxPushCurrent", self.context)
            work()

        with ThreadPoolExecutor(1) as pool:
            pool.submit(run).result()

    def refuses(self, result, work):
        with pytest.raises(cuda.CallError) as raised:
            work()
        assert raised.value.result == result
        assert len(self.standin.take_findings()) == 1


@pytest.fixture
def raw(standin):
    raw = Raw(standin)
    yield raw
    raw.call("cuCtxPopCurrent", byref(c_void_p()))


def test_the_rules_on_contexts(raw):
    with ThreadPoolExecutor(1) as pool:
        raw.refuses(201, pool.submit(raw.allocate).result)
    raw.refuses(400, partial(raw.zero, raw.other._stream))
    raw.refuses(1, partial(raw.call, "cuMemFree", (kept := raw.other.allocate(1)).handle))
    assert kept.size == 1
    raw.call("cuMemFree", raw.memory)
    raw.refuses(1, raw.zero)


def test_the_rules_on_capture(raw):
    raw.refuses(900, partial(raw.call, "cuStreamBeginCapture", None, GLOBAL))
    raw.refuses(401, raw.end)
    for mode, breaker in [
        (GLOBAL, partial(raw.in_thread, raw.allocate)),
        (THREAD_LOCAL, raw.allocate),
        (RELAXED, partial(raw.call, "cuStreamQuery", raw.stream)),
    ]:
        raw.begin(mode)
        raw.refuses(401, partial(raw.begin, mode))
        raw.refuses(900, breaker)
        raw.refuses(901, raw.zero)
        raw.refuses(901, raw.end)
    raw.begin(THREAD_LOCAL)
    raw.in_thread(raw.allocate)
    raw.refuses(908, partial(raw.in_thread, raw.end))
    event = raw.get("cuEventCreate", c_void_p, 2)
    raw.call("cuEventRecord", event, raw.stream)
    assert raw.end()
    raw.refuses(907, partial(raw.call, "cuEventQuery", event))


def test_calls_that_would_block_are_found(standin, raw):
    pageable = ctypes.create_string_buffer(16)
    raw.call("cuMemcpyDtoHAsync", pageable, raw.memory, 16, raw.stream)
    raw.call("cuMemFree", raw.allocate())
    for _ in range(1025):
        raw.zero()
    assert standin.take_findings() == [
        "a copy to pageable memory blocks",
        "cuMemFree_v2: blocks until the device has worked",
        "a full queue: blocks until the device has worked",
    ]
