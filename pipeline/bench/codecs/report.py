"""The report of `pipeline-bench codecs`: a row for each codec at each placement."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields

from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table

from pipeline.bench.output import Report, csv_text, save_figure, table
from pipeline.comm.codecs.datatypes import AUTO

FEW_WINDOWS = 8
_KEYS = ("Cuts", "Datatype")
_FIGURES = "Bits", "Perplexity", "Change %", "KL", "Top-1 %", "Encode us", "Decode us", "Tokens/s"
_HEADERS = (*_KEYS, *_FIGURES)


@dataclass(frozen=True, kw_only=True)
class Row:
    """One codec at one placement. The field names are those of the JSON and the CSV."""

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

    @property
    def label(self) -> str:
        return codec_label(self.datatype, self.sparse_percentage)


def cuts_text(cuts: Sequence[int]) -> str:
    return "/".join(map(str, cuts))


def codec_label(datatype: str, sparse_percentage: float | None) -> str:
    return datatype if sparse_percentage is None else f"{datatype} {sparse_percentage:g}%"


@dataclass(frozen=True)
class CodecsReport(Report):
    """All the rows. Its JSON is a plain list of them."""

    rows: list[Row]

    def as_json(self) -> str:
        return json.dumps([asdict(row) for row in self.rows])

    def failure(self) -> str:
        failed = ", ".join(dict.fromkeys(row.label for row in self.rows if row.error))
        return failed and f"{failed} failed; the other rows are complete"

    def plot(self, path: str) -> None:
        from .plot import STYLE, draw

        save_figure(lambda: draw(self.rows), path, STYLE)

    def as_csv(self) -> str:
        """Spaces part a list's items, in one cell: a spreadsheet takes 5/12 for a date."""

        def cell(value: object) -> object:
            return " ".join(map(str, value)) if isinstance(value, list) else value

        cells = ({name: cell(value) for name, value in asdict(row).items()} for row in self.rows)
        return csv_text([item.name for item in fields(Row)], cells)

    def parts(self) -> Iterator[RenderableType]:
        rows, first = self.rows, self.rows[0]
        swept = any(row.cuts != first.cuts for row in rows)
        yield f"{first.model} on {first.text}"
        yield (
            f"Scored tokens: {first.scored_tokens:,}. Windows: {first.windows} of {first.window}."
            + ("" if swept else f" Cuts: {cuts_text(first.cuts)}.")
            + (f" Links: {first.link}." if first.link else "")
            + (f" Compression: {first.compress}." if first.compress != "none" else "")
        )
        yield _Columns([[cuts_text(r.cuts) if swept else "", r.label, *_figures(r)] for r in rows])
        yield "± is a standard error. Times are for one row, and tokens/s is prefill."
        if first.windows == 1:
            yield "With one window, the errors say nothing of how other passages differ."
        elif first.windows < FEW_WINDOWS:
            yield f"With fewer than {FEW_WINDOWS} windows, the errors are rough."
        for cuts, windows in {cuts_text(r.cuts): r.windows for r in rows if not r.error}.items():
            if windows != first.windows:
                yield f"At {cuts}, the figures are from only {windows} of those windows."
        for row in rows:
            if row.link_datatypes and AUTO in row.datatype.split("/"):
                where = f" at {cuts_text(row.cuts)}" if swept else ""
                yield f"{row.label} chose {'/'.join(row.link_datatypes)}{where}."


@dataclass(frozen=True)
class _Columns:
    """One table, or in a narrow terminal several with a few columns each, so no number folds."""

    cells: list[list[str]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        unlimited = options.update_width(1 << 16)
        chosen: list[int] = []
        for column in range(len(_KEYS), len(_HEADERS)):
            needed = console.measure(self._table([*chosen, column]), options=unlimited).maximum
            if chosen and needed > options.max_width:
                yield self._table(chosen)
                chosen = []
            chosen.append(column)
        yield self._table(chosen)

    def _table(self, figures: list[int]) -> Table:
        columns = [*range(len(_KEYS)), *figures]
        headers, *rows = ([line[column] for column in columns] for line in (_HEADERS, *self.cells))
        return table(headers, rows, left=_KEYS)


def _figures(row: Row) -> list[str]:
    if row.error:
        return ["failed"] + [""] * 7
    ratio = row.perplexity_ratio
    return [
        f"{row.bits_per_value:.2f}",
        _with_error(row.perplexity, row.perplexity_standard_error),
        _with_error(None if ratio is None else ratio - 1, row.perplexity_ratio_standard_error, 100),
        _with_error(row.kl, row.kl_standard_error),
        _with_error(row.top1, row.top1_standard_error, 100),
        f"{row.encode_us_per_row:.1f}",
        f"{row.decode_us_per_row:.1f}",
        _with_error(row.tokens_per_s, row.tokens_per_s_standard_error),
    ]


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
