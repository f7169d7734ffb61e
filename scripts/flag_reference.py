"""Write the flag reference in docs/command-line.md from pipeline-run's own parser."""

import argparse
import textwrap
from pathlib import Path

from cli.run import make_parser

PAGE = Path(__file__).parent.parent / "docs" / "command-line.md"
BEGIN, END = "<!-- written by scripts/flag_reference.py -->", "<!-- end -->"


def _entry(action: argparse.Action) -> str:
    spellings = [f"`{name}`" for name in action.option_strings]
    if not spellings:
        spellings = [f"`{action.metavar}`"]
    elif action.metavar:
        value = f"[{action.metavar}]" if action.nargs == "?" else action.metavar
        spellings[-1] = f"`{action.option_strings[-1]} {value}`"
    line = f"- {', '.join(spellings)}: {action.help}"
    return textwrap.fill(line, 110, subsequent_indent="  ", break_on_hyphens=False)


def updated(page: str) -> str:
    """The page with the present flags between its two marks, grouped as in --help."""
    groups: dict[str, list[str]] = {}
    for group in make_parser()._action_groups:
        for action in group._group_actions:
            groups.setdefault(str(group.title), []).append(_entry(action))
    reference = "".join(
        f"### {title.capitalize()}\n\n" + "\n".join(entries) + "\n\n"
        for title, entries in groups.items()
    )
    return f"{page[: page.index(BEGIN)]}{BEGIN}\n\n{reference}{page[page.index(END) :]}"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
