"""The results of `pipeline-bench speed`. The field names are those of its JSON."""

from dataclasses import dataclass, field

from pipeline.cluster.protocol import RankReport

from .ratios import Ratio

OURS, SINGLE, LLAMA_CPP = "pipeline-run", "single rank", "llama.cpp"
NO_DRAFTS, WAITING = "no drafts", "draft-then-wait"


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
    """One process."""

    side: str
    process: str
    peak_rss_bytes: int
    needed_bytes: int | None = None  # a rank's weights and peak cache
    overhead: float | None = None  # a worker's memory beyond idle, over `needed_bytes`


@dataclass(frozen=True)
class Bandwidth:
    threads: int
    bytes_per_s: float  # the median
    runs: list[float]


@dataclass(frozen=True)
class Report:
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
