"""gpt-oss's chat format, in which one reply is several messages, each on a named channel:

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...<|return|>
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline.model.tokenizer.interface import Tokenizer

ANSWER_HEADER = "<|channel|>final<|message|>"

_ENDS = ("<|return|>", "<|call|>")
_MARKS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
_FINAL = re.compile(r"<\|channel\|>final(?:(?!<\|message\|>).){0,64}<\|message\|>", re.DOTALL)


@dataclass(frozen=True)
class _Harmony(Tokenizer):
    marks: Mapping[int, bytes]

    def token_bytes(self, token: int) -> bytes:
        """The marks are shown, since the channels would run together without them."""
        return self.marks.get(token) or super().token_bytes(token)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if isinstance(messages, list | tuple):
            messages = [_as_answer(message) for message in messages]
        return super().render_chat(messages, add_generation_prompt, variables)


def with_harmony(tokenizer: Tokenizer) -> Tokenizer:
    """The same tokenizer, unless its vocabulary has all of this format's tokens."""
    found = {name: tokenizer.vocabulary.added_id(name) for name in (*_ENDS, *_MARKS)}
    ids = {name: token for name, token in found.items() if token is not None}
    if len(ids) < len(found):
        return tokenizer
    marks = {ids[name]: name.encode() for name in _MARKS}
    ends = tokenizer.end_tokens.difference(marks).union(ids[name] for name in _ENDS)
    return _Harmony(**vars(replace(tokenizer, end_tokens=ends)), marks=marks)


def has_channels(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer, _Harmony)


def _as_answer(message: Mapping[str, str]) -> Mapping[str, str]:
    """The template refuses a reply as it was written, and takes its final channel alone."""
    if not isinstance(message, Mapping) or message.get("role") != "assistant":
        return message
    reply = message.get("content")
    if not isinstance(reply, str) or "<|channel|>" not in reply:
        return message
    _, *finals = _FINAL.split(reply)
    return {**message, "content": finals[-1].partition("<|end|>")[0] if finals else ""}
