"""What every bench gives: progress, and a report that can be shown as tables, JSON or CSV."""

import csv
import io
import json
import os
import stat
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from pipeline.errors import InputError, PipelineError
from pipeline.system.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
PLOT_STYLE: Any = {
    "text.parse_math": False,  # a model's name may hold dollar signs
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "grid.color": "#e6e6e6",
}


class Progress(Protocol):
    """Takes what a bench is about to do and, if it knows, how many of its steps are done."""

    def __call__(self, step: str, done: int = 0, total: int = 0, /) -> None: ...


@dataclass(frozen=True)
class Report:
    """What a bench measured. A subclass's fields are those of its JSON."""

    def parts(self) -> Iterable[RenderableType]:
        """The lines and tables that a terminal shows."""
        raise NotImplementedError

    def failure(self) -> str:
        """Why the exit status is 1, if it is."""
        return ""

    def as_csv(self) -> str:
        """Only for a bench that takes --csv."""
        raise NotImplementedError

    def plot(self, path: str) -> None:
        """Only for a bench that takes --plot."""
        raise NotImplementedError

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    def __rich__(self) -> Group:
        """Lines become `Text`, so that brackets in them are not markup."""
        return Group(*(Text(part) if isinstance(part, str) else part for part in self.parts()))


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], left: Collection[str]) -> Table:
    """Empty columns are left out. Cells are `Text`, so brackets in them are not markup.

    Columns align to the right, except those whose headers are in `left`.
    """
    used = [column for column in range(len(headers)) if any(row[column] for row in rows)]
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for header in (headers[column] for column in used):
        result.add_column(header, justify="left" if header in left else "right", overflow="fold")
    for row in rows:
        result.add_row(*(Text(row[column]) for column in used))
    return result


def csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    return "".join(csv_lines(columns, rows))


def csv_lines(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> Iterator[str]:
    for cells in chain([columns], ([_cell(row.get(name)) for name in columns] for row in rows)):
        line = io.StringIO()
        csv.writer(line).writerow(cells)  # which quotes a cell that has either of its \r\n
        yield line.getvalue()[:-2] + "\n"


def _cell(value: object) -> object:
    """A spreadsheet takes text such as `-fa on` for a formula unless an apostrophe comes first."""
    if isinstance(value, list):  # not parted by slash, since it would take 5/12 for a date
        words = list(map(str, value))
        value = ("; " if any(" " in word for word in words) else " ").join(words)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def check_writable(path: str | Path, flag: str) -> None:
    """Refuse a path that `write_file` would fail on. A file that is there stays as it is."""
    try:
        if Path(path).is_dir() or str(path).endswith(os.sep):
            raise InputError(f"{flag}: {path} is a folder, not a file")
        if Path(path).exists() and not os.access(path, os.W_OK):
            raise InputError(f"{flag}: {path} is read-only")
        if not _is_stream(path):
            tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise InputError(f"{flag}: cannot write {path}: {error.strerror}") from None


def check_plot_path(path: str | Path, flag: str) -> None:
    if Path(path).suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"{flag}: {path} does not end in one of {', '.join(_PLOT_SUFFIXES)}")
    check_writable(path, flag)


def write_file(path: str | Path, data: bytes | Iterable[bytes]) -> None:
    """The file holds either what it held or all of `data`, however this ends."""
    pieces = [data] if isinstance(data, bytes) else data
    try:
        if _is_stream(path):
            with open(path, "wb") as stream:
                stream.writelines(pieces)
            return
        target = Path(os.path.realpath(path))
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else None
        with replacing(target, 0o666 if mode is None else mode) as file:
            file.writelines(pieces)
        if mode is not None:  # which the umask may have narrowed
            target.chmod(mode)
    except OSError as error:
        raise PipelineError(f"cannot write {path}: {error.strerror}") from None


def save_figure(draw: Callable[[], "Figure"], path: str | Path, style: Any = None) -> None:
    """`style` holds until the figure is saved, since its ticks are made only then."""
    import matplotlib

    picture = io.BytesIO()
    with matplotlib.rc_context(style):
        draw().savefig(picture, format=Path(path).suffix.lower()[1:])
    write_file(path, picture.getvalue())


def _is_stream(path: str | Path) -> bool:
    """Such as a named pipe or /dev/null, which must be written to and never replaced."""
    return Path(path).exists() and not Path(path).is_file()
