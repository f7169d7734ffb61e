"""Oclgrind interprets the kernels, and finds no race, stray access or uninitialised read.

Run as a module, this file is the program that it watches.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest

from pipeline.kernels.gpu import check, device, opencl
from pipeline.kernels.gpu.attention import AttentionKind
from pipeline.kernels.gpu.cases import cases_for
from pipeline.kernels.gpu.experts import Routed
from pipeline.kernels.gpu.ops import GpuOps
from pipeline.kernels.gpu.products import Types
from pipeline.kernels.gpu.recurrent import ScanKind
from tests.gpu.tools import require
from tests.processes import ROOT

pytestmark = pytest.mark.slow

# Every kernel, and each way of reading weights and the cache. It takes about 30 kB of weights a
# second, so the other types, which differ in constants alone, are left to the CUDA emulator.
WORK = {
    "norms and plain blocks": (Types(("Q4_0",)), slice(None)),
    "floats": (Types(("F16",)), slice(1, 4)),
    "groups of 16, and offsets": (Types(("Q2_K",)), slice(1, 4)),
    "grids": (Types(("IQ1_M",)), slice(1, 3)),
    "experts": (Routed("Q8_0"), slice(3)),
    "attention": (AttentionKind("f16", 24, 0, 2), slice(None)),
    "latent attention": (AttentionKind("q8_0", 40, 32, 2), slice(3)),
    "the delta rule": (ScanKind("delta", 24), slice(None)),
    "mamba": (ScanKind("mamba", 24), slice(None)),
    "only norms": (Types(("Q4_0",)), slice(1)),
}


def findings(tmp_path, work, *mistake):
    require(shutil.which("oclgrind"), "needs Oclgrind")
    log = tmp_path / "log"
    flags = ["--data-races", "--uninitialized", "--check-api", "--max-errors", "5", "--log", log]
    done = subprocess.run(
        ["oclgrind", *flags, sys.executable, "-m", "tests.gpu.test_oclgrind", work, *mistake],
        cwd=ROOT,
        env=os.environ | {"PIPELINE_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    return log.read_text() + (done.stderr if done.returncode else "")


@pytest.mark.parametrize("work", list(WORK)[:-1])
def test_nothing_is_found(tmp_path, work):
    assert findings(tmp_path, work) == ""


@pytest.mark.parametrize(
    ("right", "wrong", "finding"),
    [
        ("sync_group();", "", "data race"),
        ("i < width", "i < width + 9999", "Invalid (read|write)"),
        ("float sum = 0;", "float sum = scratch[THREAD];", "Uninitialized value"),
    ],
)
def test_a_planted_mistake_is_found(tmp_path, right, wrong, finding):
    assert re.search(finding, findings(tmp_path, "only norms", right, wrong))


def main(work, right="", wrong=""):
    read = device.read_source
    device.read_source = lambda file: read(file).replace(
        right, wrong if file == "rows.h" else right
    )
    simulator = opencl.open_device(0)
    assert "Oclgrind" in simulator.info.model
    ops, (kind, which) = GpuOps(simulator, checked=False), WORK[work]
    for case in list(cases_for(kind))[which]:
        check.compare(ops, case)


if __name__ == "__main__":
    main(*sys.argv[1:])
