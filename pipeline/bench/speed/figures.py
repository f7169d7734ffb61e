"""Turns the samples of a speed run into the rows of its report."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import median

from pipeline.bench.ratios import compare
from pipeline.bench.workloads import DECODES, FIRST_TOKEN, Sample, Workload
from pipeline.cluster.protocol import RankReport

from .llama_tuning import Tuner
from .report import LLAMA_CPP, OURS, Figure, Memory


@dataclass
class Series:
    """All the runs of one workload."""

    workload: Workload
    samples: dict[str, list[Sample]]  # by side, other than llama.cpp
    tuner: Tuner | None = None
    bytes_per_token: int | None = None
    bandwidths: list[float] = field(default_factory=list)


def figures(series: Series) -> Iterator[Figure]:
    for measure in series.workload.measures:
        for side, samples in series.samples.items():
            yield _figure(series, measure, side, [sample[measure] for sample in samples])
        if tuner := series.tuner:
            best = tuner.winner(measure)
            yield replace(
                _figure(series, measure, LLAMA_CPP, tuner.values(best, measure)),
                settings=shlex.join(best),
                commands=tuner.runs[best][-1].commands,
                tried={shlex.join(tried): tuner.values(tried, measure) for tried in tuner.runs},
            )


def _figure(series: Series, measure: str, side: str, runs: list[float]) -> Figure:
    workload, ours = series.workload, [sample[measure] for sample in series.samples[OURS]]
    is_time = measure == FIRST_TOKEN
    figure = Figure(
        measure,
        side,
        unit="s" if is_time else "tokens/s",
        prompt_tokens=workload.prompt,
        decode_tokens=workload.generate,
        streams=workload.streams,
        depth=workload.depth,
        median=median(runs),
        runs=runs,
    )
    if side != OURS:
        figure = replace(figure, speedup=compare(runs, ours) if is_time else compare(ours, runs))
    if measure in DECODES and series.bytes_per_token:
        bandwidth = median(series.bandwidths)
        figure = replace(
            figure,
            bytes_per_token=series.bytes_per_token,
            bandwidth_bytes_per_s=bandwidth,
            bandwidth_share=figure.median * series.bytes_per_token / bandwidth,
        )
    return figure


def rank_memory(rank: RankReport) -> Memory:
    peak, needed = rank.peak_rss_bytes, rank.weight_bytes + rank.peak_cache_bytes
    # The head also holds a tokenizer and logits, so the ratio would say little there.
    overhead = (peak - rank.idle_rss_bytes) / needed if rank.rank else None
    return Memory(OURS, f"rank {rank.rank}", peak, needed, overhead)


def llama_memory(results: list[Series]) -> list[Memory]:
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
