"""The results of `pipeline-bench experts`. The field names are those of its JSON."""

from dataclasses import dataclass

from pipeline.bench.ratios import Ratio

from .params import Setting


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
    """Medians over the rounds."""

    setting: Setting
    prefill: Phase
    decode: Phase
    prefill_speedup: Ratio  # of the base over this setting
    decode_speedup: Ratio


@dataclass(frozen=True)
class Drive:
    """Reads of experts with no repacking and no compute."""

    direct: bool
    pieces_bytes_per_s: float  # as the base setting reads
    whole_bytes_per_s: float  # one whole matrix at a time
    best_bytes_per_s: float  # of those two, and of whole matrices on the base's threads
    pieces_speedup: Ratio


@dataclass(frozen=True)
class Memory:
    """A process of its own that runs the base setting, as `pipeline-run` would."""

    peak_rss_bytes: int
    idle_rss_bytes: int
    dense_bytes: int
    slot_bytes: int
    cache_bytes: int
    other_bytes: int  # the peak less all of those


@dataclass(frozen=True)
class Report:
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
