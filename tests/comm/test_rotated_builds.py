"""The codecs' C on an emulated ARM processor and under sanitisers, against this build."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pipeline.comm import _rotated
from pipeline.comm.codecs import shaped, statistics
from pipeline.comm.codecs.rotated import row_bytes, tables
from tests.comm.hard_rows import KINDS, model_rows, rows_of

SOURCES = Path(__file__).parents[2] / "pipeline" / "comm" / "csrc"
FILES = [SOURCES / name for name in ("encode.c", "decode.c", "shaped.c")]
FILES.append(Path(__file__).with_name("rotated_runner.c"))
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra", "-Werror"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exchange():
    """The runner's input, and the output that this build would give."""
    random, given, expected = np.random.default_rng(0), [shaped.raw_tables()], []
    for width in *range(1, 36), 64, 127, 576, 1021:
        arrays = statistics.read(statistics.fit(model_rows(50, width)), width).arrays
        for bits, known in (2, b""), (3, b""), (4, b""), (6, b""), (2, arrays), (5.5, arrays):
            x, size, more = rows_of([*KINDS] * 2, width, int(bits)), row_bytes(bits, width), ()
            raw = shaped.raw_tables() if known else tables().tobytes()
            if known:
                size, more = shaped.row_bytes(bits, width), (False, known)
                x[: len(KINDS)] = x[: len(KINDS)] / 2 + model_rows(len(KINDS), width, seed=1)
            payload, y = _rotated.encode(raw, x, width, size, *more), np.empty_like(x)
            damaged = np.frombuffer(payload, np.uint8).reshape(len(x), size).copy()
            hit = random.random(damaged.shape) < random.choice([1, 0.2, 1 / size], (len(x), 1))
            damaged[hit] = random.choice([0, 255, *random.bytes(4)], hit.sum())
            given += np.int32([len(x), width, size, len(known)]), known, x, damaged
            refused = [_rotated.decode(raw, r, y[0], width, size, *more) == 0 for r in damaged]
            assert _rotated.decode(raw, payload, y, width, size, *more) is None
            expected += payload, y, refused
    return b"".join(map(bytes, given)), b"".join(map(bytes, expected))


def check(folder, exchange, compiler, flags, emulator=()):
    if missing := [tool for tool in (compiler, *emulator) if not shutil.which(tool)]:
        required = os.environ.get("PIPELINE_REQUIRE_EMULATORS")
        (pytest.fail if required else pytest.skip)(f"needs {' and '.join(missing)}")
    runner, (given, expected) = folder / "runner", exchange
    subprocess.run(
        [compiler, *FLAGS, *flags, f"-I{SOURCES}", *FILES, "-lm", "-o", runner], check=True
    )
    got = subprocess.run(
        [*emulator, runner], input=given, stdout=subprocess.PIPE, check=True
    ).stdout
    assert np.array_equal(np.frombuffer(got, np.uint8), np.frombuffer(expected, np.uint8))


def test_arm_makes_the_same_bytes_and_values(tmp_path, exchange):
    check(tmp_path, exchange, "aarch64-linux-gnu-gcc", ["-O3", "-static"], ["qemu-aarch64"])


def test_nothing_is_out_of_bounds_or_undefined(tmp_path, exchange, monkeypatch):
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # which needs ptrace
    sanitisers = "-fsanitize=address,undefined,float-cast-overflow"
    check(tmp_path, exchange, "gcc", [sanitisers, "-fno-sanitize-recover=all"])
