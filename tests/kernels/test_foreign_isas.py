"""Instruction sets and systems that this machine lacks, under emulation, against its own."""

import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pipeline.kernels import _native
from pipeline.kernels.block_types import FLOAT_TYPES, SAMPLE_TYPES
from pipeline.kernels.interface import (
    ACTIVATIONS,
    Activation,
    AttentionSpec,
    Choice,
    ExpertBiases,
    Mlp,
    Norm,
    Routing,
    Run,
    ScanRun,
    ScanSpec,
)
from pipeline.kernels.native import NativeOps, grid_codes, usable_isas
from tests.kernels.random_scans import random_rows, random_scan
from tests.kernels.random_weights import random_matrix
from tests.processes import ROOT

HERE, SOURCES = Path(__file__).parent / "foreign", ROOT / "pipeline" / "kernels" / "csrc"
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread", f"-I{SOURCES}"]

pytestmark = pytest.mark.slow


def need(available, what):
    if not available:
        (pytest.fail if os.environ.get("PIPELINE_REQUIRE_EMULATORS") else pytest.skip)(what)


def build(folder, compiler, isas, flags_for):
    """Only these instruction sets are compiled, since each takes a while."""

    def is_wanted(source):
        return not source.name.startswith("isa_") or any(
            f'TABLE("{isa}")' in source.read_text() for isa in isas
        )

    def compile_one(source):
        target = folder / f"{source.stem}.o"
        subprocess.run(
            [compiler, *FLAGS, *flags_for(source.name), "-c", source, "-o", target], check=True
        )
        return target

    sources = [path for path in SOURCES.glob("*.c") if not path.name.startswith("module")]
    absent = [re.search(r"Kernels (\w+) =", s.read_text())[1] for s in sources if not is_wanted(s)]
    stubs = "".join(f'const Kernels {name} = {{.name = ""}};\n' for name in absent)
    (folder / "absent.c").write_text(f'#include "kernels.h"\n{stubs}')
    sources = [*filter(is_wanted, sorted(sources)), folder / "absent.c", HERE / "runner.c"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    libraries = ["-lm", "-lws2_32"] if "mingw" in compiler else ["-lm"]
    subprocess.run(
        [compiler, "-static", "-pthread", *objects, *libraries, "-o", folder / "runner"], check=True
    )
    return folder / "runner"


@pytest.fixture(scope="module")
def cases():
    """For each case: the runner's input, and what this machine's kernels make of it."""
    if usable_isas()[0] == "portable":
        pytest.skip("the comparison needs a processor with fused multiply-add")
    ops, random, made = NativeOps(1), np.random.default_rng(0), {}
    for kind in SAMPLE_TYPES:
        size = 75 if kind in FLOAT_TYPES else 768 if kind in ("Q4_0", "Q6_K") else 256
        stored = random_matrix(kind, size, size)[0]
        weight, x = np.split(random.standard_normal((31, size), np.float32), [1])
        m, norm = ops.matrix(stored), Norm(weight, 1e-5)
        data = [
            f"products {kind} {size} 30\n".encode(),
            grid_codes(kind),
            stored.read(0, size),
            weight,
            x,
        ]
        results = [ops.take_rows(m, [size - 1]), ops.linear(x, (m,), norm)]
        for activation in ACTIVATIONS:
            mlp = Mlp(None if activation == "relu2" else m, m, m, Activation(activation, 1))
            results.append(ops.gated_mlp(x[:3], mlp, norm, None))
        routes = ops.route(x.ravel()[: 30 * 6].reshape(30, 6), Routing(6, 3))
        experts = ops.expert_set([Mlp(m, m, m)] * 6, ExpertBiases())
        if size < 256 or kind == "Q4_K":
            results.append(ops.run_experts(x, experts, routes, np.zeros_like(x)))
        made[kind] = data, results
    for cache, dim in ("f32", 64), ("f16", 72), ("q8_0", 40):
        spec = AttentionSpec(5, 1, dim, 0.25, 90, cache)
        qkv, rotation = (random.standard_normal((530, n), np.float32) for n in (7 * dim, dim))
        run = Run([ops.page_pool(spec).new() for _ in range(9)], 0, 530)
        data = [f"attention {cache} {dim} 530\n".encode(), qkv, rotation]
        results = [ops.attend(qkv.copy(), spec, rotation, [run])]
        gated = spec._replace(heads=1, window=0, sinks=rotation[0, :1], gated=True, soft_cap=2)
        for other in gated, spec._replace(heads=3, window=0, latent=dim - 8):
            data.append(random.standard_normal((70, 4 * dim), np.float32))
            run = Run([ops.page_pool(other).new() for _ in range(2)], 0, 70)
            results.append(ops.attend(data[-1].copy(), other, rotation.reshape(-1, 8)[:70], [run]))
        made[cache] = data, results
    for cache in "f16", "q8_0":
        spec = AttentionSpec(5, 1, 40, 0.25, 0, cache, latent=40)
        qkv, runs = (
            random.standard_normal((150, 6 * 40), np.float32),
            [Run([ops.page_pool(spec).new() for _ in range(3)], 0, 150)],
        )
        keys, q, weights = (qkv.ravel()[: 150 * width].reshape(150, -1) for width in (40, 200, 5))
        ops.store(keys, spec, runs)
        chosen = ops.choose_positions(q, weights, spec, runs, Choice(70))
        result = ops.attend(qkv.copy(), spec._replace(sparse=True), None, runs, chosen)
        made[f"sparse {cache}"] = [f"sparse {cache} 40 150\n".encode(), qkv], [result]
    for rule in "delta", "mamba", "kda":
        scan = random_scan(ops, "mamba" if rule == "mamba" else "delta")
        if rule == "kda":
            scan = scan._replace(
                rule=rule, key_heads=6, step_bias=random.standard_normal(6 * 24, np.float32)
            )
            scan = scan._replace(conv=random.standard_normal((4, scan.channels), np.float32))
        rows = random_rows(scan, 70)
        weights = scan.conv, scan.conv_bias, scan.step_bias, scan.rate, scan.skip, scan.norm.weight
        data = [
            f"scans {rule} {scan.value_dim} 70\n".encode(),
            *(w for w in weights if w is not None),
            rows,
        ]
        made[rule] = data, [ops.scan(rows, scan, [ScanRun(ops.scan_pool(scan).new(), 70)])]
    conv, rows = np.split(random.standard_normal((30, 75), np.float32), [3])
    scan = ScanSpec("conv", 1, 1, 0, 75, 3, False, conv, *[None] * 5)
    result = ops.scan(rows.reshape(9, -1), scan, [ScanRun(ops.scan_pool(scan).new(), 9)])
    made["conv"] = [b"convolution conv 75 9\n", conv, rows], [result]
    return made


def differing(command, cases):
    """The cases whose results are not bit-identical to this machine's."""
    given = b"".join(bytes(part) for data, _ in cases.values() for part in data)
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True, timeout=300)
    left, wrong = np.frombuffer(done.stdout, np.float32), []
    for name, (_, results) in cases.items():
        expected = np.concatenate([result.ravel() for result in results])
        got, left = np.split(left, [expected.size])
        if not np.array_equal(got, expected):
            wrong.append(name)
    return wrong


