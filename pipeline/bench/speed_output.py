"""A speed report as tables, JSON or CSV."""

import json
from dataclasses import asdict

from rich.console import Group
from rich.text import Text

from pipeline.bench.output import csv_text, table
from pipeline.bench.ratios import Ratio
from pipeline.bench.report import OURS, Figure, Report
from pipeline.bench.workloads import DEPTH_DECODE, DEPTH_PREFILL, FIRST_TOKEN, PREFILL, STREAMS

_CSV_COLUMNS = (
    "model ranks threads link measure side process median unit runs prompt_tokens decode_tokens "
    "streams depth bandwidth_share speedup paired_speedup paired_low paired_high overhead settings"
)


def as_json(report: Report) -> str:
    return json.dumps(asdict(report))


def as_csv(report: Report) -> str:
    """A row for each figure, then one for each process's peak memory."""
    rows = [asdict(figure) | {"runs": len(figure.runs)} for figure in report.figures]
    for row, figure in zip(rows, report.figures, strict=True):
        if ratio := figure.speedup:
            row.update(speedup=ratio.of_medians, paired_speedup=ratio.paired)
            row["paired_low"], row["paired_high"] = ratio.interval or (None, None)
    rows += [
        asdict(memory) | {"measure": "peak_rss", "median": memory.peak_rss_bytes, "unit": "bytes"}
        for memory in report.memory
    ]
    shared = {
        "model": report.model,
        "ranks": len(report.ranks),
        "threads": report.threads,
        "link": report.link,
    }
    return csv_text(_CSV_COLUMNS.split(), (shared | row for row in rows))


def as_tables(report: Report) -> Group:
    count = len(report.ranks)
    kernels = ", ".join(dict.fromkeys(f"{rank.backend} {rank.isa}" for rank in report.ranks))
    heading = [
        report.model,
        f"Ranks: {count} ({kernels}). Threads: {report.threads}. Cache: {report.cache_type}."
        + (f" Links: {report.link}." if report.link else "")
        + f" Runs: {report.runs}.",
    ]
    if bandwidth := report.bandwidth:
        heading.append(f"Memory bandwidth: {bandwidth.bytes_per_s / 1e9:.1f} GB/s.")
    speeds = table(
        ["Measure", "Side", "Median", "Of bandwidth", "Our speedup", "Paired (95%)", "Settings"],
        [
            [
                _label(figure) if figure.side == OURS else "",
                figure.side,
                f"{figure.median:.3f} s" if figure.unit == "s" else f"{figure.median:.1f} t/s",
                "" if figure.bandwidth_share is None else f"{figure.bandwidth_share:.0%}",
                f"{figure.speedup.of_medians:.2f}x" if figure.speedup else "",
                _paired(figure.speedup) if figure.speedup else "",
                figure.settings or "",
            ]
            for figure in report.figures
        ],
        left=("Measure", "Side", "Settings"),
    )
    memory = table(
        ["Side", "Process", "Peak memory", "Weights + cache", "Beyond idle, over those"],
        [
            [
                row.side,
                row.process,
                _mebibytes(row.peak_rss_bytes),
                "" if row.needed_bytes is None else _mebibytes(row.needed_bytes),
                "" if row.overhead is None else f"{row.overhead:.2f}x",
            ]
            for row in report.memory
        ],
        left=("Side", "Process"),
    )
    return Group(*map(Text, heading), speeds, memory, *map(Text, report.notes))


def _label(figure: Figure) -> str:
    return {
        PREFILL: f"prefill {figure.prompt_tokens}",
        FIRST_TOKEN: "first token",
        STREAMS: f"{figure.streams} streams, in all",
        DEPTH_PREFILL: f"prefill {figure.prompt_tokens} at {figure.depth}",
        DEPTH_DECODE: f"decode {figure.decode_tokens} at {figure.depth}",
    }.get(figure.measure, f"decode {figure.decode_tokens}")


def _paired(ratio: Ratio) -> str:
    interval = " ({:.2f} to {:.2f})".format(*ratio.interval) if ratio.interval else ""
    return f"{ratio.paired:.2f}x{interval}"


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
