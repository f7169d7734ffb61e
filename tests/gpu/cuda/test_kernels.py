"""The kernels on emulated CUDA lanes give the CPU's bits, on each architecture's path."""

import pytest

from pipeline.errors import DeviceError, KernelError
from pipeline.kernels.gpu import device, nvrtc
from pipeline.kernels.gpu.cases import cases_for, every_need
from pipeline.kernels.gpu.experts import Routed
from pipeline.kernels.gpu.ops import GpuOps, compare
from pipeline.kernels.gpu.products import Types

Q4_0, Q4_K, Q6_K = (Types((name,)) for name in ("Q4_0", "Q4_K", "Q6_K"))

# Before sm_80, only the products differ: sm_75 has smaller tensor cores and no asynchronous copies,
# sm_61 has no tensor cores, and sm_60 no dp4a. They take groups of 32 and 16, and offsets or none.
QUICK = [(90, Q4_0)]
SLOW = [
    *((90, need) for need in every_need() if need != Q4_0),
    *((75, need) for need in (Q4_0, Q4_K, Q6_K, Types(("IQ2_XS",)), Routed())),
    *((61, need) for need in (Q4_K, Q6_K)),
    (60, Types(("Q8_0",))),
]


def run_cases(standin, architecture, need):
    ops = GpuOps(standin.open(architecture), checked=False)
    for case in cases_for(need):
        compare(ops, case)


@pytest.mark.parametrize(
    ("architecture", "need"),
    [*QUICK, *(pytest.param(*one, marks=pytest.mark.slow) for one in SLOW)],
    ids=str,
)
def test_the_results_equal_the_cpus(standin, architecture, need):
    run_cases(standin, architecture, need)


def plant(monkeypatch, right, wrong):
    """Changes the one place where the kernels' text has `right`."""
    read, changed = device.read_source, set()

    def read_with_mistake(file):
        text = read(file)
        changed.update((file, n) for n in range(text.count(right)))
        assert len(changed) <= 1
        return text.replace(right, wrong)

    for module in device, nvrtc:
        monkeypatch.setattr(module, "read_source", read_with_mistake)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "right", "wrong"),
    [
        (90, "upper.x, lower.x, upper.y, lower.y", "upper.x, upper.y, lower.x, lower.y"),
        (75, "m8n8k16(sums + 2, lower", "m8n8k16(sums + 1, lower"),
        (90, "int half = 8; half > 0; half /= 2", "int half = 1; half < 16; half *= 2"),
        (60, "(sum, values, codes, 2)", "(sum, codes, values, 2)"),
    ],
)
def test_a_wrong_layout_is_refused(standin, monkeypatch, architecture, right, wrong):
    plant(monkeypatch, right, wrong)
    with pytest.raises(KernelError, match=r"cuda:0 .* does not give the results of the CPU"):
        run_cases(standin, architecture, Q4_0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "finding"),
    [
        ("        await_copies();\n", "", "matmul: shared byte"),
        ("sync_group();\n        if (THREAD < PANEL", "if (THREAD < PANEL", "matvec: a race"),
    ],
)
def test_a_missing_wait_or_barrier_is_found(standin, monkeypatch, right, wrong, finding):
    plant(monkeypatch, right, wrong)
    with pytest.raises(DeviceError, match="is lost"):
        run_cases(standin, 90, Q4_0)
    (found,) = standin.take_findings()
    assert found.startswith(finding)
