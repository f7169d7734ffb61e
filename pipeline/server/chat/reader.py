"""Reading text that is still arriving.

A parser is a generator that yields whenever it needs more. Each step here waits until its result
is certain, so no parser can tell how the text was cut.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Wait: TypeAlias = Generator[None, None, T]

_SPACE = re.compile(r"\s*")
_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_BETWEEN_STRINGS = re.compile(r'[^"{}\[\]<]*')  # "<" begins a tag, so a brace is missing


class MalformedError(Exception):
    """Text that began as a tool call turned out not to be one."""


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # models write line breaks into strings
    except (ValueError, RecursionError):
        raise MalformedError from None


class Reader:
    """A position in a growing text, with the steps that parsers are built from."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def has_more(self) -> Wait[bool]:
        while self.at == len(self.text) and not self.ended:
            yield
        return self.at < len(self.text)

    def sees(self, mark: str) -> Wait[bool]:
        while not self.ended and self._may_become(mark, self.at):
            yield
        return self.text.startswith(mark, self.at)

    def takes(self, mark: str) -> Wait[bool]:
        if found := (yield from self.sees(mark)):
            self.at += len(mark)
        return found

    def expect(self, mark: str) -> Wait[None]:
        if not (yield from self.takes(mark)):
            raise MalformedError

    def run(self, letters: re.Pattern[str]) -> Wait[str]:
        """The longest run of what the pattern repeats."""
        start = self.at
        while True:
            self._pass(letters)
            if self.at < len(self.text) or self.ended:
                return self.text[start : self.at]
            yield

    def space(self) -> Wait[str]:
        return self.run(_SPACE)

    def pour(self, sink: Callable[[str], None], marks: Sequence[str]) -> Wait[str | None]:
        """Give `sink` the text up to the first mark, and take and return that. None at the end."""
        pattern = re.compile("|".join(map(re.escape, marks)) or "(?!)")
        longest = max(map(len, marks), default=0)
        while True:
            if found := pattern.search(self.text, self.at):
                sink(self.text[self.at : found.start()])
                self.at = found.end()
                return found[0]
            end = len(self.text)
            for start in () if self.ended else range(max(self.at, end - longest + 1), end):
                if any(self._may_become(mark, start) for mark in marks):
                    end = start
                    break
            sink(self.text[self.at : end])
            self.at = end
            if self.ended:
                return None
            yield

    def until(self, *marks: str) -> Wait[tuple[str, str | None]]:
        """The text before the first mark, and that mark."""
        pieces: list[str] = []
        mark = yield from self.pour(pieces.append, marks)
        return "".join(pieces), mark

    def json(self) -> Wait[Any]:
        """An object or an array."""
        if not (yield from self.has_more()) or self.text[self.at] not in "{[":
            raise MalformedError
        start, depth, in_string = self.at, 0, False
        while True:
            self._pass(_IN_STRING if in_string else _BETWEEN_STRINGS)
            letter = self.text[self.at : self.at + 1]
            if letter == "<" or (self.ended and letter in ("", "\\")):
                raise MalformedError
            if letter in ("", "\\"):  # the second: an escape has been cut in two
                yield
                continue
            self.at += 1
            in_string ^= letter == '"'
            depth += (letter in "{[") - (letter in "}]")
            if not depth:
                return parse_json(self.text[start : self.at])

    def _pass(self, letters: re.Pattern[str]) -> None:
        if found := letters.match(self.text, self.at):
            self.at = found.end()

    def _may_become(self, mark: str, start: int) -> bool:
        return len(self.text) - start < len(mark) and mark.startswith(self.text[start:])
