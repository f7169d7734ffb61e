"""Oclgrind interprets the kernels, and finds no race, stray access or uninitialised read.

Run as a module, this file is the program that it watches.
"""

import os
import re
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from pipeline.kernels.gpu import cases, device, opencl
from pipeline.kernels.gpu.attention import AttentionKind
from pipeline.kernels.gpu.ops import GpuOps, compare
from pipeline.kernels.gpu.recurrent import ScanKind
from pipeline.kernels.interface import Mlp, Norm
from pipeline.kernels.random_weights import random_matrix
from tests.gpu.tools import require
from tests.processes import ROOT

pytestmark = pytest.mark.slow


def one_row(ops):
    x, weight = (ops.upload(np.ones(shape, np.float32)) for shape in ((1, 32), 32))
    return [ops.download(ops.select(ops.normed(x, Norm(weight, 1e-5)), [0]))]


def product(kind, columns, tokens, ops):
    """One group of threads, with a ragged end."""
    matrix = ops.matrix(random_matrix(kind, 13, columns))
    x = ops.upload(np.random.default_rng(0).standard_normal((tokens, columns), np.float32))
    return [ops.download(ops.linear(x, (matrix,))), ops.take_rows(matrix, [12])]


def mlp(tokens, ops):
    matrix = ops.matrix(random_matrix("Q4_0", 32, 32))
    x = ops.upload(np.random.default_rng(0).standard_normal((tokens, 32), np.float32))
    return [ops.download(ops.gated_mlp(x, Mlp(matrix, matrix, matrix), None, x))]


def products(kind, *shapes):
    return [partial(product, kind, columns, tokens) for columns, tokens in shapes]


def attention(kind, *batches):
    return [partial(cases._attention, kind, spans) for spans in batches]


# Oclgrind is slow, so these are the smallest inputs that take every kernel through each of its
# loops twice, in each way of reading weights and the cache. Other types differ in constants alone.
WORK = {
    "one row": [one_row],
    "norms": [cases._norms],
    "plain blocks": [
        *products("Q4_0", (2080, 1), (288, 3), (96, 33)),
        *(partial(mlp, tokens) for tokens in (1, 3)),
    ],
    "floats": products("F16", (75, 1), (75, 3)),
    "groups of 16, and offsets": products("Q2_K", (256, 1), (256, 3)),
    "grids": products("IQ1_M", (256, 1), (256, 3)),
    "experts": [cases._routes, partial(cases._experts, "Q8_0", 2)],
    "attention": attention(AttentionKind("f16", 8, 0, 3), [(70, 1), (0, 1)], [(510, 3)]),
    "several bundles": attention(AttentionKind("f16", 8, 0, 9), [(3, 1)], [(512, 1)]),
    "latent attention": attention(AttentionKind("q8_0", 40, 32, 2), [(64, 1)]),
    "scans": [partial(cases._scan, ScanKind(rule, 8)) for rule in ("delta", "mamba")],
}


def findings(tmp_path, work, *mistake):
    require(shutil.which("oclgrind"), "needs Oclgrind")
    log = tmp_path / "log"
    flags = ["--data-races", "--uninitialized", "--max-errors", "5", "--log", log]
    # Oclgrind lacks instructions that LLVM's optimiser and inliner bring in.
    flags += ["--build-options", "-cl-opt-disable -Dalways_inline=noinline"]
    done = subprocess.run(
        ["oclgrind", *flags, sys.executable, "-m", "tests.gpu.test_oclgrind", work, *mistake],
        cwd=ROOT,
        env=os.environ | {"PIPELINE_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    return log.read_text() + (done.stderr if done.returncode else "")


@pytest.mark.parametrize("work", WORK)
def test_nothing_is_found(tmp_path, work):
    found = findings(tmp_path, work)
    if found:
        pytest.fail(found[:1500])


@pytest.mark.parametrize(
    ("right", "wrong", "finding"),
    [
        ("if (THREAD == 0) scratch[0] =", "scratch[0] = THREAD +", "data race"),
        ("i < width", "i < width + 9999", "Invalid (read|write)"),
        ("float sum = 0;", "float sum = scratch[THREAD];", "[Uu]ninitialized value"),
    ],
)
def test_a_planted_mistake_is_found(tmp_path, right, wrong, finding):
    assert re.search(finding, findings(tmp_path, "one row", right, wrong))


def write_whole_buffers(simulator):
    """Oclgrind forgets what was initialised in a buffer when the host writes only a part of it."""
    write_part = simulator.write

    def write(buffer, offset, data):
        contents = simulator.read(buffer, 0, buffer.memory.size)
        contents[offset : offset + len(data)] = data
        write_part(buffer, 0, contents)

    simulator.write = write
    simulator.zero = lambda buffer, offset, size: write(buffer, offset, np.zeros(size, np.uint8))
    simulator.copy = lambda to, at, *source: write(to, at, simulator.read(*source))


def main(work, right="", wrong=""):
    read = device.read_source
    device.read_source = lambda file: read(file).replace(
        right, wrong if file == "rows.h" else right
    )
    simulator = opencl.open_device(0)
    assert "Oclgrind" in simulator.info.model
    write_whole_buffers(simulator)
    ops = GpuOps(simulator, checked=False)
    for run in WORK[work]:
        compare(ops, cases.Case(work, run))


if __name__ == "__main__":
    main(*sys.argv[1:])
