"""From tokens' bytes to streamed text."""

import codecs
from collections.abc import Sequence

from pipeline.model.tokenizer.thinking import Thinking

_SURROGATES = range(0xD800, 0xE000)  # which decoding never gives


class Detokenizer:
    """Turns one reply's tokens into text, holding back whatever may begin a stop string."""

    def __init__(
        self,
        stops: Sequence[str] = (),
        drop_first_space: bool = False,
        thinking: Thinking | None = None,
    ) -> None:
        """With `thinking`, only a stop string that holds its closer applies to the reasoning."""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = stops
        self._drop_space = drop_first_space
        self._thinking = thinking if stops else None  # until the answer has begun
        self._reasoning = ""  # all the text that has gone out until then
        self._held = ""  # text that may yet turn out to begin a stop string
        # A control token that a stop string names is one letter in the text, and is never output.
        self._letters: dict[str, str] = {}  # by the token's name
        self._with_letters = list(stops)
        self.stopped = False

    def push(self, data: bytes) -> str:
        """The text that is now certain."""
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._add(self._decoder.decode(data))

    def push_control(self, name: str) -> str:
        """As `push`, for a token that adds no text."""
        if name not in self._letters:
            if not name or not any(name in stop for stop in self._stops):
                return ""
            letter = chr(_SURROGATES[len(self._letters) % len(_SURROGATES)])
            self._letters[name] = letter
            self._with_letters = [stop.replace(name, letter) for stop in self._with_letters]
        return self._add(self._letters[name])

    def finish(self) -> str:
        """The text held back. The bytes of a character that was cut short are dropped."""
        if not self._reasoning:  # the held text did not open any reasoning after all
            self._thinking = None
        text, held, self._held = self._add(""), self._held, ""
        return text + self._shown(held)

    def _add(self, new: str) -> str:
        text = self._held = self._held + new
        starts = dict.fromkeys([*self._stops, *self._with_letters], 0)  # from where each applies
        answer = 0
        if thinking := self._thinking:
            if (answer_at := thinking.answer_at(self._reasoning + text)) is None:
                return ""
            answer = max(answer_at - len(self._reasoning), 0)
            starts |= {stop: answer for stop in starts if thinking.closer not in stop}
        if found := [at for stop, start in starts.items() if (at := text.find(stop, start)) >= 0]:
            self._held, self.stopped = "", True
            return self._shown(text[: min(found)])
        certain = next(
            at
            for at in range(len(text) + 1)
            if at == len(text)
            or any(at >= start and stop.startswith(text[at:]) for stop, start in starts.items())
        )
        if answer < certain:
            self._thinking = None
        elif thinking:
            self._reasoning += text[:certain]
        self._held = text[certain:]
        return self._shown(text[:certain])

    def _shown(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._letters else text
