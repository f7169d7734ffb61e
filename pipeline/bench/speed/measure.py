"""`pipeline-bench speed`: opens the sides, runs them in turn, and reports their figures."""

import contextlib
import importlib.util
import shlex
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from statistics import median
from typing import Any

from rich.console import RenderableType

from pipeline.bench.output import Progress, Report, csv_text, table
from pipeline.bench.params import SpeedParams
from pipeline.bench.process import Subprocess
from pipeline.bench.ratios import Ratio, compare, in_turn
from pipeline.bench.ring_runs import SEED, RingRuns, open_ring
from pipeline.bench.traffic import bytes_per_token, read_bandwidth
from pipeline.bench.workloads import DECODES, FIRST_TOKEN, LABELS, OURS, Sample, Workload
from pipeline.cluster.protocol import RankReport
from pipeline.engine.api.provenance import Provenance, provenance
from pipeline.errors import InputError
from pipeline.kernels.choose import threads_per_rank
from pipeline.kernels.gpus import working_gpu
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.options import pick
from pipeline.params import NONE, CommParams, ContextParams

from .drafts import DraftFigure, DraftSwitch, draft_row, draft_tables, measure_drafts
from .llama_cpp import LlamaCpp, Tuner, candidates, find_programs

SINGLE, PIPELINE, LLAMA_CPP = "single rank", "plain ring", "llama.cpp"  # the sides, beside ours
_HEADERS = "Measure", "Side", "Median", "Of bandwidth", "Our speedup", "Paired (95%)", "Settings"
_CSV_COLUMNS = (
    "model ranks threads link measure side process median unit runs prompt_tokens decode_tokens "
    "streams depth bandwidth_share speedup paired_speedup paired_low paired_high overhead settings "
    "worst best drafted accepted cancelled equal_prompts model_hash release processors devices "
    "quantisation cache_type cuts seed"
)
Runner = Callable[[Workload], Sample]
_UNRECORDED: dict[str, Any] = {
    "trace": None,
    "dump_folder": None,
    "dump_layers": (),
    "dump_tokens": False,
}


@dataclass
class Figure:
    """One measure of one side."""

    measure: str
    side: str
    unit: str
    prompt_tokens: int
    decode_tokens: int
    streams: int
    depth: int
    median: float
    runs: list[float]
    bytes_per_token: int | None = None  # these three for the decode of one stream
    bandwidth_bytes_per_s: float | None = None  # the median, between this measure's runs
    bandwidth_share: float | None = None
    speedup: Ratio | None = None  # of OURS over this side; above 1 is faster, for a time too
    settings: str | None = None  # the rest for LLAMA_CPP
    commands: list[str] = field(default_factory=list)
    tried: dict[str, list[float]] = field(default_factory=dict)  # runs, by settings

    def cells(self) -> list[str]:
        return [
            LABELS[self.measure].format_map(vars(self)) if self.side == OURS else "",
            self.side,
            f"{self.median:.3f} s" if self.unit == "s" else f"{self.median:.1f} t/s",
            "" if self.bandwidth_share is None else f"{self.bandwidth_share:.0%}",
            f"{self.speedup.of_medians:.2f}x" if self.speedup else "",
            self.speedup.shown() if self.speedup else "",
            self.settings or "",
        ]


@dataclass(frozen=True)
class Memory:
    """One process's peak memory."""

    side: str
    process: str
    peak_rss_bytes: int
    needed_bytes: int | None = None  # a rank's weights and peak cache
    overhead: float | None = None  # a worker's memory beyond idle, over `needed_bytes`

    def cells(self) -> list[str]:
        sizes = self.peak_rss_bytes, self.needed_bytes
        shown = ("" if size is None else f"{size / 2**20:,.0f} MiB" for size in sizes)
        overhead = "" if self.overhead is None else f"{self.overhead:.2f}x"
        return [self.side, self.process, *shown, overhead]


@dataclass(frozen=True)
class Bandwidth:
    """The rate at which so many threads read memory."""

    threads: int
    bytes_per_s: float  # the median
    runs: list[float]


