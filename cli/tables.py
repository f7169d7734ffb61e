"""Plain tables, whose rows are never wrapped, so that scripts can cut them."""

from collections.abc import Sequence

from pipeline.comm.schema import printable


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with nothing in it that a terminal would obey."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
