"""Prompts that have a model fill in the text between a prefix and a suffix."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .interface import Tokenizer
from .vocabulary import AS_TEXT, any_of


class Marks(NamedTuple):
    """The names of a model's tokens for that."""

    prefix: str
    suffix: str
    middle: str  # empty where the suffix comes first, and the reply goes on from the prefix
    file: str = ""
    ends: tuple[str, ...] = ()  # with which a reply may go on to something else


_FAMILIES = (
    Marks(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        "<|file_sep|>",
        ("<|fim_pad|>", "<|repo_name|>", "<|file_separator|>", "<|endoftext|>"),
    ),
    Marks(
        "<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>", ("<fim_pad>", "<|endoftext|>")
    ),
    Marks(
        "<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"
    ),
    Marks("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    Marks("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>", "", ("\u2581<EOT>",)),
    Marks("[PREFIX]", "[SUFFIX]", ""),
)


def marks_of(tokenizer: Tokenizer) -> Marks | None:
    known = tokenizer.vocabulary.added.ids
    for marks in _FAMILIES:
        if all(name in known for name in marks[:3] if name):
            ends = tuple(name for name in (*marks[:4], *marks.ends) if name in known)
            return marks._replace(file=marks.file if marks.file in known else "", ends=ends)
    return None


def as_text(tokenizer: Tokenizer, text: str) -> str:
    """Text in which `encode_chat` finds no control token."""
    added = tokenizer.vocabulary.added.ids
    names = {
        name for name, token in added.items() if len(name) > 1 and not tokenizer.token_bytes(token)
    }
    names.update(marks.ends if (marks := marks_of(tokenizer)) else ())
    return (
        re.sub(any_of(names), lambda name: name[0][0] + AS_TEXT + name[0][1:], text)
        if names
        else text
    )


def fill_in_prompt(
    tokenizer: Tokenizer, marks: Marks, prefix: str, suffix: str, files: Sequence[tuple[str, str]]
) -> str:
    """`files` are the names and texts of others, which come first."""
    before, after = as_text(tokenizer, prefix), as_text(tokenizer, suffix)
    others = "".join(marks.file + as_text(tokenizer, f"{name}\n{text}\n") for name, text in files)
    if not marks.middle:
        return f"{marks.suffix}{after}{marks.prefix}{others}{before}"
    start = f"{others}{marks.file}\n" if files else ""
    return f"{start}{marks.prefix}{before}{marks.suffix}{after}{marks.middle}"