@dataclass(frozen=True)
class SpeedReport(Report):
    """Every measure of every side, and the memory of every process."""

    model: str
    threads: int  # of the head
    cache_type: str
    link: str | None
    runs: int
    bandwidth: Bandwidth | None
    figures: list[Figure]
    drafts: list[DraftFigure]
    memory: list[Memory]
    ranks: list[RankReport]
    notes: list[str]
    provenance: Provenance

    def parts(self) -> Iterator[RenderableType]:
        kernels = ", ".join(dict.fromkeys(f"{rank.backend} {rank.isa}" for rank in self.ranks))
        links = f" Links: {self.link}." if self.link else ""
        yield self.model
        yield (
            f"Ranks: {len(self.ranks)} ({kernels}). Threads: {self.threads}. "
            f"Cache: {self.cache_type}.{links} Runs: {self.runs}."
        )
        if self.bandwidth:
            yield f"Memory bandwidth: {self.bandwidth.bytes_per_s / 1e9:.1f} GB/s."
        if self.figures:
            left = "Measure", "Side", "Settings"
            yield table(_HEADERS, [figure.cells() for figure in self.figures], left)
        if self.drafts:
            yield from draft_tables(self.drafts)
        headers = "Side", "Process", "Peak memory", "Weights + cache", "Beyond idle, over those"
        yield table(headers, [row.cells() for row in self.memory], left=headers[:2])
        yield from self.notes

    def as_csv(self) -> str:
        """A row for each figure, then one for each process's peak memory."""
        rows = [asdict(figure) | {"runs": len(figure.runs)} for figure in self.figures]
        for row, figure in zip(rows, self.figures, strict=True):
            if ratio := figure.speedup:
                row.update(speedup=ratio.of_medians, paired_speedup=ratio.paired)
                row["paired_low"], row["paired_high"] = ratio.interval or (None, None)
        rows += [draft_row(figure) | {"runs": self.runs} for figure in self.drafts]
        peak = {"measure": "peak_rss", "unit": "bytes"}
        rows += [asdict(one) | peak | {"median": one.peak_rss_bytes} for one in self.memory]
        shared = pick(vars(self), ["model", "threads", "link"]) | {"ranks": len(self.ranks)}
        shared = asdict(self.provenance) | shared
        return csv_text(_CSV_COLUMNS.split(), (shared | row for row in rows))


@dataclass
class _Series:
    """All the runs of one workload."""

    workload: Workload
    samples: dict[str, list[Sample]]  # by side, other than llama.cpp
    tuner: Tuner | None = None
    bytes_per_token: int | None = None
    bandwidths: list[float] = field(default_factory=list)

    def run(self, side: str, runners: dict[str, Runner]) -> None:
        if side in runners:
            self.samples[side].append(runners[side](self.workload))
        elif self.tuner:
            self.tuner.run_round()


def _figures(series: _Series) -> Iterator[Figure]:
    for measure in series.workload.measures:
        for side, samples in series.samples.items():
            yield _figure(series, measure, side, [sample[measure] for sample in samples])
        if tuner := series.tuner:
            best = tuner.winner(measure)
            figure = _figure(series, measure, LLAMA_CPP, tuner.values(best, measure))
            figure.settings, figure.commands = shlex.join(best), tuner.runs[best][-1].commands
            figure.tried = {shlex.join(one): tuner.values(one, measure) for one in tuner.runs}
            yield figure


def _figure(series: _Series, measure: str, side: str, runs: list[float]) -> Figure:
    workload, ours = series.workload, [sample[measure] for sample in series.samples[OURS]]
    is_time = measure == FIRST_TOKEN
    sizes = workload.prompt, workload.generate, workload.streams, workload.depth
    figure = Figure(measure, side, "s" if is_time else "tokens/s", *sizes, median(runs), runs)
    if side != OURS:
        figure.speedup = compare(runs, ours) if is_time else compare(ours, runs)
    if measure in DECODES and series.bytes_per_token:
        figure.bytes_per_token = series.bytes_per_token
        figure.bandwidth_bytes_per_s = bandwidth = median(series.bandwidths)
        figure.bandwidth_share = figure.median * series.bytes_per_token / bandwidth
    return figure


def _rank_memory(rank: RankReport) -> Memory:
    peak, needed = rank.peak_rss_bytes, rank.weight_bytes + rank.peak_cache_bytes
    # The head also holds a tokenizer and logits, so the ratio would say little there.
    overhead = (peak - rank.idle_rss_bytes) / needed if rank.rank else None
    return Memory(OURS, f"rank {rank.rank}", peak, needed, overhead)


