"""Tables on standard output, for every command of pipeline-bench."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType

_WIDTH_IN_A_FILE = 200


def print_rich(renderable: "RenderableType") -> None:
    from rich.console import Console

    Console(width=None if sys.stdout.isatty() else _WIDTH_IN_A_FILE).print(renderable)
