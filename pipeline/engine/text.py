"""Tokens' bytes to streamed text: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = (), drop_first_space: bool = False) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = stops
        self._drop_space = drop_first_space
        self._held = ""  # text that may yet turn out to begin a stop string
        self.stopped = False

    def push(self, data: bytes) -> str:
        """The text that is now certain."""
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text = self._held + self._decoder.decode(data)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        certain = next(
            at
            for at in range(len(text) + 1)
            if at == len(text) or any(stop.startswith(text[at:]) for stop in self._stops)
        )
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """The text held back. The bytes of a character that was cut short are dropped."""
        held, self._held = self._held, ""
        return held
