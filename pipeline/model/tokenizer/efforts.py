"""Which values of `reasoning_effort` a template knows, found by rendering a chat with each."""

import re
from collections.abc import Callable

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # those that clients send
_OFF = ("none", "no_think")


class Efforts:
    """Turns a client's effort, or its wish for thinking or for none, into a template's own."""

    def __init__(self, probe: Callable[..., str]) -> None:
        """`probe` renders one chat with the variables that it is given. Empty is a refusal."""
        on = {"enable_thinking": True, "thinking": True}
        texts = {one: probe(**on, reasoning_effort=one) for one in {*_LEVELS, *_OFF}}
        is_checked = not probe(**on, reasoning_effort="unheard-of")
        known = {
            one: text
            for one, text in texts.items()
            if text and (is_checked or re.search(rf"\b{one}\b", text, re.IGNORECASE))
        }
        if len(set(known.values())) < 2:  # it names an effort by chance, or checks one and no more
            known = known if is_checked else {}
        self._levels = [one for one in _LEVELS[1:] if one in known]
        # Those that it refuses, or takes for another without a word.
        self._unknown = {
            one for one in _LEVELS if one not in known and texts[one] in ("", *known.values())
        }
        usual = probe(**on)
        has_switch = usual != probe(enable_thinking=False, thinking=False)
        # The effort that stops the thinking, if nothing else does.
        self.off = None if has_switch else next((one for one in _OFF if one in known), None)
        self._is_usually_off = bool(self.off and known[self.off] == usual)

    def chosen(self, asked: object, thinks: bool) -> object:
        """The effort to render with, or None for the template's default."""
        if self.off and not thinks:
            return self.off
        if self.off and (asked == "none" or (not asked and self._is_usually_off)):
            asked = "high"
        if not (isinstance(asked, str) and asked in self._unknown and self._levels):
            return asked
        place = _LEVELS.index(asked)  # of two that are as near, the higher
        return min(reversed(self._levels), key=lambda one: abs(_LEVELS.index(one) - place))
