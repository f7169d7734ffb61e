"""The report of `pipeline-bench codecs`: a row for each codec, on each link and placement."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace

from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table

from pipeline.bench.output import Report, csv_text, save_figure, table
from pipeline.comm.codecs.datatypes import AUTO, EXACT

from .statistics import MIN_PAIRS, pareto_front

FEW_WINDOWS = 8
COMPLETE = "the other rows are complete"
KEY_COLUMNS = ("datatype", "sparse_percentage", "cuts", "link")
PROVENANCE_COLUMNS = (
    *("model_hash", "release", "processors", "devices", "threads", "quantisation", "cache_type"),
    "seed",
)
_KEYS = ("Setting", "Link", "Cuts", "Datatype")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One codec on one link and placement. The field names are those of the JSON and the CSV."""

    datatype: str
    sparse_percentage: float | None
    cuts: list[int]
    bits_per_value: float | None = None  # these figures are None if the codec failed
    perplexity: float | None = None
    perplexity_standard_error: float | None = None
    perplexity_ratio: float | None = None  # over f32's
    perplexity_ratio_standard_error: float | None = None
    kl: float | None = None
    kl_standard_error: float | None = None
    top1: float | None = None
    top1_standard_error: float | None = None
    encode_s: float | None = None
    decode_s: float | None = None
    encode_us_per_row: float | None = None
    decode_us_per_row: float | None = None
    tokens_per_s: float | None = None
    tokens_per_s_standard_error: float | None = None
    payload_bytes: int | None = None
    link_bits_per_value: list[float] | None = None  # the link back to the head is last
    link_datatypes: list[str] | None = None  # for `auto`, its choices, joined by + if they changed
    scored_tokens: int = 0
    windows: int = 0
    window: int
    compress: str
    link: str | None
    model: str
    text: str
    error: str | None = None
    setting: str | None = None  # of a sweep over hosts

    bytes_per_token: float | None = None  # of a generated token, on all links
    decode_datatypes: list[str] | None = None  # `auto` may choose others than for a prompt
    prompt_tokens: int = 0
    first_token_s: float | None = None
    first_token_s_standard_error: float | None = None
    decode_tokens: int = 0
    decode_tokens_per_s: float | None = None
    decode_tokens_per_s_standard_error: float | None = None
    pareto_prefill: bool = False
    pareto_decode: bool = False

    kl_p99: float | None = None
    positions: list[int] | None = None  # where each entry of `kl_by_position` begins
    kl_by_position: list[float] | None = None
    kl_by_cut: list[float | None] | None = None
    greedy_tokens: float | None = None  # the median that are as f32's, before the first that is not
    greedy_same: float | None = None  # the share of windows in which all are
    choices: str | None = None
    questions: int = 0
    accuracy: float | None = None
    accuracy_standard_error: float | None = None
    accuracy_norm: float | None = None  # with each logprob divided by its choice's characters

    baseline: str = EXACT
    kl_difference: float | None = None
    kl_difference_low: float | None = None
    kl_difference_high: float | None = None
    kl_ratio: float | None = None
    kl_ratio_low: float | None = None
    kl_ratio_high: float | None = None
    accuracy_difference: float | None = None
    accuracy_difference_low: float | None = None
    accuracy_difference_high: float | None = None

    model_hash: str = ""
    release: str = ""
    processors: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    threads: list[int] = field(default_factory=list)
    quantisation: str = ""
    cache_type: str = ""
    seed: int = 0
    text_hash: str = ""
    choices_hash: str | None = None
    plugin_hashes: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return codec_label(self.datatype, self.sparse_percentage)

    @property
    def decodes_otherwise(self) -> bool:
        """Then its KL, which is that of a prompt's datatypes, does not go with its decode speed."""
        return bool(self.decode_datatypes and self.decode_datatypes != self.link_datatypes)

    @property
    def network(self) -> tuple[str | None, str | None]:
        """The rows of one network compete for its Pareto fronts."""
        return self.setting, self.link


_Cells = Callable[[Row], dict[str, str]]  # by their columns' headers
SPEEDS = {"prefill": "tokens_per_s", "decode": "decode_tokens_per_s"}


def with_fronts(rows: Sequence[Row]) -> list[Row]:
    marked = list(rows)
    for network in {row.network for row in rows}:
        for phase, speed in SPEEDS.items():
            rivals = {
                at: (row.kl, getattr(row, speed))
                for at, row in enumerate(rows)
                if row.network == network
                and row.kl is not None
                and getattr(row, speed)
                and not (phase == "decode" and row.decodes_otherwise)
            }
            for at, is_on in zip(rivals, pareto_front(list(rivals.values())), strict=True):
                marked[at] = replace(marked[at], **{f"pareto_{phase}": is_on})  # type: ignore[arg-type]
    return marked


