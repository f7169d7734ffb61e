"""The rows of a codec study as a table, JSON or CSV."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields

from rich.console import Console, ConsoleOptions, Group
from rich.table import Table
from rich.text import Text

from pipeline.bench.output import csv_text, table
from pipeline.comm.codecs.datatypes import AUTO

from .rows import Row, cuts_text

FEW_WINDOWS = 8
_KEYS = ("Cuts", "Datatype")
_HEADERS = (
    *_KEYS,
    "Bits",
    "Perplexity",
    "Change %",
    "KL",
    "Top-1 %",
    "Encode us",
    "Decode us",
    "Tokens/s",
)


def as_json(rows: Sequence[Row]) -> str:
    return json.dumps([asdict(row) for row in rows])


def as_csv(rows: Sequence[Row]) -> str:
    """A list's items share a cell. Spaces part them, since a spreadsheet takes 5/12 for a date."""

    def cell(value: object) -> object:
        return " ".join(map(str, value)) if isinstance(value, list) else value

    cells = ({name: cell(value) for name, value in asdict(row).items()} for row in rows)
    return csv_text([item.name for item in fields(Row)], cells)


def as_table(rows: Sequence[Row]) -> Group:
    first = rows[0]
    swept = any(row.cuts != first.cuts for row in rows)
    heading = [
        f"{first.model} on {first.text}",
        f"Scored tokens: {first.scored_tokens:,}. Windows: {first.windows} of {first.window}."
        + ("" if swept else f" Cuts: {cuts_text(first.cuts)}.")
        + (f" Links: {first.link}." if first.link else "")
        + (f" Compression: {first.compress}." if first.compress != "none" else ""),
    ]
    cells = [[cuts_text(row.cuts) * swept, row.label, *_figures(row)] for row in rows]
    notes = ["± is a standard error. Times are for one row, and tokens/s is prefill."]
    if first.windows == 1:
        notes.append("With one window, the errors say nothing of how other passages differ.")
    elif first.windows < FEW_WINDOWS:
        notes.append(f"With fewer than {FEW_WINDOWS} windows, the errors are rough.")
    notes += [
        f"At {cuts}, the figures are from only {windows} of those windows."
        for cuts, windows in {cuts_text(r.cuts): r.windows for r in rows if not r.error}.items()
        if windows != first.windows
    ]
    notes += [
        f"{row.label} chose {'/'.join(row.link_datatypes)}{f' at {cuts_text(row.cuts)}' * swept}."
        for row in rows
        if row.link_datatypes and AUTO in row.datatype.split("/")
    ]
    return Group(*map(Text, heading), _Columns(cells), *map(Text, notes))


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
