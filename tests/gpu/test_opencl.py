"""The kernels on PoCL give the CPU's bits, a wrong one is refused, and faults are named."""

import numpy as np
import pytest

from pipeline.errors import DeviceError, KernelError
from pipeline.kernels.gpu import device, opencl
from pipeline.kernels.gpu import ops as gpu_ops
from pipeline.kernels.gpu.attention import AttentionKind
from pipeline.kernels.gpu.cases import cases_for, every_need
from pipeline.kernels.gpu.ops import GpuOps
from pipeline.kernels.gpu.products import Types
from pipeline.kernels.interface import AttentionSpec, ExpertBiases, Mlp, Norm, Routing, Run
from pipeline.kernels.native import NativeOps
from pipeline.kernels.random_weights import random_matrix

pytestmark = pytest.mark.slow

Q8_0 = Types(("Q8_0",))
# PoCL compiles slowly. So a stack of three types is left to the CUDA emulator, and so are the types
# that are decoded much as another is.
ALIKE = (
    "Q4_1",
    "Q5_0",
    "Q5_K",
    "IQ4_NL",
    "IQ2_XXS",
    "Q2_0",
    "TQ2_0",
    "INT4_G32_BF16",
    "INT4_G64_BF16_B",
)
LEFT_OUT = Types(("F16", "IQ2_XS", "Q8_0")), *(Types((kind,)) for kind in ALIKE)
# The families' tests take the later kinds of attention through PoCL.
LEFT_OUT += tuple(
    need
    for need in every_need()
    if isinstance(need, AttentionKind) and (need.sparse or need.norms_values)
)
NEEDS = [need for need in every_need() if need not in LEFT_OUT]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.fixture
def fresh(pocl):
    """The same device, opened again, for tests that spoil it."""
    return opencl.open_device(int(pocl.info.name.partition(":")[2]))


@pytest.mark.parametrize("need", NEEDS, ids=str)
def test_the_results_equal_the_cpus(pocl, need):
    ops = GpuOps(pocl, checked=False)
    for case in cases_for(need):
        gpu_ops.compare(ops, case)


def test_values_that_are_not_finite_spoil_the_same_results(pocl):
    x, stored = normal(6, 64), random_matrix("Q8_0", 20, 64)
    x[1, 3], x[2, 40], x[3], x[4, :2], x[5] = np.nan, np.inf, 0, 3e38, 1e-42

    def results(ops):
        matrix, norm = ops.matrix(stored), Norm(ops.upload(normal(64)), 1e-5)
        parts = [x, *x[:, None]]
        made = [ops.linear(ops.upload(part), (matrix,), n) for part in parts for n in (None, norm)]
        return np.concatenate(list(map(ops.download, made)))

    expected = results(NativeOps(1))
    assert np.isnan(expected[:6]).all(axis=1).tolist() == [False, True, True, False, True, False]
    np.testing.assert_array_equal(results(GpuOps(pocl, checked=False)), expected)


def test_a_wrong_kernel_is_named_at_load_and_never_remembered(fresh, monkeypatch, tmp_path):
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path))
    read = device.read_source
    right, wrong = "1.0f / sqrtf(total", "1.0000001f / sqrtf(total"
    monkeypatch.setattr(device, "read_source", lambda file: read(file).replace(right, wrong))
    for _ in range(2):
        with pytest.raises(KernelError, match=r"on opencl:\d .* the kernel normalise"):
            GpuOps(fresh).prepare([random_matrix("Q8_0", 16, 32)])


def test_a_check_is_made_once_for_a_device_driver_and_release(pocl, monkeypatch, tmp_path):
    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path))
    compared = []
    monkeypatch.setattr(gpu_ops, "compare", lambda ops, case: compared.append(case))

    def checks(info, need=Q8_0):
        compared.clear()
        gpu_ops.require(info, lambda: None, need)
        return bool(compared)

    assert [checks(pocl.info), checks(pocl.info)] == [True, False]
    assert checks(pocl.info, Types(("Q4_0",)))
    assert checks(pocl.info._replace(driver="a newer one"))
    assert checks(pocl.info._replace(identity="its twin"))
    monkeypatch.setattr(gpu_ops, "_release", lambda: "the next")
    assert checks(pocl.info)