def _llama_memory(results: list[_Series]) -> list[Memory]:
    """Each process's highest peak, over the runs whose figures are reported."""
    runs = [
        run
        for series in results
        if series.tuner
        for measure in series.workload.measures
        for run in series.tuner.runs[series.tuner.winner(measure)]
    ]
    by_process = zip(*(run.usages for run in runs), strict=True)
    peaks = [max(usage.peak_rss_bytes for usage in usages) for usages in by_process]
    servers = [f"server {index}" for index in range(len(peaks) - 1)]
    names = [*servers, "client" if servers else "process"]
    return [Memory(LLAMA_CPP, name, peak) for name, peak in zip(names, peaks, strict=False)]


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
    threads = threads_per_rank(params) * params.group_size  # that work on one stream at once
    decodes = any(set(workload.measures) & set(DECODES) for workload in workloads)

    with contextlib.ExitStack() as stack:
        progress("Loading")
        engine = stack.enter_context(open_ring(params))
        runners: dict[str, Runner] = {OURS: RingRuns(engine).run}
        unrecorded = replace(params, tensor_parallel=1, draft=draft, **_UNRECORDED)
        if speed.against_single:
            single = replace(unrecorded, local=None, link=None, layer_split=None, threads=threads)
            single = replace(single, comm=CommParams())
            process = stack.enter_context(Subprocess("The single rank"))
            runners[SINGLE] = partial(process.call, _run_alone, single)
        if speed.against_pipeline:
            process = stack.enter_context(Subprocess("The plain ring"))
            runners[PIPELINE] = partial(process.call, _run_alone, unrecorded)
        meter = None
        if decodes and not _why_no_share(params):
            process = stack.enter_context(Subprocess("The bandwidth meter"))
            meter = partial(process.call, read_bandwidth, threads)

        switch = DraftSwitch(engine, checkpoint)
        if draft != params.draft:
            switch.to(replace(switch.own, draft=draft))
        results = []
        for workload in workloads:
            series = _Series(workload, {side: [] for side in runners})
            if llama:
                settings_to_try = candidates(
                    workload, speed, llama.servers > 0, llama.cache_type, bool(params.link)
                )
                series.tuner = Tuner(workload, settings_to_try, llama)
            if meter and set(workload.measures) & set(DECODES):
                series.bytes_per_token = bytes_per_token(checkpoint, params, workload)
            for done in range(speed.runs):
                if meter and series.bytes_per_token:
                    series.bandwidths.append(meter())
                for side in in_turn([*runners, LLAMA_CPP] if llama else [*runners], done):
                    progress(f"Timing {workload.kind}, run {done + 1} of {speed.runs}: {side}")
                    series.run(side, runners)
            results.append(series)
        drafts = []
        for work in speed.drafted:
            drafts += measure_drafts(switch, work, speed, progress)
        ranks = engine.ranks()
        made = provenance(engine, SEED)  # after the ranks' peak memory has been read

    readings = [reading for series in results for reading in series.bandwidths]
    return SpeedReport(
        model=params.model,
        threads=threads_per_rank(params),
        cache_type=params.cache_type,
        link=params.link,
        runs=speed.runs,
        bandwidth=Bandwidth(threads, median(readings), readings) if readings else None,
        figures=[figure for series in results for figure in _figures(series)],
        drafts=drafts,
        memory=[*map(_rank_memory, ranks), *_llama_memory(results)],
        ranks=ranks,
        provenance=made,
        notes=_notes(replace(params, draft=draft), speed, decodes, drafts),
    )


def _run_alone(params: ContextParams, workload: Workload) -> Sample:
    """In a process of its own, so that the head's peak memory stays the ring's."""
    return _lasting_ring(params).run(workload)


@cache
def _lasting_ring(params: ContextParams) -> RingRuns:
    """Its workers and proxies end with this process."""
    return RingRuns(open_ring(params))


def _check_together(params: ContextParams, speed: SpeedParams) -> None:
    for flag, given in (
        ("--against-single", speed.against_single),
        ("--against-split", speed.against_split),
    ):
        if given and (params.local or 1) < 2:
            raise InputError(f"{flag} needs --local with 2 ranks or more.")
    if speed.against_pipeline and not (params.local and params.group_size > 1):
        raise InputError("--against-pipeline needs --local and --tensor-parallel 2 or more.")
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
    model = min(checkpoint.locate(name)[0] for name in names)  # the first of its parts
    threads, timeout_s = threads_per_rank(params), speed.against_timeout
    return LlamaCpp(
        programs, model, threads, params.cache_type, servers, params.link_shape, timeout_s
    )


def _why_no_share(params: ContextParams) -> str | None:
    if params.peers:
        return "the other ranks' memory cannot be measured from here"
    if gpu := working_gpu(params):
        return f"the memory of {gpu.info.name} is not measured"
    if not importlib.util.find_spec("pipeline.kernels._native"):
        return "measuring it takes the native kernels, which were not built"
    return None


def _notes(
    params: ContextParams, speed: SpeedParams, decodes: bool, drafts: list[DraftFigure]
) -> list[str]:
    no_share = _why_no_share(params) if decodes else None
    notes = [f"Decode is not shown as a share of bandwidth: {no_share}."] if no_share else []
    if decodes and not no_share and params.stages > 1:
        notes.append("The bandwidth is that of one stage's threads: a stream is on one at a time.")
    if params.draft != NONE and speed.workloads():
        notes.append("Replies to random tokens often loop, which flatters --draft.")
    if (speed.against or speed.against_single or speed.against_pipeline) and speed.runs < 6:
        notes.append("A 95% interval needs --runs 6 or more.")
    return notes + [
        f"In {figure.work}, {figure.side} gave other tokens for {differing} of the prompts. That "
        "is a fault, unless the ops are torch's or the wire's codec varies from batch to batch."
        for figure in drafts
        if (differing := len(figure.by_prompt) - figure.equal_prompts)
    ]
