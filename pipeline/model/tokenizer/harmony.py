"""gpt-oss's chat format, in which one reply is several messages, each on a named channel:

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...<|return|>
"""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .interface import Tokenizer
from .thinking import Thinking

ANSWER_HEADER = "<|channel|>final<|message|>"

_ENDS = ("<|return|>", "<|call|>")
_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_FINAL = re.compile(r"<\|channel\|>final(?:(?!<\|message\|>).){0,64}<\|message\|>", re.DOTALL)
_HEADERS = ("<|", "to=")  # how they begin
_DEVELOPER = secrets.token_hex(16)
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class _Analysis(Thinking):
    """Reasoning as gpt-oss writes it, on the analysis channel."""

    def answer_at(self, reply: str) -> int | None:
        """Where the answer begins: after the header of the first message that is no analysis."""
        rest = self.opener + reply if self.opened else reply
        while (start := rest.lstrip()).startswith(_HEADERS):
            header, _, rest = rest.partition("<|message|>")
            if "<|channel|>analysis" not in header or "to=" in header:
                return len(reply) - len(rest)
            rest = rest.partition("<|end|>")[2]
        if any(header.startswith(start) for header in _HEADERS):
            return None if rest == reply else len(reply)
        return len(reply) - len(rest)


ANALYSIS = _Analysis(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", opened=False, expected=True
)


@dataclass(frozen=True)
class _Harmony(Tokenizer):
    """A tokenizer that spells out the marks of gpt-oss's channels, for the reply's parser."""

    marks: Mapping[int, bytes]

    def token_bytes(self, token: int) -> bytes:
        """The marks are shown, since the channels would run together without them."""
        return self.marks.get(token) or super().token_bytes(token)


def with_harmony(tokenizer: Tokenizer) -> Tokenizer:
    """The same tokenizer, unless its vocabulary has all of this format's tokens."""
    ids = tokenizer.vocabulary.added.ids
    if not all(name in ids for name in (*_ENDS, *_MARKS)):
        return tokenizer
    marks = {ids[name]: name.encode() for name in _MARKS}
    ends = tokenizer.end_tokens.difference(marks).union(ids[name] for name in _ENDS)
    return _Harmony(**vars(replace(tokenizer, end_tokens=ends)), marks=marks)


def has_channels(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, _Harmony)


def effort(asked: str) -> str:
    """The nearest of the three that the model knows."""
    return _EFFORTS.get(asked, asked)


def as_answer(message: dict[str, Any]) -> dict[str, Any]:
    """The template refuses a reply as it was written, and takes its final channel alone."""
    reply = message["content"]
    if not reply.lstrip().startswith(_HEADERS) or "<|channel|>" not in reply:
        return message
    _, *finals = _FINAL.split(reply)
    return message | {"content": finals[-1].partition("<|end|>")[0] if finals else ""}


def as_developers(message: dict[str, Any]) -> dict[str, Any]:
    """The template drops a later system message. It writes this, for `with_developers` to mend."""
    return {"role": "user", "content": _DEVELOPER + message["content"]}


def with_developers(text: str) -> str:
    text = text.replace(f"user<|message|>{_DEVELOPER}", "developer<|message|>")
    return text.replace(_DEVELOPER, "")