def test_a_second_start_loads_the_binary_that_the_first_saved(pocl, monkeypatch, tmp_path):
    import pyopencl

    monkeypatch.setenv("PIPELINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(opencl, "_POCL", "a driver with a cache of its own")
    program, from_source, x = pyopencl.Program, [], normal(3, 5)

    def noting(context, first, *more):
        from_source.append(isinstance(first, str))
        return program(context, first, *more)

    def start():
        ops = GpuOps(opencl.open_device(int(pocl.info.name.partition(":")[2])), checked=False)
        assert (ops.download(ops.select(ops.upload(x), [2, 0])) == x[[2, 0]]).all()

    monkeypatch.setattr(pyopencl, "Program", noting)
    start()
    start()
    (saved,) = tmp_path.rglob("gpu-kernels/*")
    saved.write_bytes(saved.read_bytes()[:-1])
    start()
    assert from_source == [True, False, True]


def test_weights_keep_their_stored_size(pocl):
    ops = GpuOps(pocl, checked=False)
    for need in every_need():
        if isinstance(need, Types):
            stored = random_matrix(need.names[0], 256, 512)
            assert ops.matrix_bytes(stored) <= 1.04 * stored.read(0, 256).nbytes


def test_pages_return_to_their_pool_and_survive_its_growth(pocl):
    pool = GpuOps(pocl, checked=False).page_pool(AttentionSpec(1, 1, 2, 1.0, 0, "f32"))
    dumps = [np.full(4, n, "<f4").tobytes() for n in range(40)]
    pages = [pool.load(dump) for dump in dumps]
    assert [pool.dump(page, 1) for page in pages] == dumps
    buffer, pages = pool.buffer, None
    pages = [pool.new() for _ in range(40)]
    assert (pool.buffer, len(set(pages))) == (buffer, 40)


def test_arguments_that_do_not_fit_never_reach_a_kernel(pocl):
    ops = GpuOps(pocl, checked=False)
    x, stored = ops.upload(normal(2, 32)), random_matrix("Q8_0", 32, 32)
    matrix, spec = ops.matrix(stored), AttentionSpec(2, 1, 8, 1.0, 0, "f32")
    page, mlp = ops.page_pool(spec).new(), Mlp(matrix, matrix, matrix)
    apart = [mlp, Mlp(ops.matrix(stored), matrix, matrix)]
    routes = ops.upload_routes(np.int32([[0], [1]]), normal(2, 1))
    for call, message in [
        (lambda: ops.linear(ops.upload(normal(2, 64)), (matrix,)), "wrong size"),
        (lambda: ops.linear(x, (matrix,), bias=x), "wrong size"),
        (lambda: ops.take_rows(matrix, [32]), "no such row"),
        (lambda: ops.fill(matrix, 32, stored.read(0, 16)), "do not fit"),
        (lambda: ops.matrix_in(stored, ops.memory(256), 0), "wrong size"),
        (lambda: ops.plan([[Run([page], 63, 2)]]), "too few pages"),
        (lambda: ops.attend(x, spec, None, ops.plan([[Run([page], 0, 3)]])[0]), "wrong size"),
        (lambda: ops.route(x, Routing(32, 33)), "not supported"),
        (lambda: ops.upload_routes(np.int32([[1, 0]]), normal(1, 2)), "out of order"),
        (lambda: ops.expert_set(apart, ExpertBiases()), "one memory"),
        (lambda: ops.mixture(x, routes).finish(x), "not held"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not ops.launched


def test_memory_that_is_not_there_is_refused_and_the_device_goes_on(fresh):
    with pytest.raises(DeviceError, match=r"opencl:\d .* is out of memory"):
        fresh.allocate(fresh.info.memory + 1)
    buffer = fresh.allocate(8)
    fresh.zero(buffer, 0, 8)
    assert (fresh.read(buffer, 0, 8).tolist(), fresh.allocated()) == ([0] * 8, 8)
    del buffer
    assert fresh.allocated() == 0


def test_a_queue_that_never_moves_is_a_named_error(fresh, monkeypatch):
    import pyopencl

    monkeypatch.setattr(device, "PATIENCE_S", 0.05)
    buffer, never = fresh.allocate(8), pyopencl.UserEvent(fresh._context)
    pyopencl.enqueue_barrier(fresh._queue, wait_for=[never])
    try:
        for call in lambda: fresh.read(buffer, 0, 8), lambda: fresh.allocate(8):
            with pytest.raises(DeviceError, match=r"is stuck: it has finished nothing for 0\.05 s"):
                call()
    finally:
        never.set_status(pyopencl.command_execution_status.COMPLETE)