def cuts_text(cuts: Sequence[int]) -> str:
    return "/".join(map(str, cuts))


def codec_label(datatype: str, sparse_percentage: float | None) -> str:
    name = re.sub("@[0-9a-f]{16}", "", datatype)  # a calibration file's digest
    return name if sparse_percentage is None else f"{name} {sparse_percentage:g}%"


@dataclass(frozen=True)
class CodecsReport(Report):
    """All the rows. Its JSON is a plain list of them."""

    rows: list[Row]
    plot_by: str = "bits"

    def as_json(self) -> str:
        return json.dumps([asdict(row) for row in self.rows])

    def failure(self) -> str:
        failed = ", ".join(dict.fromkeys(row.label for row in self.rows if row.error))
        return failed and f"{failed} failed; {COMPLETE}"

    def plot(self, path: str) -> None:
        from .plot import STYLE, draw

        save_figure(lambda: draw(self.rows, self.plot_by), path, STYLE)

    def as_csv(self) -> str:
        return csv_text([item.name for item in fields(Row)], map(asdict, self.rows))

    def parts(self) -> Iterator[RenderableType]:
        rows, first = self.rows, self.rows[0]
        swept, one_link = self._varies("cuts"), not self._varies("link")
        yield f"{first.model} on {first.text}"
        yield (
            f"Scored tokens: {first.scored_tokens:,}. Windows: {first.windows} of {first.window}."
            + ("" if swept or not first.cuts else f" Cuts: {cuts_text(first.cuts)}.")
            + (f" Links: {first.link}." if first.link and one_link else "")
            + (f" Compression: {first.compress}." if first.compress != "none" else "")
        )
        yield from dict.fromkeys(map(_provenance, rows))
        yield _table(rows, self._keys, _against_speed)
        yield (
            f"± is a standard error. A prompt has {first.prompt_tokens} tokens. On the Pareto "
            "front, no other row of that link is both faster and more exact."
        )
        distinct = {tuple(self._quality_keys(row).values()): row for row in rows if not row.error}
        for columns, note in self._details():
            yield _table(distinct.values(), self._quality_keys, columns)
            yield note
        yield from self._notes()

    def _details(self) -> Iterator[tuple[_Cells, str]]:
        first = self.rows[0]
        note = "A codec's times are for one row."
        if first.decode_tokens:
            note += (
                f" Greedy text is f32's for the median tokens shown, and for all "
                f"{first.decode_tokens} in that share of windows."
            )
        yield _quality, note
        yield (
            _by_place,
            "The mean KL from each position to the next"
            + (", and with only one link coded." if first.kl_by_cut else "."),
        )
        if first.baseline != EXACT or first.questions:
            note = (
                f"Paired with {first.baseline}, and with 95% intervals from {MIN_PAIRS} pairs on."
            )
            asked = f" Questions: {first.questions:,} of {first.choices}." * bool(first.questions)
            yield _paired, note + asked

    def _notes(self) -> Iterator[str]:
        first = self.rows[0]
        if first.windows == 1:
            yield "With one window, the errors say nothing of how other passages differ."
        elif first.windows < FEW_WINDOWS:
            yield f"With fewer than {FEW_WINDOWS} windows, the errors are rough."
        short = {}
        for row in self.rows:
            where = " ".join(filter(None, list(self._keys(row).values())[:-1]))
            if not row.error and row.windows != first.windows:
                short[where] = row.windows
            if row.link_datatypes and AUTO in row.datatype.split("/"):
                yield f"{row.label} chose {'/'.join(row.link_datatypes)}{where and f' at {where}'}."
                if row.decodes_otherwise:
                    types = "/".join(row.decode_datatypes or ())
                    yield f"It decoded with {types}, which its bits and its KL do not cover."
        for where, windows in short.items():
            yield f"At {where}, the figures are from {windows} windows."

    def _varies(self, name: str) -> bool:
        return any(getattr(row, name) != getattr(self.rows[0], name) for row in self.rows)

    def _keys(self, row: Row) -> dict[str, str]:
        link = (row.link or "none") * self._varies("link")
        cuts = cuts_text(row.cuts) * self._varies("cuts")
        return dict(zip(_KEYS, (row.setting or "", link, cuts, row.label), strict=True))

    def _quality_keys(self, row: Row) -> dict[str, str]:
        """Quality is the same on every link, but under `auto` or if one has had fewer windows."""
        is_even = len({one.windows for one in self.rows if not one.error}) == 1
        is_shared = is_even and AUTO not in row.datatype.split("/")
        return self._keys(row) | ({"Link": ""} if is_shared else {})


