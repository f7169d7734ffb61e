"""The report of `pipeline-bench speed`."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from pipeline.bench.output import Report, csv_text, table
from pipeline.bench.ratios import Ratio
from pipeline.bench.workloads import DEPTH_DECODE, DEPTH_PREFILL, FIRST_TOKEN, PREFILL, STREAMS
from pipeline.cluster.protocol import RankReport

OURS, SINGLE, LLAMA_CPP = "pipeline-run", "single rank", "llama.cpp"
NO_DRAFTS, WAITING = "no drafts", "draft-then-wait"
_HEADERS = "Measure", "Side", "Median", "Of bandwidth", "Our speedup", "Paired (95%)", "Settings"
_CSV_COLUMNS = (
    "model ranks threads link measure side process median unit runs prompt_tokens decode_tokens "
    "streams depth bandwidth_share speedup paired_speedup paired_low paired_high overhead settings "
    "worst best drafted accepted cancelled equal_prompts"
)


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class DraftSpeedup:
    """Our decode speed over another side's."""

    overall: float  # of all prompts together
    worst: float  # the rest of each prompt's own ratio
    best: float
    median: float
    interval: tuple[float, float] | None  # 95% for the median


@dataclass(frozen=True)
class DraftFigure:
    """One kind of prompts on one side. Counts are summed over the runs."""

    work: str
    side: str
    draft: str
    draft_length: int
    draft_depth: int
    tokens_per_s: float
    by_prompt: list[float]
    first_token_s: float  # the median
    tokens: int
    drafted: int
    accepted: int
    cancelled: int
    acceptance: float | None
    equal_prompts: int  # whose tokens were, in every run, those of the first with no drafts
    speedup: DraftSpeedup | None


@dataclass(frozen=True)
class Memory:
    """One process's peak memory."""

    side: str
    process: str
    peak_rss_bytes: int
    needed_bytes: int | None = None  # a rank's weights and peak cache
    overhead: float | None = None  # a worker's memory beyond idle, over `needed_bytes`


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
            yield table(_HEADERS, [*map(_row, self.figures)], left=("Measure", "Side", "Settings"))
        if self.drafts:
            yield from _draft_tables(self.drafts)
        yield table(
            ["Side", "Process", "Peak memory", "Weights + cache", "Beyond idle, over those"],
            [
                [
                    row.side,
                    row.process,
                    _mebibytes(row.peak_rss_bytes),
                    "" if row.needed_bytes is None else _mebibytes(row.needed_bytes),
                    "" if row.overhead is None else f"{row.overhead:.2f}x",
                ]
                for row in self.memory
            ],
            left=("Side", "Process"),
        )
        yield from self.notes

    def as_csv(self) -> str:
        """A row for each figure, then one for each process's peak memory."""
        rows = [asdict(figure) | {"runs": len(figure.runs)} for figure in self.figures]
        for row, figure in zip(rows, self.figures, strict=True):
            if ratio := figure.speedup:
                row.update(speedup=ratio.of_medians, paired_speedup=ratio.paired)
                row["paired_low"], row["paired_high"] = ratio.interval or (None, None)
        rows += [_draft_row(figure) | {"runs": self.runs} for figure in self.drafts]
        rows += [
            asdict(memory)
            | {"measure": "peak_rss", "median": memory.peak_rss_bytes, "unit": "bytes"}
            for memory in self.memory
        ]
        shared = {
            "model": self.model,
            "ranks": len(self.ranks),
            "threads": self.threads,
            "link": self.link,
        }
        return csv_text(_CSV_COLUMNS.split(), (shared | row for row in rows))


def _row(figure: Figure) -> list[str]:
    return [
        _label(figure) if figure.side == OURS else "",
        figure.side,
        f"{figure.median:.3f} s" if figure.unit == "s" else f"{figure.median:.1f} t/s",
        "" if figure.bandwidth_share is None else f"{figure.bandwidth_share:.0%}",
        f"{figure.speedup.of_medians:.2f}x" if figure.speedup else "",
        figure.speedup.shown() if figure.speedup else "",
        figure.settings or "",
    ]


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


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
