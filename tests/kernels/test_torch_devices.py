"""Choosing a device, keeping every tensor on it, and being called from another thread."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from pipeline.errors import InputError
from pipeline.kernels.block_types import SAMPLE_TYPES
from pipeline.kernels.interface import AttentionSpec, ExpertBiases, Mlp, Norm, Routing, Run
from pipeline.kernels.torch_ops import TorchOps
from pipeline.kernels.torch_ops import base as ops_module
from pipeline.kernels.torch_ops.devices import find_device
from tests.kernels.random_weights import random_matrix
from tests.kernels.torch_mock_gpu import DEVICE, MisplacedError, MockGpu
from tests.kernels.torch_probes import normal, relative_error

CACHE_TYPES = ("f32", "f16", "q8_0")


def use_weights(ops, type):
    """Every op that takes a matrix. Returns their results on the host."""
    matrix = ops.matrix(random_matrix(type, 256, 256)[0])
    norm = Norm(ops.upload(normal(256)), 1e-5)
    x = ops.select(ops.upload(normal(4, 256)), [3, 0, 1])
    y = ops.linear(x, (matrix, matrix), norm, ops.upload(normal(512)), ops.upload(normal(3, 512)))
    z = ops.add_normed(x, ops.gated_mlp(x, Mlp(matrix, matrix, matrix), norm, x, 0.5), norm)
    return [ops.download(y), ops.download(z), ops.take_rows(matrix, [255, 0, 70])]


def use_cache(ops, cache_type):
    norm = Norm(ops.upload(normal(40)), 1e-5)
    spec = AttentionSpec(4, 2, 40, 0.1, 30, cache_type, norm, norm)
    first, second = ([ops.page_pool(spec).new(), ops.page_pool(spec).new()] for _ in range(2))
    runs = [Run(first, 0, 70), Run(second, 0, 1), Run(first, 60, 9)]
    qkv, rotation = ops.upload(normal(80, 320)), ops.upload(normal(80, 40))
    return ops.download(ops.attend(qkv, spec, rotation, runs))


def use_experts(ops):
    matrices = [ops.matrix(random_matrix("Q8_0", 32, 32, seed)[0]) for seed in range(8)]
    biases = ExpertBiases(*(ops.upload(normal(8, 32)) for _ in range(3)))
    experts = ops.expert_set([Mlp(matrix, matrix, matrix) for matrix in matrices], biases)
    routing = Routing(8, 3, True, True, 2.5, 4, 2, ops.upload(normal(8)))
    x, routes = ops.upload(normal(5, 32)), ops.route(ops.upload(normal(5, 8)), routing)
    return ops.download(ops.run_experts(x, experts, routes, x))


def check_weights_against_cpu(found, type):
    for result, exact in zip(found, use_weights(TorchOps(), type), strict=True):
        assert relative_error(result, exact) < 1e-5


@pytest.fixture
def on_mock_gpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ops_module, "find_device", lambda name: DEVICE)
        return TorchOps()


@pytest.mark.parametrize("type", SAMPLE_TYPES)
def test_weights_and_products_stay_on_the_device(on_mock_gpu, type):
    with MockGpu() as gpu:
        found = use_weights(on_mock_gpu, type)
    assert gpu.downloads == len(found)
    check_weights_against_cpu(found, type)


@pytest.mark.parametrize("cache_type", CACHE_TYPES)
def test_attention_stays_on_the_device(on_mock_gpu, cache_type):
    with MockGpu() as gpu:
        found = use_cache(on_mock_gpu, cache_type)
    assert gpu.downloads == 1
    np.testing.assert_allclose(found, use_cache(TorchOps(), cache_type), atol=1e-5)


def test_experts_stay_on_the_device_but_for_their_ids(on_mock_gpu):
    with MockGpu() as gpu:
        found = use_experts(on_mock_gpu)
    assert gpu.downloads == 2
    np.testing.assert_allclose(found, use_experts(TorchOps()), atol=1e-5)


@pytest.mark.parametrize(
    "slip",
    [
        lambda x: x + torch.from_numpy(np.ones(3, np.float32)),
        lambda x: torch.arange(3).to(x.device),
        lambda x: (x.cpu() * 2).to(x.device),
        lambda x: x.double(),
        lambda x: x.sum().item(),
    ],
    ids=["mixed", "made on the host", "computed on the host", "float64", "stall"],
)
def test_the_mock_gpu_catches_slips(on_mock_gpu, slip):
    with MockGpu():
        x = on_mock_gpu.upload(normal(3))
        with pytest.raises(MisplacedError):
            slip(x)


def test_the_mock_gpu_catches_a_table_left_on_the_host(on_mock_gpu, monkeypatch):
    monkeypatch.setattr(on_mock_gpu._tables, "_device", torch.device("cpu"))
    with MockGpu(), pytest.raises(MisplacedError, match="index_select"):
        use_weights(on_mock_gpu, "IQ2_XS")


@pytest.fixture(params=["cuda", "mps"])
def on_real_gpu(request):
    last = max(torch.cuda.device_count() - 1, 0)
    try:
        return TorchOps(f"cuda:{last}" if request.param == "cuda" else "mps")
    except InputError as error:
        pytest.skip(str(error))


def test_a_real_gpu_agrees_with_the_cpu(on_real_gpu):
    with ThreadPoolExecutor(1) as thread:
        for type in SAMPLE_TYPES:
            found = thread.submit(use_weights, on_real_gpu, type).result()
            check_weights_against_cpu(found, type)
        for cache_type in CACHE_TYPES:
            result = thread.submit(use_cache, on_real_gpu, cache_type).result()
            assert relative_error(result, use_cache(TorchOps(), cache_type)) < 1e-3
    for index in range(torch.cuda.device_count() - 1):
        assert not torch._C._cuda_hasPrimaryContext(index)


def pretend_cuda(monkeypatch, count, built=True):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)


@pytest.mark.parametrize(
    ("name", "count", "built", "message"),
    [
        ("cuda", 0, False, "cuda:0: torch .* was built without CUDA"),
        ("cuda", 0, True, "sees no GPU"),
        ("cuda:1", 1, True, "cuda:1: torch sees only 1 GPU, cuda:0"),
        ("cuda:300", 2, True, "only 2 GPUs, cuda:0 to cuda:1"),
        *((name, 2, True, "unknown device") for name in ("", "gpu", "meta", "cuda:", "cuda:-1")),
    ],
)
def test_a_missing_device_is_explained(monkeypatch, name, count, built, message):
    pretend_cuda(monkeypatch, count, built)
    with pytest.raises(InputError, match=message):
        TorchOps(name)


@pytest.mark.parametrize(("built", "message"), [(False, "without MPS"), (True, "no Metal GPU")])
def test_missing_mps_is_explained(monkeypatch, built, message):
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: built)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match=message):
        TorchOps("mps")


def test_names(monkeypatch):
    pretend_cuda(monkeypatch, 2)
    assert [str(find_device(name)) for name in ("cuda", "CUDA:1")] == ["cuda:0", "cuda:1"]
    assert (TorchOps().backend, TorchOps().isa) == ("torch", "cpu")


def test_only_the_given_gpu_is_selected(monkeypatch):
    touched = []
    pretend_cuda(monkeypatch, 2)
    monkeypatch.setattr(torch.cuda, "set_device", touched.append)
    ops = TorchOps("cuda:1")
    ops.download(torch.zeros(1))
    assert ops.isa == "cuda:1"
    assert touched == [torch.device("cuda:1")]


def test_tf32_is_turned_off():
    torch.set_float32_matmul_precision("high")
    TorchOps()
    assert torch.get_float32_matmul_precision() == "highest"


def test_any_thread_gets_the_thread_count_and_may_write_any_page():
    before = torch.get_num_threads()
    torch.set_num_threads(before)  # a new thread starts with the count that any thread set last
    ops = TorchOps(threads=before + 1)
    spec = AttentionSpec(1, 1, 2, 1.0, 0, "f32")

    def step(page, qkv, rotation):
        y = ops.attend(qkv, spec, rotation, [Run([page], 0, 1)])
        return ops.download(y).tolist(), torch.get_num_threads(), torch.is_grad_enabled()

    try:
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(torch.get_num_threads).result() == before
            with torch.inference_mode():
                made = (
                    ops.page_pool(spec).new(),
                    ops.upload(np.arange(6)[None]),
                    ops.upload(normal(1, 2)),
                )
            assert thread.submit(step, *made).result() == ([[4, 5]], before + 1, True)
    finally:
        torch.set_num_threads(before)
    with pytest.raises(InputError, match="at least 1, not 0"):
        TorchOps(threads=0)