def _table(rows: Iterable[Row], keys: _Cells, columns: _Cells) -> "_Columns":
    lines = [keys(row) | columns(row) for row in rows]
    headers = list(dict.fromkeys(header for line in lines for header in line))
    return _Columns(headers, [[line.get(header, "") for header in headers] for line in lines])


@dataclass(frozen=True)
class _Columns:
    """One table, or in a narrow terminal several with a few columns each, so no number folds."""

    headers: list[str]
    cells: list[list[str]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        unlimited = options.update_width(1 << 16)
        chosen: list[int] = []
        for column in range(len(_KEYS), len(self.headers)):
            needed = console.measure(self._table([*chosen, column]), options=unlimited).maximum
            if chosen and needed > options.max_width:
                yield self._table(chosen)
                chosen = []
            chosen.append(column)
        yield self._table(chosen)

    def _table(self, figures: list[int]) -> Table:
        columns = [*range(len(_KEYS)), *figures]
        headers, *rows = ([line[at] for at in columns] for line in (self.headers, *self.cells))
        return table(headers, rows, left=[*_KEYS, "Front"])


def _provenance(row: Row) -> str:
    machines = zip(row.processors, row.devices, row.threads, strict=True)
    ranks = dict.fromkeys(
        f"{cpu}, {device}, {count} thread{'s' * (count > 1)}" for cpu, device, count in machines
    )
    return (
        f"Model {row.model_hash[:16]}, {row.quantisation}. Cache: {row.cache_type}. "
        f"Release {row.release}. Seed {row.seed}. Ranks: {'; '.join(ranks)}."
    )


def _against_speed(row: Row) -> dict[str, str]:
    if row.error:
        return {"Bits": "failed"}
    fronts = [phase for phase in SPEEDS if getattr(row, f"pareto_{phase}")]
    return {
        "Bits": _number(row.bits_per_value, ".2f"),
        "Bytes/token": _number(row.bytes_per_token, ",.0f"),
        "Prefill tokens/s": _measured(row, "tokens_per_s"),
        "Decode tokens/s": _measured(row, "decode_tokens_per_s"),
        "First token ms": _measured(row, "first_token_s", 1e3),
        "KL": _measured(row, "kl"),
        "Top-1 %": _measured(row, "top1", 100),
        "Front": ", ".join(fronts),
    }


def _quality(row: Row) -> dict[str, str]:
    change = row.perplexity_ratio and row.perplexity_ratio - 1
    return {
        "Perplexity": _with_error(row.perplexity, row.perplexity_standard_error),
        "Change %": _with_error(change, row.perplexity_ratio_standard_error, 100),
        "KL p99": _number(row.kl_p99, ".3g"),
        "Greedy tokens": _number(row.greedy_tokens, "g"),
        "Greedy same": _number(row.greedy_same, ".0%"),
        "Encode us": _number(row.encode_us_per_row, ".1f"),
        "Decode us": _number(row.decode_us_per_row, ".1f"),
    }


def _by_place(row: Row) -> dict[str, str]:
    starts = zip(row.positions or (), row.kl_by_position or (), strict=True)
    cells = {f"{start}+": f"{kl:.3g}" for start, kl in starts}
    return cells | {f"Link {at}": _number(kl, ".3g") for at, kl in enumerate(row.kl_by_cut or ())}


def _paired(row: Row) -> dict[str, str]:
    def interval(name: str, form: str, scale: float = 1) -> str:
        figures = (getattr(row, name + end) for end in ("", "_low", "_high"))
        value, low, high = (_number(one and one * scale, form) for one in figures)
        return f"{value} ({low} to {high})" if low else value

    return {
        "KL difference": interval("kl_difference", "+.3g"),
        "KL ratio": interval("kl_ratio", ".3g"),
        "Accuracy %": _measured(row, "accuracy", 100),
        "By length %": _number(row.accuracy_norm and 100 * row.accuracy_norm, ".1f"),
        "Accuracy difference %": interval("accuracy_difference", "+.1f", 100),
    }


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _measured(row: Row, name: str, scale: float = 1) -> str:
    value = getattr(row, name)
    return (
        "" if value is None else _with_error(value, getattr(row, f"{name}_standard_error"), scale)
    )


def _with_error(value: float | None, error: float | None, scale: float = 1) -> str:
    """Rounded to the second digit of the error."""
    if value is None:
        return "overflow"
    value, error = value * scale, (error or 0) * scale
    if not error:
        return f"{value:.0f}" if 1e3 <= value < 1e6 else f"{value:.3g}"
    places = 1 - math.floor(math.log10(error))
    if not -4 <= places <= 6:
        return f"{value:.1e} ±{error:.0e}"
    return f"{value:.{max(places, 0)}f} ±{error:.{max(places, 0)}f}"
