"""Tokens with their logprobs, in the two forms that OpenAI has.

The long arrays are iterators. As dictionaries, one token's alternatives take 8 KiB.
"""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.engine.output.tasks import Step
from pipeline.model.tokenizer import Tokenizer

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChatLogprobs:
    """Writes steps as the `logprobs` of a chat's choice."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, steps: Iterable[Step]) -> dict[str, Any]:
        content = (
            self._entry(token, step.logprob)
            | {"top_logprobs": [self._entry(*other) for other in step.alternatives]}
            for token, step in _shown(steps, self._tokenizer)
        )
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.spelling(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _LEAST), "bytes": list(data)}


class TextLogprobs:
    """Writes steps as the `logprobs` of a plain completion's choice.

    Each call goes on where the last one ended. Offsets count characters, from `offset`.
    """

    def __init__(self, tokenizer: Tokenizer, offset: int) -> None:
        self._tokenizer, self._offset = tokenizer, offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, steps: Iterable[Step]) -> dict[str, Any]:
        shown, offsets = list(_shown(steps, self._tokenizer)), []
        for token, _ in shown:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return {
            "tokens": (self._name(token) for token, _ in shown),
            "token_logprobs": (max(step.logprob, _LEAST) for _, step in shown),
            "top_logprobs": (self._top(token, step) for token, step in shown),
            "text_offset": offsets,
        }

    def _top(self, token: int, step: Step) -> dict[str, float]:
        pairs = (*step.alternatives, (token, step.logprob))  # the chosen one is always listed
        return {self._name(one): max(logprob, _LEAST) for one, logprob in pairs}

    def _name(self, token: int) -> str:
        data = self._tokenizer.spelling(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _shown(steps: Iterable[Step], tokenizer: Tokenizer) -> Iterator[tuple[int, Step]]:
    for step in steps:
        if step.token is not None and step.token not in tokenizer.end_tokens:
            yield step.token, step
