"""The report of `pipeline-bench experts`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from pipeline.bench.output import Report, csv_text, save_figure, table
from pipeline.bench.ratios import Ratio
from pipeline.options import shown_size

BASE, WHOLE, RESIDENT = "base", "whole reads", "resident"
SLOTS, CHUNK, THREADS, PREFETCH = "slots", "chunk", "threads", "prefetch"
PHASES = ("prefill", "decode")
_HEADERS = ("tokens/s", "hits", "ahead", "MB a token", "read s", "repack s", "wait s", "base is")


@dataclass(frozen=True)
class Setting:
    """One way to stream the experts. `varies` is the one respect in which it is not the base."""

    varies: str
    expert_slots: int | None
    chunk_kb: int
    io_threads: int
    expert_prefetch: str

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "varies"}

    def label(self) -> str:
        return {
            SLOTS: f"{self.expert_slots} slots",
            CHUNK: f"{self.chunk_kb} KiB pieces",
            THREADS: f"{self.io_threads} thread{'s' * (self.io_threads > 1)}",
            PREFETCH: f"prefetch {self.expert_prefetch}",
        }.get(self.varies, self.varies)


@dataclass(frozen=True)
class Phase:
    """Prefill or decode. Times are for the whole phase, and overlap: only `wait_s` is sure loss."""

    seconds: float
    tokens_per_s: float
    hit_rate: float  # of the experts needed, those that had been in memory
    prefetch_hit_rate: float  # and those that were read ahead
    bytes_per_token: float
    read_s: float  # while the drive had a read to do
    repack_s: float  # CPU time, summed over the reading threads
    wait_s: float  # with no expert at hand to compute


@dataclass(frozen=True)
class Row:
    """One setting's medians over the rounds."""

    setting: Setting
    prefill: Phase
    decode: Phase
    prefill_speedup: Ratio  # of the base over this setting
    decode_speedup: Ratio


@dataclass(frozen=True)
class Drive:
    """The drive's rates for experts that are only read, with no repacking and no compute."""

    direct: bool
    pieces_bytes_per_s: float  # as the base setting reads
    whole_bytes_per_s: float  # one whole matrix at a time
    best_bytes_per_s: float  # of those two, and of whole matrices on the base's threads
    pieces_speedup: Ratio


@dataclass(frozen=True)
class Memory:
    """The memory of a process that runs only the base setting, as `pipeline-run` would."""

    peak_rss_bytes: int
    idle_rss_bytes: int
    dense_bytes: int
    slot_bytes: int
    cache_bytes: int
    other_bytes: int  # the peak less all of those


@dataclass(frozen=True)
class ExpertsReport(Report):
    """The rows of all settings, and what the drive and the memory allow."""

    model: str
    backend: str
    threads: int
    experts: int
    expert_bytes: int  # the mean
    prompt_tokens: int
    decode_tokens: int
    runs: int
    rows: list[Row]
    drive: Drive
    memory: Memory
    identical: bool  # whether every run gave the same logits
    # The base's prefill time over the longer of the resident one and the drive's for those bytes.
    prefill_over_bound: Ratio | None

    def describe_base(self) -> str:
        base = self.rows[0].setting
        return (
            f"{base.expert_slots} slots for {self.experts} experts of "
            f"{shown_size(self.expert_bytes)}, {base.chunk_kb} KiB pieces, {base.io_threads} "
            f"reading threads, prefetch {base.expert_prefetch}"
        )

    def failure(self) -> str:
        if self.identical or "torch" in self.backend:
            return ""
        return "The runs' logits differ. Check the drive, and the model's files."

    def plot(self, path: str) -> None:
        from .plot import STYLE, draw

        save_figure(draw(self), path, STYLE)

    def as_csv(self) -> str:
        rows = [
            {**asdict(row.setting), "phase": phase, **asdict(getattr(row, phase))}
            for row in self.rows
            for phase in PHASES
        ]
        return csv_text(list(rows[0]), rows)

    def parts(self) -> Iterator[RenderableType]:
        drive, memory = self.drive, self.memory
        yield f"{self.model}, {self.backend} ops, -t {self.threads}, median of {self.runs}"
        yield f"base: {self.describe_base()}"
        yield _table(self, "prefill", self.prompt_tokens)
        yield _table(self, "decode", self.decode_tokens)
        yield (
            f"The drive alone, {'with direct I/O' if drive.direct else 'through the page cache'}: "
            f"{drive.pieces_bytes_per_s / 1e9:.2f} GB/s in pieces and "
            f"{drive.whole_bytes_per_s / 1e9:.2f} in whole reads, {drive.pieces_speedup.shown()}; "
            f"{drive.best_bytes_per_s / 1e9:.2f} at best."
        )
        if self.prefill_over_bound:
            ratio = self.prefill_over_bound.shown()
            yield f"Prefill takes {ratio} the longer of resident compute and the drive's time."
        yield (
            f"Peak memory of the base: {shown_size(memory.peak_rss_bytes)} = idle "
            f"{shown_size(memory.idle_rss_bytes)} + dense {shown_size(memory.dense_bytes)} + slots "
            f"{shown_size(memory.slot_bytes)} + KV {shown_size(memory.cache_bytes)} + other "
            f"{memory.other_bytes / (1 << 20):.1f} MiB."
        )
        yield f"Logits are {'' if self.identical else 'NOT '}bit-identical in all runs."


def _table(report: ExpertsReport, name: str, tokens: int) -> Table:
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
                row.setting.label(),
                f"{phase.tokens_per_s:.1f}",
                *(reading if row.setting.expert_slots else [""] * len(reading)),
                getattr(row, f"{name}_speedup").shown() if row is not report.rows[0] else "",
            ]
        )
    first = f"{name} of {tokens}"
    return table([first, *_HEADERS], rows, left=[first])
