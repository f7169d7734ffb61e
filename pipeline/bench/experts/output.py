"""The report of `pipeline-bench experts` as tables, JSON or CSV."""

import json
from dataclasses import asdict

from rich.console import Group
from rich.table import Table
from rich.text import Text

from pipeline.bench.output import csv_text, table
from pipeline.bench.ratios import Ratio
from pipeline.options import shown_size

from .params import CHUNK, PREFETCH, SLOTS, THREADS, Setting
from .report import Report

PHASES = ("prefill", "decode")
_HEADERS = ("tokens/s", "hits", "ahead", "MB a token", "read s", "repack s", "wait s", "base is")


def label(setting: Setting) -> str:
    return {
        SLOTS: f"{setting.expert_slots} slots",
        CHUNK: f"{setting.chunk_kb} KiB pieces",
        THREADS: f"{setting.io_threads} thread{'s' * (setting.io_threads > 1)}",
        PREFETCH: f"prefetch {setting.expert_prefetch}",
    }.get(setting.varies, setting.varies)


def describe_base(report: Report) -> str:
    base = report.rows[0].setting
    return (
        f"{base.expert_slots} slots for {report.experts} experts of "
        f"{shown_size(report.expert_bytes)}, {base.chunk_kb} KiB pieces, {base.io_threads} "
        f"reading threads, prefetch {base.expert_prefetch}"
    )


def as_json(report: Report) -> str:
    return json.dumps(asdict(report))


def as_csv(report: Report) -> str:
    rows = [
        {**asdict(row.setting), "phase": phase, **asdict(getattr(row, phase))}
        for row in report.rows
        for phase in PHASES
    ]
    return csv_text(list(rows[0]), rows)


def as_tables(report: Report) -> Group:
    drive, memory = report.drive, report.memory
    lines = [
        f"The drive alone, {'with direct I/O' if drive.direct else 'through the page cache'}: "
        f"{drive.pieces_bytes_per_s / 1e9:.2f} GB/s in pieces and "
        f"{drive.whole_bytes_per_s / 1e9:.2f} in whole reads, {_ratio(drive.pieces_speedup)}; "
        f"{drive.best_bytes_per_s / 1e9:.2f} at best.",
        f"Peak memory of the base: {shown_size(memory.peak_rss_bytes)} = idle "
        f"{shown_size(memory.idle_rss_bytes)} + dense {shown_size(memory.dense_bytes)} + slots "
        f"{shown_size(memory.slot_bytes)} + KV {shown_size(memory.cache_bytes)} + other "
        f"{memory.other_bytes / (1 << 20):.1f} MiB.",
        f"Logits are {'' if report.identical else 'NOT '}bit-identical in all runs.",
    ]
    if report.prefill_over_bound:
        ratio = _ratio(report.prefill_over_bound)
        lines.insert(
            1, f"Prefill takes {ratio} the longer of resident compute and the drive's time."
        )
    title = f"{report.model}, {report.backend} ops, -t {report.threads}, median of {report.runs}"
    return Group(
        Text(f"{title}\nbase: {describe_base(report)}"),
        _table(report, "prefill", report.prompt_tokens),
        _table(report, "decode", report.decode_tokens),
        *map(Text, lines),
    )


def _table(report: Report, name: str, tokens: int) -> Table:
    rows = []
    for row in report.rows:
        phase = getattr(row, name)
        reading = [
            f"{phase.hit_rate:.0%}",
            f"{phase.prefetch_hit_rate:.0%}",
            f"{phase.bytes_per_token / 1e6:.2f}",
            *(f"{seconds:.2f}" for seconds in (phase.read_s, phase.repack_s, phase.wait_s)),
        ]
        rows.append(
            [
                label(row.setting),
                f"{phase.tokens_per_s:.1f}",
                *(reading if row.setting.expert_slots else [""] * len(reading)),
                _ratio(getattr(row, f"{name}_speedup")) if row is not report.rows[0] else "",
            ]
        )
    first = f"{name} of {tokens}"
    return table([first, *_HEADERS], rows, left=[first])


def _ratio(ratio: Ratio) -> str:
    interval = " ({:.2f} to {:.2f})".format(*ratio.interval) if ratio.interval else ""
    return f"{ratio.paired:.2f}x{interval}"
