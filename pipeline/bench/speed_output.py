"""A speed report as tables, JSON or CSV."""

import json
import shlex
from dataclasses import asdict
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from .output import csv_text, table
from .ratios import Ratio
from .report import NO_DRAFTS, OURS, DraftFigure, Figure, Report
from .workloads import DEPTH_DECODE, DEPTH_PREFILL, FIRST_TOKEN, PREFILL, STREAMS

_CSV_COLUMNS = (
    "model ranks threads link measure side process median unit runs prompt_tokens decode_tokens "
    "streams depth bandwidth_share speedup paired_speedup paired_low paired_high overhead settings "
    "worst best drafted accepted cancelled equal_prompts"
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
    rows += [_draft_row(figure) | {"runs": report.runs} for figure in report.drafts]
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
    tables = [speeds] if report.figures else []
    tables += _draft_tables(report.drafts) if report.drafts else []
    return Group(*map(Text, heading), *tables, memory, *map(Text, report.notes))


def _draft_tables(figures: list[DraftFigure]) -> list[Table]:
    speeds, counts = [], []
    for one in figures:
        work, gain = one.work if one.side == OURS else "", one.speedup
        ratios = [f"{x:.2f}x" for x in (gain.overall, gain.worst, gain.best)] if gain else [""] * 3
        times = f"{one.tokens_per_s:.1f} t/s", f"{one.first_token_s:.3f} s"
        speeds.append([work, one.side, *times, *ratios])
        if one.side != NO_DRAFTS:
            numbers = map(str, (one.draft_length, one.drafted, one.accepted, one.cancelled))
            share = "" if one.acceptance is None else f"{one.acceptance:.0%}"
            equal = f"{one.equal_prompts} of {len(one.by_prompt)}"
            counts.append([work, one.side, *numbers, share, equal])
    names = "Work", "Side"
    return [
        table([*names, "Decode", "First token", "Our speedup", "Worst", "Best"], speeds, names),
        table(
            [*names, "Length", "Drafted", "Accepted", "Cancelled", "Rate", "Equal"], counts, names
        ),
    ]


def _draft_row(figure: DraftFigure) -> dict[str, Any]:
    row: dict[str, Any] = asdict(figure) | {"measure": figure.work, "median": figure.tokens_per_s}
    row["unit"], row["settings"] = "tokens/s", f"--draft {shlex.quote(figure.draft)}"
    if figure.side != NO_DRAFTS:
        row["settings"] += f" --draft-length {figure.draft_length}"
        row["settings"] += f" --draft-depth {figure.draft_depth}"
    if gain := figure.speedup:
        row.update(
            speedup=gain.overall, paired_speedup=gain.median, worst=gain.worst, best=gain.best
        )
        row["paired_low"], row["paired_high"] = gain.interval or (None, None)
    return row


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
