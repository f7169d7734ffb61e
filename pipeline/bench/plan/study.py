"""Starts unequal ranks on this machine, and runs the plan and a grid of splits on them."""

import contextlib
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations_with_replacement, pairwise
from statistics import median
from typing import Any

from pipeline.address import Address
from pipeline.bench.link import Shapers
from pipeline.bench.ratios import Ratio, compare
from pipeline.bench.ring_runs import RingRuns
from pipeline.bench.sidecar import sidecar
from pipeline.bench.workloads import DECODE, PREFILL, STREAMS, Sample, Workload
from pipeline.cluster.launch.local import LocalWorkers
from pipeline.cluster.plan import DoesNotFit
from pipeline.cluster.plan.load import ANSWER, DEPTH, PROMPT
from pipeline.engine.api.ring import Ring, engine_of
from pipeline.errors import PipelineError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.params import ContextParams
from pipeline.placement import Plan

from .params import PlanBenchParams, Rig

_FINALISTS = 2


@dataclass
class Trial:
    layers: list[int]  # for each machine; 0 leaves it out
    laps: int = 1
    peak_rss_bytes: list[int] = field(default_factory=list)  # a worker's is over all runs so far
    prefill: list[float] = field(default_factory=list)  # tokens a second, in each run
    decode: list[float] = field(default_factory=list)
    speed: list[float] = field(default_factory=list)  # in the terms of the plan's objective


@dataclass(frozen=True)
class Study:
    plan: Trial
    notes: tuple[str, ...]
    predicted_prefill: float | None
    predicted_decode: float | None
    splits: list[Trial]
    best: list[int]
    of_best: Ratio  # the plan's speed, over the best split's in the same rounds


class _Workers(LocalWorkers):
    """They have no place in any ring, so that each head may take some of them."""

    def __init__(self, ranks: Sequence[ContextParams]) -> None:
        self._ranks, self._children = list(ranks), []


@contextlib.contextmanager
def _machines(params: ContextParams, rigs: Sequence[Rig]) -> Iterator[dict[str, Any]]:
    """Yields the head's options."""
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as held:
            servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in rigs]
            ports = [Address(*server.getsockname()) for server in servers]
            peers = [
                str(stack.enter_context(Shapers(rig.link)).front(port) if rig.link else port)
                for rig, port in zip(rigs, ports, strict=True)
            ]
        common = params.as_options() | {"threads": params.threads or 1}
        own = [common | rig.options for rig in rigs]
        worker = {"role": "worker", "optimize": None}
        ranks = [
            ContextParams.of(**(options | worker | {"listen": str(port)}))
            for options, port in zip(own, ports, strict=True)
        ]
        stack.enter_context(_Workers(ranks))
        yield own[0] | {"peers": peers, "bind": str(ports[0]), "on_failure": "fail"}


@contextlib.contextmanager
def _head(
    options: dict[str, Any],
) -> Iterator[Callable[[Workload], tuple[Sample, Plan, list[int]]]]:
    def run(workload: Workload) -> tuple[Sample, Plan, list[int]]:
        with Ring(ContextParams.of(**options), draft="none") as ring:
            sample = RingRuns(ring).run(workload)
            return sample, engine_of(ring).plan, [rank.peak_rss_bytes for rank in ring.ranks()]

    yield run


def _splits(layers: int, ranks: int, step: int, may_drop: bool) -> list[list[int]]:
    edges = sorted({*range(step, layers, step), *([layers] if may_drop else [1, layers - 1])})
    cuts = combinations_with_replacement(edges, ranks - 1)
    splits = [[b - a for a, b in pairwise((0, *cut, layers))] for cut in cuts]
    return [split for split in splits if may_drop or all(split)]


def study_plan(params: ContextParams, bench: PlanBenchParams, say: Callable[[str], None]) -> Study:
    layers, rigs = open_checkpoint(params.model).config.layers, bench.machine
    many = params.optimize == "throughput"
    depth = DEPTH - min(bench.decode_tokens, DEPTH) // 2  # so that it is DEPTH on average
    streams = Workload("streams", depth, bench.decode_tokens, (STREAMS,), params.parallel)
    request = Workload("prompt", PROMPT, bench.decode_tokens, (PREFILL, DECODE))

    with _machines(params, rigs) as head:

        def run(trial: Trial, planned: bool) -> Plan:
            options = head
            if not planned:
                peers = [peer for peer, n in zip(head["peers"], trial.layers, strict=True) if n]
                shares = list(filter(None, trial.layers))
                options = head | {"peers": peers, "layer_split": shares, "optimize": None}
            # A new process for each head, since what a head holds when idle bears on its plan.
            with sidecar("The head", partial(_head, options)) as ask:
                sample, plan, peaks = ask(streams if many else request)
            held = dict(zip([head["peers"][0], *plan.members[1:]], plan.assignments, strict=True))
            trial.layers = [len(held[peer].layers) if peer in held else 0 for peer in head["peers"]]
            trial.peak_rss_bytes = peaks
            trial.laps = len(plan.assignments[0].windows)
            if many:
                trial.decode.append(sample[STREAMS])
                trial.speed.append(sample[STREAMS])
            else:
                trial.prefill.append(sample[PREFILL])
                trial.decode.append(sample[DECODE])
                trial.speed.append(ANSWER / (PROMPT / sample[PREFILL] + ANSWER / sample[DECODE]))
            name = "/".join(map(str, trial.layers))
            say(f"{'plan ' * planned}{name}: {trial.speed[-1]:.1f} tokens/s")
            return plan

        chosen, tried = Trial([]), []
        plan = run(chosen, True)
        step = bench.step or max(layers // 8, 1)
        for split in _splits(layers, len(rigs), step, bool(params.optimize)):
            try:
                run(trial := Trial(split), False)
                tried.append(trial)
            except DoesNotFit:
                say(f"{'/'.join(map(str, split))} does not fit")
        if not tried:
            raise PipelineError("None of the splits that were tried fits. Lower --step.")
        # The best single run is partly luck, so only later runs count.
        finalists = sorted(tried, key=lambda trial: -trial.speed[0])[:_FINALISTS]
        for _ in range(bench.runs):
            for trial in chosen, *finalists:
                run(trial, trial is chosen)
    best = max(finalists, key=lambda trial: median(trial.speed[1:]))
    of_best = compare(chosen.speed[1:], best.speed[1:])
    return Study(
        chosen, plan.notes, plan.prefill_rate, plan.decode_rate, tried, best.layers, of_best
    )
