"""`pipeline-bench speed`: opens the sides, runs them in turn, and gathers the report."""

import contextlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from statistics import median

from pipeline.bench.drafts.measure import DraftSwitch, measure_drafts
from pipeline.bench.output import Progress
from pipeline.bench.params import SpeedParams
from pipeline.bench.process import Subprocess
from pipeline.bench.ratios import in_turn
from pipeline.bench.ring_runs import RingRuns, open_ring
from pipeline.bench.traffic import bytes_per_token, read_bandwidth
from pipeline.bench.workloads import DECODES, Runner, Sample, Workload
from pipeline.engine.api.ring import Ring
from pipeline.errors import InputError
from pipeline.kernels.choose import threads_per_rank
from pipeline.kernels.gpus import working_gpu
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.params import ContextParams
from pipeline.params.draft import NONE

from .figures import Series, figures, llama_memory, rank_memory
from .llama_cpp import LlamaCpp, find_programs
from .llama_tuning import Tuner, candidates
from .report import LLAMA_CPP, OURS, SINGLE, Bandwidth, DraftFigure, SpeedReport


def measure_speed(
    params: ContextParams, speed: SpeedParams, progress: Progress, always_draft: bool = False
) -> SpeedReport:
    """Without `always_draft`, only copy and chat use drafts."""
    draft = params.draft if always_draft else NONE
    params = params if speed.drafted else replace(params, draft=draft)
    workloads = speed.workloads()
    _check_together(params, speed)
    params = params.without_auto_gpu() if speed.against else params
    checkpoint = open_checkpoint(params.model)
    params = _with_room(params, checkpoint, workloads)
    llama = _llama_cpp(params, speed, checkpoint)
    decodes = any(set(workload.measures) & set(DECODES) for workload in workloads)

    with contextlib.ExitStack() as stack:
        progress("Loading")
        ring = stack.enter_context(open_ring(params, speed.link))
        runners: dict[str, Runner] = {OURS: RingRuns(ring).run}
        if speed.against_single:
            single = replace(params, local=None, layer_split=None, threads=threads_per_rank(params))
            single = replace(single, trace=None, dump_folder=None)  # those are the ring's
            process = stack.enter_context(Subprocess("The single rank"))
            runners[SINGLE] = partial(process.call, _run_alone, replace(single, draft=draft))
        meter = None
        if decodes and not _why_no_share(params):
            process = stack.enter_context(Subprocess("The bandwidth meter"))
            meter = partial(process.call, read_bandwidth, threads_per_rank(params))

        switch = DraftSwitch(ring, checkpoint)
        if draft != params.draft:
            switch.to(replace(switch.own, draft=draft))
        results = []
        for workload in workloads:
            series = Series(workload, {side: [] for side in runners})
            if llama:
                settings_to_try = candidates(workload, speed, llama.servers > 0, llama.cache_type)
                series.tuner = Tuner(workload, settings_to_try, llama.run)
            if meter and set(workload.measures) & set(DECODES):
                series.bytes_per_token = bytes_per_token(checkpoint, params, workload)
            _alternate(series, runners, meter, speed.runs, progress)
            results.append(series)
        drafts = [
            figure
            for work in speed.drafted
            for figure in measure_drafts(switch, work, speed, progress)
        ]
        ranks = ring.ranks()

    readings = [reading for series in results for reading in series.bandwidths]
    return SpeedReport(
        model=params.model,
        threads=threads_per_rank(params),
        cache_type=params.cache_type,
        link=str(speed.link) if speed.link else None,
        runs=speed.runs,
        bandwidth=Bandwidth(threads_per_rank(params), median(readings), readings)
        if readings
        else None,
        figures=[figure for series in results for figure in figures(series)],
        drafts=drafts,
        memory=[*map(rank_memory, ranks), *llama_memory(results)],
        ranks=ranks,
        notes=_notes(replace(params, draft=draft), speed, decodes) + _differences(drafts),
    )


def _run_alone(params: ContextParams, workload: Workload) -> Sample:
    """In a process of its own, so that the head's peak memory stays the ring's."""
    return _lasting_ring(params).run(workload)


@cache
def _lasting_ring(params: ContextParams) -> RingRuns:
    return RingRuns(Ring(params, on_failure="fail"))


