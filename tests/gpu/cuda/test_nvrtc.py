"""What the real NVRTC makes of the kernels."""

import os
import re
from functools import cache
from types import SimpleNamespace

import pytest

from pipeline.errors import InputError, KernelError
from pipeline.kernels.gpu import nvrtc
from pipeline.kernels.gpu.cases import every_need
from pipeline.kernels.gpu.device import variant
from pipeline.kernels.gpu.products import Types
from tests.gpu.cuda.variants import variants_for
from tests.gpu.tools import require

ARCHITECTURES = 60, 61, 75, 86, 90, 120
HOT = "matvec", "matmul", "attend"
DEMANDING_TYPES = "Q2_K", "Q5_K", "IQ2_XS", "NVFP4_S", "INT8_G64_F32_B"

# Without .rn, a float operation may be fused with another later on.
INEXACT = re.compile(r"\S+\.(?:approx|ftz|full)\b\S*|\b(?:add|sub|mul|mad)\.f32")


@pytest.fixture(scope="module")
def versions():
    try:
        return nvrtc.installed()
    except InputError as error:
        require(False, str(error))


def faults_of(versions, kind, architecture):
    """What is wrong with the kernel for each version of NVRTC that knows the architecture."""
    faults = []
    for version in (one for one in versions if architecture in one.architectures):
        compiled = version.compile(kind, f"sm_{architecture}", "--ptxas-options=-v")
        assert compiled.cubin.startswith(b"\x7fELF")
        faults += sorted(set(INEXACT.findall(compiled.ptx.decode())))
        sizes = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", compiled.log)
        if kind.name in HOT and sizes.groups() != ("0", "0"):
            faults.append(sizes[0])
    return faults


@cache
def variants_on(architecture):
    """One architecture gets every kernel. Unless asked, the others get those nearest to a spill."""

    def is_chosen(need):
        if isinstance(need, Types):
            return need.names in [(kind,) for kind in DEMANDING_TYPES]
        return getattr(need, "cache_type", "q8_0") == "q8_0"

    is_whole = architecture == 86 or os.environ.get("PIPELINE_EVERY_KERNEL") == "1"
    return variants_for(*(need for need in every_need() if is_whole or is_chosen(need)))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_kernels_compile_exactly_and_without_spills(versions, architecture):
    known = any(architecture in version.architectures for version in versions)
    require(known, f"no installed NVRTC knows sm_{architecture}")
    faults = [(kind, faults_of(versions, kind, architecture)) for kind in variants_on(architecture)]
    assert [(kind.label, found) for kind, found in faults if found] == []


def matmul():
    return next(kind for kind in variants_for(Types(("Q4_0",))) if kind.name == "matmul")


@pytest.mark.parametrize(
    ("architecture", "instructions"),
    [
        (90, {"dp4a", "mma.sync.aligned.m16n8k32", "cp.async"}),
        pytest.param(75, {"dp4a", "mma.sync.aligned.m8n8k16"}, marks=pytest.mark.slow),
        pytest.param(61, {"dp4a"}, marks=pytest.mark.slow),
    ],
)
def test_a_product_uses_what_its_architecture_has(versions, architecture, instructions):
    compiler = nvrtc.compiler_for(architecture, 13, versions)
    ptx = compiler.nvrtc.compile(matmul(), compiler.target).ptx.decode()
    assert set(re.findall(r"dp4a|mma\.sync\.aligned\.\w+|cp\.async", ptx)) == instructions


def test_spills_and_inexact_instructions_would_be_seen(versions, tmp_path):
    (tmp_path / "careless.h").write_text(
        "KERNEL attend(float *x, int n) {"
        "    float own[99]; for (int i = 0; i < n; i++) own[i] = x[i];"
        "    x[0] = __expf(own[n / 2]);"
        "}"
    )
    faults = faults_of(versions[:1], variant(str(tmp_path / "careless.h"), "attend"), 90)
    assert any("ex2.approx" in fault for fault in faults)
    assert "stack frame" in faults[-1]
    (tmp_path / "careless.h").write_text("KERNEL attend(int n) { undeclared(n); }")
    with pytest.raises(KernelError, match=r"attend does not compile: .*undeclared"):
        versions[0].compile(variant(str(tmp_path / "careless.h"), "attend"), "sm_90")


def test_the_version_and_target_suit_the_device_and_its_driver():
    old = SimpleNamespace(version=(12, 4), architectures=[52, 60, 61, 75, 86, 90])
    new = SimpleNamespace(version=(13, 0), architectures=[75, 86, 90, 120])
    for architecture, driver, installed, expected in [
        (90, 13, [new, old], (new, "sm_90")),
        (90, 12, [new, old], (old, "sm_90")),
        (61, 13, [new, old], (old, "sm_61")),
        (120, 12, [new, old], (old, "compute_90")),
        (130, 14, [new, old], (new, "compute_120")),
    ]:
        assert nvrtc.compiler_for(architecture, driver, installed) == expected
    for architecture, driver in (61, 13), (90, 12):
        with pytest.raises(InputError, match="needs NVRTC 12"):
            nvrtc.compiler_for(architecture, driver, [new])
