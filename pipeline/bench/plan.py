"""`pipeline-bench plan`: the planner's choice against a grid of splits, on unequal local ranks."""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement, pairwise
from statistics import median
from typing import Any

from rich.console import RenderableType

from pipeline.address import Address
from pipeline.cluster.launch.local import WorkerProcess
from pipeline.cluster.launch.shapers import Shapers
from pipeline.cluster.plan import DoesNotFit
from pipeline.cluster.plan.layout import ANSWER, DEPTH, PROMPT
from pipeline.engine.api.engine import Engine
from pipeline.engine.api.provenance import Provenance, provenance
from pipeline.errors import PipelineError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.placement import Plan

from .output import Progress, Report, table
from .params import MachineSettings, PlanParams
from .process import call_in_new_process
from .ratios import Ratio, compare
from .ring_runs import SEED, RingRuns
from .workloads import DECODE, PREFILL, STREAMS, Sample, Workload

_FINALISTS = 2


@dataclass
class Trial:
    """The runs of one split."""

    layers: list[int]  # for each machine; 0 leaves it out
    laps: int = 1
    peak_rss_bytes: list[int] = field(default_factory=list)  # a worker's is over all runs so far
    prefill: list[float] = field(default_factory=list)  # tokens a second, in each run
    decode: list[float] = field(default_factory=list)
    speed: list[float] = field(default_factory=list)  # in the terms of the plan's objective


@dataclass(frozen=True)
class PlanReport(Report):
    """The plan's runs and its predictions, beside the runs of the splits that were tried."""

    plan: Trial
    notes: tuple[str, ...]
    predicted_prefill: float | None
    predicted_decode: float | None
    splits: list[Trial]
    best: list[int]
    of_best: Ratio  # the plan's speed, over the best split's in the same rounds
    provenance: Provenance  # of the plan's first run

    def parts(self) -> Iterator[RenderableType]:
        rows = []
        for trial in *self.splits, self.plan:
            name = _name(trial.layers, planned=trial is self.plan)
            series = trial.prefill, trial.decode, trial.speed
            rates = [f"{median(runs):.1f}" if runs else "-" for runs in series]
            peaks = ", ".join(map(shown_size, trial.peak_rss_bytes))
            rows.append([name, str(trial.laps), str(len(trial.speed)), *rates, peaks])
        headers = "layers", "laps", "runs", "prefill", "decode", "speed", "peaks"
        yield table(headers, rows, left=["layers", "peaks"])
        gain, best = self.of_best.paired, _name(self.best)
        yield f"The plan has {gain:.2f}x the speed of the best split tried, {best}."
        for phase, rate, runs in (
            ("prefill", self.predicted_prefill, self.plan.prefill),
            ("decode", self.predicted_decode, self.plan.decode),
        ):
            if rate and runs:
                yield f"Predicted {phase}: {rate:.1f}, {rate / median(runs):.2f}x the measured."
        yield from (f"Note: {note}" for note in self.notes)


def _name(layers: list[int], planned: bool = False) -> str:
    return ("plan " if planned else "") + "/".join(map(str, layers))


@contextlib.contextmanager
def _local_machines(
    params: ContextParams, machines: Sequence[MachineSettings]
) -> Iterator[dict[str, Any]]:
    """Yields the head's options."""
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as held:
            servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in machines]
            ports = [Address(*server.getsockname()) for server in servers]
            peers = [str(port) for port in ports]
            for rank, machine in enumerate(machines):
                if machine.link:
                    peers[rank] = str(stack.enter_context(Shapers(machine.link)).front(ports[rank]))
        common = params.as_options() | {"threads": params.threads or 1}
        own = [common | machine.options for machine in machines]
        worker = {"role": "worker", "optimize": None}
        # They belong to no ring, so that each new head may take some of them.
        for options, port in zip(own[1:], ports[1:], strict=True):
            process = WorkerProcess(ContextParams.of(**(options | worker | {"listen": str(port)})))
            stack.callback(process.reap)
            stack.callback(process.kill)
            process.start()
        yield own[0] | {"peers": peers, "bind": str(ports[0]), "on_failure": "fail"}


def _run_head(
    options: dict[str, Any], workload: Workload
) -> tuple[Sample, Plan, list[int], Provenance]:
    with Engine(ContextParams.of(**options | {"draft": "none"})) as engine:
        sample = RingRuns(engine).run(workload)
        peaks = [rank.peak_rss_bytes for rank in engine.ranks()]
        return sample, engine.start().plan, peaks, provenance(engine, SEED)


def _splits(layers: int, ranks: int, step: int, may_drop: bool) -> list[list[int]]:
    edges = sorted({*range(step, layers, step), *([layers] if may_drop else [1, layers - 1])})
    cuts = combinations_with_replacement(edges, ranks - 1)
    splits = [[b - a for a, b in pairwise((0, *cut, layers))] for cut in cuts]
    return [split for split in splits if may_drop or all(split)]


def measure_plan(params: ContextParams, bench: PlanParams, progress: Progress) -> PlanReport:
    layers, machines = open_checkpoint(params.model).config.layers, bench.machine
    many = params.optimize == "throughput"
    depth = DEPTH - min(bench.decode_tokens, DEPTH) // 2  # so that it is DEPTH on average
    streams = Workload("streams", depth, bench.decode_tokens, (STREAMS,), params.parallel)
    request = Workload("prompt", PROMPT, bench.decode_tokens, (PREFILL, DECODE))

    with _local_machines(params, machines) as head:

        def run(trial: Trial, planned: bool) -> tuple[Plan, Provenance]:
            options = head
            if not planned:
                peers = [peer for peer, n in zip(head["peers"], trial.layers, strict=True) if n]
                shares = list(filter(None, trial.layers))
                options = head | {"peers": peers, "layer_split": shares, "optimize": None}
            # A new process for each head, since what a head holds when idle bears on its plan.
            workload = streams if many else request
            sample, plan, peaks, made = call_in_new_process(
                "The head", _run_head, options, workload
            )
            held = dict(zip([head["peers"][0], *plan.members[1:]], plan.assignments, strict=True))
            trial.layers = [len(held[peer].layers) if peer in held else 0 for peer in head["peers"]]
            trial.peak_rss_bytes = peaks
            trial.laps = len(plan.assignments[0].windows)
            trial.decode.append(speed := sample[STREAMS if many else DECODE])
            if not many:
                trial.prefill.append(sample[PREFILL])
                speed = ANSWER / (PROMPT / sample[PREFILL] + ANSWER / sample[DECODE])
            trial.speed.append(speed)
            progress(f"{_name(trial.layers, planned)}: {speed:.1f} tokens/s")
            return plan, made

        chosen, tried = Trial([]), []
        plan, made = run(chosen, True)
        step = bench.step or max(layers // 8, 1)
        for split in _splits(layers, len(machines), step, bool(params.optimize)):
            try:
                run(trial := Trial(split), False)
                tried.append(trial)
            except DoesNotFit:
                progress(f"{_name(split)} does not fit")
        if not tried:
            raise PipelineError("None of the splits that were tried fits. Lower --step.")
        # The best single run is partly luck, so only later runs count.
        finalists = sorted(tried, key=lambda trial: -trial.speed[0])[:_FINALISTS]
        for _ in range(bench.runs):
            for trial in chosen, *finalists:
                run(trial, trial is chosen)
    best = max(finalists, key=lambda trial: median(trial.speed[1:]))
    of_best = compare(chosen.speed[1:], best.speed[1:])
    predicted = plan.prefill_rate, plan.decode_rate
    return PlanReport(chosen, plan.notes, *predicted, tried, best.layers, of_best, made)
