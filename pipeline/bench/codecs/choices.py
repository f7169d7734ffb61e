"""A file of multiple-choice questions, as JSON, JSON lines, CSV or TSV, and its scoring.

As in lm-eval, a choice follows its question after a space, and the likeliest choice is the answer.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import InputError
from pipeline.model.tokenizer import Tokenizer
from pipeline.model.tokenizer.fill_in import as_text
from pipeline.model.tokenizer.interface import check_unicode

_QUESTION = ("question", "query", "ctx", "prompt")
_CHOICES = ("choices", "endings", "options")
_ANSWER = ("answer", "answerkey", "label", "gold")
_MAX_CHOICES = len(ascii_lowercase)


class Question(NamedTuple):
    text: str
    choices: list[str]
    answer: int
    where: str  # for messages

    def is_right(self, logprobs: Sequence[float], by_length: bool) -> bool:
        lengths = [len(choice) if by_length else 1 for choice in self.choices]
        return int(np.argmax(np.divide(logprobs, lengths))) == self.answer

    def tokens(self, tokenizer: Tokenizer, context: int) -> list[tuple[list[int], int]]:
        """For each choice, all the ids and the last position that is the question's alone."""

        def encode(text: str) -> list[int]:
            check_unicode(text)
            return [
                *tokenizer.prefix,
                *tokenizer.encode_chat(as_text(tokenizer, text), 2 * context),
            ]

        try:
            asked = encode(self.text)
            wholes = [encode(f"{self.text} {choice}") for choice in self.choices]
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from None
        if (longest := max(map(len, wholes))) > context:
            raise InputError(f"{self.where} has {longest} tokens, and the context is {context}")
        if not 0 < len(asked) < min(map(len, wholes)):
            raise InputError(f"{self.where}: the question or a choice has no token of its own")
        return [(asked + whole[len(asked) :], len(asked) - 1) for whole in wholes]


def read_questions(text: str, path: str) -> list[Question]:
    is_json = text.lstrip().startswith(("[", "{"))
    questions = []
    for where, record in _from_json(text, path) if is_json else _from_table(text, path):
        try:
            questions.append(_question(record, where))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    if not questions:
        raise InputError(f"{path} has no question")
    return questions


def _from_json(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """One list, or one value after another, on however many lines."""
    decoder, space, at, line = json.JSONDecoder(), re.compile(r"\s*"), 0, 1
    while (start := space.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON: {error}") from None
        if isinstance(value, list):
            yield from ((f"{path}, question {n}", one) for n, one in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start, at)


def _from_table(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """The first row names the columns. Spreadsheets part cells by comma, semicolon or tab."""
    lines = io.StringIO(text)
    first = next((line for line in lines if line.strip() and not line.startswith("sep=")), "")
    skipped = text.count("\n", 0, lines.tell())
    delimiter = max(",;\t", key=first.count)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(csv.reader([first], delimiter=delimiter, skipinitialspace=True))
        names = [name.strip().lower() for name in header]
        if first and not (set(names) & set(_QUESTION) and set(names) & set(_ANSWER)):
            raise InputError(f"{path}: its first row must name columns, as in question,A,B,answer")
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{path} has the column {twice[0]!r:.40} twice")
        for cells in rows:
            where = f"{path}, line {skipped + rows.line_num}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{where} has more cells than columns; quote text with {delimiter!r}"
                )
            if any(cell.strip() for cell in cells):
                yield where, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + rows.line_num}: {error}") from None


def _question(record: Any, where: str) -> Question:
    if not isinstance(record, dict):
        raise InputError("it is not an object with a question, choices and an answer")
    fields = {name.strip().lower(): value for name, value in record.items()}
    text, answer = _field(fields, _QUESTION), _field(fields, _ANSWER)
    choices, labels = _choices(fields)
    choices = [str(one) if type(one) in (int, float) else one for one in choices]
    if not all(isinstance(one, str) and one.strip() for one in (text, *choices)):
        raise InputError("its question and each choice must be text that is not empty")
    if not 2 <= len(choices) <= _MAX_CHOICES:
        raise InputError(f"it must have 2 to {_MAX_CHOICES} choices, not {len(choices)}")
    choices = [one.strip() for one in choices]
    return Question(text.strip(), choices, _answer(answer, choices, labels), where)


def _field(fields: dict[str, Any], names: Sequence[str]) -> Any:
    """The first that is there. HellaSwag, for one, has both a query and a ctx."""
    for name in filter(fields.__contains__, names):
        return fields[name]
    raise InputError(f"it has none of {', '.join(names)}")


def _choices(fields: dict[str, Any]) -> tuple[list[Any], list[str]]:
    """With their labels in lower case, if the file gives any."""
    if "a" in fields and not fields.keys() & set(_CHOICES):
        labels = [letter for letter in ascii_lowercase if letter in fields]
        if not ascii_lowercase.startswith("".join(labels)):  # such as N, for a row's number
            raise InputError(f"its choices {', '.join(labels).upper()} have a gap in their letters")
        while labels and fields[labels[-1]] in ("", None):  # a row with fewer choices than others
            labels.pop()
        return [fields[label] for label in labels], labels
    choices = _field(fields, _CHOICES)
    if isinstance(choices, str):
        try:
            choices = json.loads(choices)
        except (ValueError, RecursionError):
            raise InputError("its choices must be a JSON list, or columns A, B, C...") from None
    given = None
    if isinstance(choices, dict):  # ARC's two lists, or each choice under its label
        is_arc = "text" in choices
        given = choices.get("label") if is_arc else list(choices)
        choices = choices["text"] if is_arc else list(choices.values())
    if not isinstance(choices, list):
        raise InputError("its choices are not a list")
    if given is not None and not (isinstance(given, list) and len(given) == len(choices)):
        raise InputError("its choices do not have one label each")
    return choices, [str(label).strip().lower() for label in given or ()]


def _answer(answer: Any, choices: list[str], labels: list[str]) -> int:
    """A label, a JSON number from 0, or text that fits one choice as number, letter or itself."""
    word, count = str(answer).strip(), len(choices)
    if word.lower() in labels:
        return labels.index(word.lower())
    meant = set()
    if re.fullmatch(r"[0-9]{1,2}(\.0)?", word) and float(word) < count:
        meant.add(int(float(word)))
    if isinstance(answer, str):
        meant.update(
            at for at in range(count) if word.lower() == ascii_lowercase[at] and not labels
        )
        meant.update([choices.index(word)] if word in choices else ())
    if len(meant) == 1:
        return meant.pop()
    if meant:
        raise InputError(f"its answer {answer!r} is one choice's text, and another's place")
    raise InputError(
        f"its answer {answer!r:.80} is not a choice's letter, its text, or its number from 0 to "
        f"{count - 1}"
    )