def _alternate(
    series: Series,
    runners: dict[str, Runner],
    meter: Callable[[], float] | None,
    rounds: int,
    progress: Progress,
) -> None:
    """Runs one side at a time, round after round."""
    sides = [*runners, *([LLAMA_CPP] if series.tuner else [])]
    for done in range(rounds):
        if meter and series.bytes_per_token:
            series.bandwidths.append(meter())
        for side in in_turn(sides, done):
            progress(f"Timing {series.workload.kind}, run {done + 1} of {rounds}: {side}")
            if side in runners:
                series.samples[side].append(runners[side](series.workload))
            elif series.tuner:
                series.tuner.run_round()


def _check_together(params: ContextParams, speed: SpeedParams) -> None:
    for flag, given in (
        ("--link", speed.link),
        ("--against-single", speed.against_single),
        ("--against-split", speed.against_split),
    ):
        if given and (params.local or 1) < 2:
            raise InputError(f"{flag} needs --local with 2 ranks or more.")
    if speed.drafted and params.draft == NONE:
        raise InputError("--measure copy and chat compare drafts with --draft none: give another.")
    if speed.against_wait and params.draft_depth == 1:
        raise InputError("--against-wait needs a --draft-depth above 1, to compare with 1.")
    if speed.against and params.peers:
        raise InputError("--against runs llama.cpp on this machine, so it cannot go with --peers.")
    if speed.against and (params.quant or params.device not in ("auto", "cpu")):
        raise InputError("--against runs one file on the CPU, so it takes no --quant or --device.")
    if speed.against_flash_attn == "off" and params.cache_type == "q8_0":
        raise InputError("llama.cpp has no q8_0 cache with --against-flash-attn off.")


def _with_room(
    params: ContextParams, checkpoint: Checkpoint, workloads: list[Workload]
) -> ContextParams:
    """Params that run all the streams at once, having checked that the context suffices."""
    if not workloads:
        return params
    needed = max(workload.positions for workload in workloads) + 1  # the last token is not fed in
    limit = params.context or checkpoint.config.context
    if needed > limit:
        raise InputError(
            f"These measures need a context of {needed} tokens, and it is {limit}. "
            "Lower --depth, --prompt-tokens or --decode-tokens, or raise --context."
        )
    streams = max(workload.streams for workload in workloads)
    return replace(params, parallel=max(params.parallel, streams))


def _llama_cpp(
    params: ContextParams, speed: SpeedParams, checkpoint: Checkpoint
) -> LlamaCpp | None:
    if not speed.against:
        return None
    servers = params.ranks if params.ranks > 1 else 0
    programs = find_programs(speed.against, speed.workloads(), rpc=servers > 0)
    if checkpoint.format != "gguf":
        raise InputError(f"--against needs a GGUF model, which {params.model} is not.")
    names = [*checkpoint.end_tensors(), *checkpoint.layer_tensors(range(checkpoint.config.layers))]
    first_part = min(checkpoint.locate(name)[0] for name in names)
    return LlamaCpp(
        programs,
        first_part,
        threads_per_rank(params),
        params.cache_type,
        servers,
        speed.link,
        speed.against_timeout,
    )


def _why_no_share(params: ContextParams) -> str | None:
    if params.peers:
        return "the other ranks' memory cannot be measured from here"
    if gpu := working_gpu(params):
        return f"the memory of {gpu.info.name} is not measured"
    if not importlib.util.find_spec("pipeline.kernels._native"):
        return "measuring it takes the native kernels, which were not built"
    return None


def _notes(params: ContextParams, speed: SpeedParams, decodes: bool) -> list[str]:
    no_share = _why_no_share(params) if decodes else None
    notes = [f"Decode is not shown as a share of bandwidth: {no_share}."] if no_share else []
    if decodes and not no_share and params.ranks > 1:
        notes.append("The bandwidth is that of one rank's threads: a stream is on one at a time.")
    if params.draft != NONE and speed.workloads():
        notes.append("Replies to random tokens often loop, which flatters --draft.")
    if (speed.against or speed.against_single) and speed.runs < 6:
        notes.append("A 95% interval needs --runs 6 or more.")
    return notes


def _differences(drafts: list[DraftFigure]) -> list[str]:
    return [
        f"In {figure.work}, {figure.side} gave other tokens for {differing} of the prompts. That "
        "is a fault, unless the ops are torch's or the wire's codec varies from batch to batch."
        for figure in drafts
        if (differing := len(figure.by_prompt) - figure.equal_prompts)
    ]
