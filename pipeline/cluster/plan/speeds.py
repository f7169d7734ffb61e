"""Timing this machine's ops, on made-up weights of a model's type and shape.

An MLP on one token gives the memory's rate, and on a chunk the rate of arithmetic. A tiny layer
gives the overhead of any layer. Each figure is the best of a few readings.
"""

import itertools
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.cluster.protocol import MAX_SAMPLE_BYTES, MAX_SAMPLE_SIDE, Sample
from pipeline.kernels.choose import cpu_ops
from pipeline.kernels.interface import (
    AttentionSpec,
    Graphs,
    HostStep,
    Matrix,
    Mlp,
    Norm,
    Ops,
    Run,
    Step,
    StoredMatrix,
)
from pipeline.model.files.tensor import row_bytes

from .costs import ModelCosts
from .machines import Speeds

_CHUNK = 48  # tokens, as in a ring's prefill
_WINDOW_S = 0.1  # a container's share of the processor is enforced over this long
_READINGS = 3
_MOST_CALLS = 256  # in one step on a GPU
_COLD = 4.0  # between real layers, the weights push all else out of the processor's caches
_PATIENCE_S = 60.0


class Timed(NamedTuple):
    """The result of timing a Sample."""

    speeds: Speeds
    disturbed: bool  # other work had the cores meanwhile


def sample_for(model: ModelCosts) -> Sample:
    """What to time: about the model's shape, and no larger, since it may fit in a CPU's cache."""
    hidden, width = (
        min(max(round(side / 256) * 256, 256), MAX_SAMPLE_SIDE)
        for side in (model.hidden, model.width)
    )
    if 3 * width * row_bytes(model.weight_type, hidden) > MAX_SAMPLE_BYTES // 8:
        width = max(width // 1024, 1) * 256
    size = 1 << max(round(math.log2(model.size)), 22)
    return Sample(model.weight_type, hidden, width, min(size, MAX_SAMPLE_BYTES))


def time_ops(ops: Ops, sample: Sample, on_gpu: bool = False) -> Timed:
    kind, hidden, width, size = sample

    def matrix(rows: int, columns: int) -> Matrix:
        zeros = np.zeros((1, row_bytes(kind, columns)), np.uint8)  # a valid block of every type
        return ops.matrix(
            StoredMatrix("", kind, rows, columns, lambda a, b: zeros.repeat(b - a, 0))
        )

    def mlp(hidden: int, width: int) -> Mlp:
        return Mlp(matrix(width, hidden), matrix(width, hidden), matrix(hidden, width))

    each, mlps, loading = 3 * width * row_bytes(kind, hidden), list[Mlp](), []
    while not mlps or (len(mlps) + 1) * each <= size:
        began = time.perf_counter()
        mlps.append(mlp(hidden, width))
        loading.append(time.perf_counter() - began)
    turns, norm = itertools.cycle(mlps), Norm(ops.upload(np.ones(hidden, np.float32)), 1e-5)
    x = np.random.default_rng(0).standard_normal((_CHUNK, hidden), np.float32)
    one, many, narrow = ops.upload(x[:1]), ops.upload(x), ops.upload(x[:1, :256])

    small, qkv, output = mlp(256, 256), (matrix(192, 256),), (matrix(32, 256),)
    spec = AttentionSpec(4, 1, 32, 1.0, 0, "f16")
    runs = [Run([ops.page_pool(spec).new()], 0, 1)]
    [plan], step = ops.plan([runs]), HostStep(x[:1], [], [runs], None)

    def small_layer() -> object:
        ops.attend(ops.linear(narrow, qkv), spec, None, plan)
        return ops.gated_mlp(narrow, small, None, None), ops.linear(narrow, output)

    jobs = [
        (lambda: ops.gated_mlp(one, next(turns), norm, None), _WINDOW_S),
        (lambda: ops.gated_mlp(many, next(turns), norm, None), _WINDOW_S),
        (small_layer, _WINDOW_S / 10),
    ]
    if on_gpu:
        readings = [[(_replayed(ops, *job, step), 1.0) for job in jobs]]
    else:
        replayed = _replayed(ops, *jobs[2], step), 1.0
        readings = [[_window(*jobs[0]), _window(*jobs[1]), replayed] for _ in range(_READINGS)]
    (decode, busy), (prefill, also_busy), (layer, _) = map(min, zip(*readings, strict=True))
    arithmetic = max(prefill - decode / 2, prefill / 2)  # it hides about half of the reading
    layer *= 1 if on_gpu else _COLD
    speeds = Speeds(
        each / decode, _CHUNK * 6 * hidden * width / arithmetic, each / min(loading), layer
    )
    return Timed(speeds, min(busy, also_busy) < 0.7)


def _window(job: Callable[[], object], seconds: float) -> tuple[float, float]:
    """The seconds of one call, and the share of them for which this thread had a core."""
    calls, began, on_core = 0, time.perf_counter(), time.thread_time()
    while not calls or time.perf_counter() - began < seconds:
        job()
        calls += 1
    elapsed = time.perf_counter() - began
    return elapsed / calls, (time.thread_time() - on_core) / elapsed


def _replayed(ops: Ops, job: Callable[[], object], seconds: float, step: HostStep) -> float:
    """The seconds of one call, in a step of many that the ops replay as they do a decode step."""
    calls = 1

    def compute(ready: Step) -> object:
        for _ in range(calls):
            job()
        return ready.x

    while True:
        graphs: Graphs = {}
        times = []
        for _ in range(_READINGS):  # the first may compile, and the second make the graph
            began = time.perf_counter()
            ops.run_step(compute, step, graphs)
            times.append(time.perf_counter() - began)
        if min(times) > seconds / 8 or calls >= _MOST_CALLS:
            return min(times) / calls
        calls *= 4


def time_apart(threads: int, sample: Sample, check: Callable[[], None]) -> Timed:
    """Times the native ops in a process of their own, which leaves this one's memory as it was."""
    code = f"from {__name__} import _answer; _answer()"
    command = [sys.executable, "-P", "-c", code, json.dumps([threads, sample])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    deadline, pipe = time.monotonic() + _PATIENCE_S, subprocess.PIPE
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment
    ) as child:
        try:
            while time.monotonic() < deadline:
                check()
                try:
                    out, err = child.communicate(timeout=0.1)
                except subprocess.TimeoutExpired:
                    continue
                if child.returncode:
                    last = err.decode(errors="replace").strip().rpartition("\n")[2]
                    raise OSError(f"its process ended with status {child.returncode}: {last}")
                speeds, disturbed = json.loads(out.splitlines()[-1])
                return Timed(Speeds(*speeds), disturbed)
            raise TimeoutError(f"it took over {_PATIENCE_S:g} s")
        finally:
            child.kill()


def _answer() -> None:
    threads, sample = json.loads(sys.argv[1])
    print(json.dumps(time_ops(cpu_ops("native", threads), Sample(*sample))), flush=True)
    os._exit(0)
