"""The CUDA host, against the stand-in driver, whose fixture fails a test that breaks a rule."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeline.errors import DeviceError, InputError, KernelError
from pipeline.kernels.gpu import cuda, nvrtc
from pipeline.kernels.gpu.device import variant
from tests.gpu.cuda.probes import download, probe, scaling, upload

ONES = np.ones(100, np.float32)


@pytest.fixture
def device(standin, monkeypatch):
    monkeypatch.setattr(cuda, "_STAGING_BYTES", 4096)
    return standin.open(90, memory=64 << 20)


def test_listing_devices_opens_no_context(standin):
    standin.plug(90, 121, 52, memory=3 << 30)
    standin.start_counting()
    first, spark, old = cuda.devices()
    assert first[:3] == ("cuda:0", "Emulated sm_90", "CUDA 12.4, NVRTC 12.99")
    assert (first.memory, first.shares_memory, spark.shares_memory) == (3 << 30, False, True)
    assert len({first.identity, spark.identity, old.identity}) == 3
    assert standin.count("cuDevicePrimaryCtxRetain") == 0
    assert cuda.open_device(0) is cuda.open_device(0)
    with pytest.raises(InputError, match=r"Cannot use cuda:2 \(Emulated sm_52\).*Pascal"):
        cuda.open_device(2)
    with pytest.raises(InputError, match="no device cuda:3: the driver lists 3"):
        cuda.open_device(3)
    standin.plug()
    assert cuda.devices() == []


def test_what_is_missing_is_named(standin, monkeypatch, tmp_path):
    standin.plug(90, driver=11080)
    with pytest.raises(InputError, match=r"is for CUDA 11\.8\. Update it"):
        cuda.devices()
    with pytest.raises(DeviceError, match=r"Cannot open cuda:0 .*out of memory"):
        standin.open(90, memory=0)
    monkeypatch.setattr(cuda, "LIBRARY", str(tmp_path / "libcuda.so.1"))
    with pytest.raises(InputError, match="needs NVIDIA's driver"):
        cuda.devices()
    monkeypatch.undo()
    monkeypatch.setattr(nvrtc, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pipeline-run\[cuda\]"):
        cuda.devices()


def test_a_new_process_finds_the_libraries_without_torch(standin):
    program = (
        "import sys; from pipeline.kernels.gpu import cuda;"
        "print(cuda.open_device(1).info.model, 'torch' in sys.modules)"
    )
    environment = os.environ | standin.environment(90, 61)
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed == "Emulated sm_61 False\n"


def test_commands_run_in_order_whatever_their_size(device):
    random = np.random.default_rng(0)
    expected = random.integers(0, 256, 50_000, np.uint8)
    buffer = upload(device, expected)
    for _ in range(300):
        size = int(random.choice([0, 1, 300, 4096, 4097, 20_000]))
        at, source = int(random.integers(5_000)), 25_000 + int(random.integers(5_000))
        match random.integers(8):
            case 0:
                assert (device.read(buffer, at, size) == expected[at : at + size]).all()
            case 1:
                device.zero(buffer, at, size)
                expected[at : at + size] = 0
            case 2:
                device.copy(buffer, at, buffer, source, size)
                expected[at : at + size] = expected[source : source + size]
            case _:
                data = expected[at : at + size] = random.integers(0, 256, size, np.uint8)
                device.write(buffer, at, data)
                data[:] = 0
    assert (download(device, buffer, np.uint8) == expected).all()
    with pytest.raises(ValueError, match="outside a buffer of 50000"):
        device.zero(buffer, 49_999, 2)


def test_each_kind_of_argument_arrives(device):
    x = upload(device, ONES)
    device.launch(scaling(device, x, 2.5, None, -7))
    device.launch(scaling(device, x, np.float32(2), upload(device, ONES), np.int64(3)))
    assert (download(device, x) == -5).all()


def test_a_graph_runs_only_when_called_and_keeps_its_buffers(standin, device):
    x, more = upload(device, ONES), upload(device, ONES)
    replay = device.graph([scaling(device, x, 2.0), scaling(device, x, 1.0, more)])
    more = weakref.ref(more)
    assert (download(device, x) == 1).all()
    standin.start_counting()
    replay()
    replay()
    del replay
    assert more() is None
    assert (download(device, x) == 7).all()
    names = "cuGraphLaunch", "cuLaunchKernel", "waits", "cuGraphExecDestroy", "cuMemFree"
    assert [standin.count(name) for name in names] == [2, 0, 1, 1, 1]


def test_a_refused_launch_ends_its_capture_and_spares_the_device(standin, device):
    x = upload(device, ONES)
    good = scaling(device, x, 2.0)
    with pytest.raises(DeviceError, match=r"cuda:0 .* failed: invalid argument"):
        device.graph([good, good._replace(groups=(1, 65536))])
    assert standin.take_findings() == ["cuLaunchKernel: the grid is past its limits"]
    device.graph([good])()
    assert (download(device, x) == 2).all()


def test_a_capture_takes_in_no_other_work_and_survives_frees(standin):
    standin.plug(90, 86)
    device, other = cuda.open_device(0), cuda.open_device(1)
    x, y = upload(device, ONES), upload(device, ONES)
    garbage = [device.allocate(8), other.allocate(8), device.allocate(8), other.allocate(8)]
    launch = scaling(device, x, 2.0)
    writer = threading.Thread(target=device.write, args=(y, 0, (3 * ONES).view(np.uint8)))

    class Interrupted(list):
        def __iter__(self):
            yield launch
            if garbage:
                writer.start()
                with ThreadPoolExecutor() as pool:
                    pool.submit(garbage.__delitem__, slice(2)).result()
                garbage.clear()
            yield launch

    replay = device.graph(Interrupted())
    writer.join()
    assert (download(device, y) == 3).all()
    device.zero(y, 0, y.size)
    replay()
    assert (download(device, x) == 4).all()
    assert (download(device, y) == 0).all()
    assert (device.allocated(), other.allocated()) == (800, 0)


def test_threads_write_while_another_launches(device):
    x = upload(device, 0 * ONES)
    step = scaling(device, x, 1.0, None, 1)

    def fill(seed):
        data = np.random.default_rng(seed).integers(0, 256, 9000, np.uint8)
        return (download(device, upload(device, data), np.uint8) == data).all()

    with ThreadPoolExecutor(3) as pool:
        filled = pool.map(fill, range(60))
        for _ in range(200):
            device.launch(step)
            device.graph([step])()
        assert all(filled)
    assert (download(device, x) == 400).all()


def test_memory_is_freed_after_the_work_on_it(standin, device):
    device.allocate(1 << 20)
    assert (device.allocated(), device.free_memory()) == (0, 64 << 20)
    x, large = upload(device, ONES), device.allocate(40 << 20)
    device.zero(large, 0, 400)
    device.copy(x, 0, large, 0, 400)
    standin.start_counting()
    del large
    assert (standin.count("cuMemFree"), standin.count("waits")) == (0, 0)
    assert (device.allocated(), device.free_memory()) == (400, (64 << 20) - 400)
    large = device.allocate(40 << 20)
    assert (download(device, x) == 0).all()
    assert large.handle % 256 == 0


def test_no_memory_is_named_and_spares_the_device(device):
    for size in (65 << 20, 1 << 70):
        with pytest.raises(DeviceError, match=r"cuda:0 \(Emulated sm_90\) is out of memory: .*64"):
            device.allocate(size)
    assert (download(device, upload(device, ONES)) == 1).all()


def every_call(device, x, launch, replay):
    return [
        device.wait,
        device.free_memory,
        replay,
        lambda: device.allocate(1),
        lambda: device.write(x, 0, np.zeros(4, np.uint8)),
        lambda: device.read(x, 0, 4),
        lambda: device.copy(x, 0, x, 4, 4),
        lambda: device.zero(x, 0, 4),
        lambda: device.compile(probe("scale")),
        lambda: device.launch(launch),
        lambda: device.graph([launch]),
    ]


@pytest.mark.parametrize("fault", ["lost", "stuck"])
def test_a_lost_or_stuck_device_says_so_at_every_call(standin, device, monkeypatch, fault):
    monkeypatch.setattr(cuda, "PATIENCE_S", 0.02)
    x = upload(device, ONES)
    launch = scaling(device, x, 2.0)
    calls = every_call(device, x, launch, device.graph([launch]))
    device.launch(launch)
    standin.lose() if fault == "lost" else standin.hang_after(0)
    for call in calls:
        with pytest.raises(DeviceError, match=rf"cuda:0 \(Emulated sm_90\) is {fault}"):
            call()
        standin.start_counting()
    del calls, call, launch, x
    gc.collect()
    assert standin.count("cuCtxPushCurrent") == 0


@pytest.mark.parametrize("blocker", ["launches", "writes", "free", "load"])
def test_no_call_blocks_behind_a_kernel_that_never_returns(standin, device, monkeypatch, blocker):
    monkeypatch.setattr(cuda, "PATIENCE_S", 0.02)
    x = upload(device, ONES)
    launch = scaling(device, x, 2.0)
    standin.hang_after(0)
    device.launch(launch)
    again = {
        "launches": lambda: device.launch(launch),
        "writes": lambda: device.write(x, 0, ONES.view(np.uint8)),
        "free": lambda: device.allocate(1) and None,
        "load": lambda: device.compile(probe("arrivals")),
    }[blocker]
    with pytest.raises(DeviceError, match=r"is stuck: it has finished nothing for 0\.02 seconds"):
        [again() for _ in range(2000)]


def test_a_long_queue_that_moves_is_not_stuck(standin, device, monkeypatch):
    """Each look at the clock takes a second, and each poll runs one command."""
    seconds = iter(range(10**6))
    clock = {"perf_counter": lambda: next(seconds), "sleep": lambda seconds: None}
    monkeypatch.setattr(cuda, "time", type("Clock", (), clock))
    x = upload(device, 0 * ONES)
    step = scaling(device, x, 1.0, None, 1)
    standin.slow_down()
    for _ in range(1200):
        device.launch(step)
    start = next(seconds)
    assert (download(device, x) == 1200).all()
    assert next(seconds) - start > cuda.PATIENCE_S


def test_kernels_are_cached_by_architecture_and_survive_damage(standin, monkeypatch, tmp_path):
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path))
    targets, compile_ = [], nvrtc.Nvrtc.compile

    def noting(self, variant, target):
        targets.append(target)
        return compile_(self, variant, target)

    monkeypatch.setattr(nvrtc.Nvrtc, "compile", noting)
    for architecture in (86, 86, 90):
        standin.open(architecture).compile(probe("scale"))
    for path in tmp_path.rglob("kernels/*"):
        path.write_bytes(path.read_bytes()[:-1])
    standin.open(86).compile(probe("scale"))
    standin.open(130, driver=13020).compile(probe("scale"))
    assert targets == ["sm_86", "sm_90", "sm_86", "compute_120"]


def test_a_kernel_that_does_not_compile_or_load_is_named(standin, device, tmp_path):
    (tmp_path / "broken.h").write_text("KERNEL broken(int n) { undeclared(n); }")
    with pytest.raises(
        KernelError, match=r"cuda:0 .* broken \(Q4_0\) does not compile.*undeclared"
    ):
        device.compile(variant(str(tmp_path / "broken.h"), "broken", "Q4_0"))
    with pytest.raises(KernelError, match=r"does not load the kernel scale.*error 222"):
        standin.open(130).compile(probe("scale"))
    assert standin.take_findings() == ["cuModuleLoadData: the PTX is newer than the driver"]
