"""`pipeline-bench speed`: opens the sides, runs them in turn, and gathers the report."""

import contextlib
import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

from pipeline.errors import InputError
from pipeline.kernels.choose import threads_per_rank
from pipeline.kernels.gpus import working_gpu
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.params import ContextParams
from pipeline.params.draft import NONE

from .contest import Contest, candidates
from .drafts.study import measure_drafts
from .drafts.switch import Switch
from .figures import Series, figures, llama_memory, rank_memory
from .llama_cpp import LlamaCpp, find_programs
from .report import LLAMA_CPP, OURS, SINGLE, Bandwidth, DraftFigure, Report
from .ring_runs import RingRuns, open_ring, ring_runner
from .sidecar import sidecar
from .speed_params import SpeedParams
from .traffic import bandwidth_meter, bytes_per_token
from .workloads import DECODES, Runner, Workload

Progress = Callable[[str], None]


def measure_speed(
    params: ContextParams, speed: SpeedParams, progress: Progress, always_draft: bool = False
) -> Report:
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
            opener = partial(ring_runner, replace(single, draft=draft))
            runners[SINGLE] = stack.enter_context(sidecar("The single rank", opener))
        meter = None
        if decodes and not _why_no_share(params):
            ask = stack.enter_context(sidecar("The bandwidth meter", bandwidth_meter))
            meter = partial(ask, threads_per_rank(params))

        switch = Switch(ring, checkpoint)
        if draft != params.draft:
            switch.to(replace(switch.own, draft=draft))
        results = []
        for workload in workloads:
            series = Series(workload, {side: [] for side in runners})
            if llama:
                entrants = candidates(workload, speed, llama.servers > 0, llama.cache_type)
                series.contest = Contest(workload, entrants, llama.run)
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
    return Report(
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


def _alternate(
    series: Series,
    runners: dict[str, Runner],
    meter: Callable[[], float] | None,
    rounds: int,
    progress: Progress,
) -> None:
    """One side runs at a time. The order reverses each round, so that drift favours neither."""
    sides = [*runners, *([LLAMA_CPP] if series.contest else [])]
    for done in range(rounds):
        for side in sides[:: -1 if done % 2 else 1]:
            progress(f"Timing {series.workload.kind}, run {done + 1} of {rounds}: {side}")
            if side in runners:
                series.samples[side].append(runners[side](series.workload))
            elif series.contest:
                series.contest.run_round()
        if meter and series.bytes_per_token:
            series.bandwidths.append(meter())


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
