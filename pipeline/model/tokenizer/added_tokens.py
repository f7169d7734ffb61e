"""The tokens that are matched whole in a text, before the rest is cut into tokens."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from tokenizers import AddedToken

# Inside a token's name, it makes the name ordinary text. No valid Unicode holds a lone surrogate.
AS_TEXT = "\ud800"


class AddedTokens:
    """Finds a vocabulary's added tokens in a text, and has the runs between them encoded."""

    def __init__(self, entries: Mapping[int, AddedToken]) -> None:
        self.entries = entries
        self.ids = {entry.content: token for token, entry in entries.items() if entry.content}

    def encode(self, text: str, encode_run: Callable[[str, bool], list[int]]) -> list[int]:
        """`encode_run` gets each run of text between these tokens, and whether it is the first."""
        parts = self._pattern.split(text)  # run, added token, run, ..., run
        between = [self.ids[name] for name in parts[1::2]]
        tokens: list[int] = []
        for index, run in enumerate(parts[::2]):
            if index > 0 and self.entries[between[index - 1]].rstrip:
                run = run.lstrip()
            if index < len(between) and self.entries[between[index]].lstrip:
                run = run.rstrip()
            tokens += encode_run(run.replace(AS_TEXT, ""), index == 0)
            tokens += between[index : index + 1]
        return tokens

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(f"({any_of(self.ids)})")


def any_of(names: Iterable[str]) -> str:
    """A pattern for the longest that matches. Grouped by first letter: Gemma has thousands."""
    rests: dict[str, list[str]] = {}
    for name in sorted(names, key=len, reverse=True):
        rests.setdefault(name[0], []).append(re.escape(name[1:]))
    groups = [f"{re.escape(first)}(?:{'|'.join(rest)})" for first, rest in rests.items()]
    return "|".join(groups) or "(?!)"


def is_tag(name: str) -> bool:
    """Whether it is written as markup is, as `<s>` and `[INST]` are, unlike a run of spaces."""
    return bool(re.fullmatch(r"<.+>|\[.+\]", name))


def looks_like_control(name: str) -> bool:
    """Files often type such a token as text. DeepSeek's own does so with its roles."""
    return bool(re.fullmatch(r"<[|｜][\w▁]+[|｜]>|<(start|end)_of_turn>", name))
