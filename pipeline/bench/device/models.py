"""Times decode and prefill of a random model on a GPU, through a Ring as any run goes."""

import time
from collections.abc import Iterator
from functools import cache
from typing import Any

from pipeline.bench.ring_runs import RingRuns
from pipeline.bench.traffic import bytes_per_token
from pipeline.bench.workloads import DECODE, PREFILL, Workload
from pipeline.cluster.plan.costs import model_costs
from pipeline.cluster.plan.load import GPU_SCRATCH
from pipeline.engine.api.ring import Ring
from pipeline.errors import DeviceError
from pipeline.params import ContextParams

from .random_model import ModelShape, RandomCheckpoint

RUNS = 5
_CHUNK, _CONTEXT = 512, 576
_MEMORY_SHARE = 0.92
_CAUTION = 0.8  # the share of the time that is left that is counted on
_GROWTH = 4


def growing_sizes(first: int, most: int, deadline: float) -> Iterator[int]:
    """Rising sizes, for a loop whose body takes time in proportion and should end by `deadline`.

    It goes straight to `most` as soon as the last size's time shows that this fits.
    """
    size, before = min(first, most), 0
    while size > before:
        began = time.monotonic()
        yield size
        now = time.monotonic()
        affordable = int(size * _CAUTION * (deadline - now) / max(now - began, 1e-9))
        size, before = most if affordable >= most else min(affordable, _GROWTH * size), size


def layers_that_fit(model: ModelShape, free_memory: int) -> int:
    """A little fewer than the planner would put on the device, so that it moves none to the CPU."""
    costs = model_costs(RandomCheckpoint(model, 1), None, "f16")
    (layer,) = costs.layers
    activations = 8 * 4 * _CHUNK * (costs.widest + 3 * costs.hidden)  # eight copies, as floats
    room = _MEMORY_SHARE * free_memory - GPU_SCRATCH - activations - costs.ends
    each = layer.dense + layer.experts + layer.cache(3 * _CONTEXT)  # a pool grows in large steps
    return min(max(int(room // each), 0), model.layers)


def time_model(
    device: str, model: ModelShape, layers: int, phase: str, most: int, deadline: float
) -> dict[str, Any]:
    """The fields of a ModelSpeed, with as many of `most` tokens as the deadline allows.

    As in llama-bench, both phases start from an empty cache.
    """
    ring_runs, checkpoint = _loaded(device, model, layers)
    for tokens in growing_sizes(4, most, deadline):
        prompt, generate = (1, tokens) if phase == DECODE else (tokens, 0)
        workload = Workload("prompt", prompt, generate, (phase,))
        warm_up = ring_runs.run(workload)[phase]
    runs: list[float] = []
    wanted = RUNS if layers == model.layers else 1  # fewer layers are mostly a step towards more
    while len(runs) < wanted and tokens / warm_up < _CAUTION * (deadline - time.monotonic()):
        runs.append(ring_runs.run(workload)[phase])

    cuts = []
    if tokens < most:
        cuts.append(f"{tokens} of {most} tokens")
    if len(runs) < RUNS:
        cuts.append(f"{len(runs)} of {RUNS} runs" if runs else "only the warm-up run")
    size = bytes_per_token(checkpoint, ContextParams(model=model.name), workload) if generate else 0
    return {
        "layers": layers,
        "tokens": tokens,
        "runs": runs or [warm_up],
        "bytes_per_token": size or None,
        "cuts": cuts,
    }


@cache
def _loaded(device: str, model: ModelShape, layers: int) -> tuple[RingRuns, RandomCheckpoint]:
    """The ring lasts as long as the process."""
    checkpoint = RandomCheckpoint(model, layers)
    options = {"context": _CONTEXT, "chunk_size": _CHUNK, "draft": "none", "on_failure": "fail"}
    ring = Ring(checkpoint, device=device, gpu_layers=layers, **options)
    if ring.ranks()[0].backend != "gpu":
        raise DeviceError(f"{device} has no room for all of {layers} layers")
    ring_runs = RingRuns(ring)
    ring_runs.run(Workload("prompt", 4, 3, (PREFILL, DECODE)))  # which loads the kernels
    return ring_runs, checkpoint