def test_arm_under_qemu(tmp_path, cases):
    compiler, qemu = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    need(shutil.which(compiler) and shutil.which(qemu), f"needs {compiler} and {qemu}")
    flags = ["-O2", "-Wall", "-Wextra", "-Werror"]
    runner = build(tmp_path, compiler, ["i8mm", "neon", "portable"], lambda _: flags)
    assert differing([qemu, "-cpu", "max", runner, "i8mm"], cases) == []
    assert differing([qemu, "-cpu", "cortex-a76", runner, "neon"], cases) == []  # Raspberry Pi 5
    assert differing([qemu, "-cpu", "cortex-a72", runner, "portable"], cases) == []  # and 4
    for cpu, lacked in ("cortex-a72", "neon"), ("cortex-a76", "i8mm"):
        assert subprocess.run([qemu, "-cpu", cpu, runner, lacked], check=False).returncode == 3


def test_avx512_and_avx_vnni_through_simde(tmp_path, cases):
    if platform.machine() != "x86_64" or "avx512vnni" in usable_isas():
        pytest.skip("only x86 processors without AVX-512 VNNI need to emulate it")
    need(Path("/usr/include/simde/x86/avx512.h").exists(), "needs the SIMDe headers")
    emulated = [
        "-Og",
        "-mavx2",
        "-mfma",
        "-mf16c",
        "-Wno-psabi",
        "-include",
        HERE / "avx512_on_avx2.h",
    ]
    special = {"isa_avx512.c": emulated, "isa_avxvnni.c": [*emulated[:-1], HERE / "vnni_on_avx2.h"]}
    isas = ["avx512vnni", "avxvnni"]
    runner = build(
        tmp_path, "gcc", isas, lambda name: ["-DEMULATE_X86", *special.get(name, ["-O1"])]
    )
    for isa in isas:
        assert differing([runner, isa], cases) == []


def test_avx_vnni_is_built_without_the_encoding_of_avx512():
    """No emulator here runs that instruction, and processors without AVX-512 trap on the other."""
    if platform.machine() != "x86_64" or not shutil.which("objdump"):
        pytest.skip("needs objdump, on x86")
    listing = subprocess.check_output(["objdump", "-d", _native.__file__], text=True)
    dots = re.findall(r":\t(\w\w) .*vpdpbusd .*%ymm", listing)
    assert set(dots) == {"c4"}


def test_windows_through_mingw_and_wine(tmp_path, cases, monkeypatch):
    if platform.machine() != "x86_64":
        pytest.skip("Wine runs only this processor's instructions")
    compiler = "x86_64-w64-mingw32-gcc"
    need(shutil.which(compiler) and shutil.which("wine"), f"needs {compiler} and wine")
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-Wa,-muse-unaligned-vector-move"]
    runner = build(tmp_path, compiler, usable_isas()[:1], lambda _: flags).with_suffix(".exe")
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    monkeypatch.setenv("WINEDEBUG", "-all")
    monkeypatch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml,winedbg.exe=d")  # which would wait
    try:
        assert differing(["wine", runner, usable_isas()[0]], cases) == []
    finally:
        subprocess.run(["wineserver", "--kill"], check=False)  # the one of that prefix
