"""The options of speculation."""

from dataclasses import dataclass
from typing import Any

from pipeline.errors import InputError
from pipeline.options import Kind, Params, integer, option, path

AUTO, NONE, LOOKUP = "auto", "none", "lookup"
MAX_DEPTH = 8


def _source(value: Any) -> str:
    try:
        name = path(value)
    except InputError:
        raise InputError(f"{value!r} is not auto, none, lookup or a model") from None
    is_word = isinstance(value, str) and name.strip().lower() in (AUTO, NONE, LOOKUP)
    return name.strip().lower() if is_word else name


# fmt: off
@dataclass(frozen=True, kw_only=True)
class DraftOptions(Params):
    """Where draft tokens come from, and how many are in flight."""

    draft: str = option(
        AUTO, _source, "auto|none|lookup|MODEL",
        "guess tokens ahead, from the text so far or with a small model on the head; "
        "auto uses lookup while it pays", "compute", "-md",
        kind=Kind.MODEL, keywords=(AUTO, NONE, LOOKUP))
    draft_length: int = option(
        4, integer(1, 16), "N", "the most draft tokens in one run", "compute")
    draft_depth: int = option(
        MAX_DEPTH, integer(1, MAX_DEPTH), "N",
        "the most runs of one request in flight; 1 drafts and then waits", "compute")
# fmt: on

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in (AUTO, NONE, LOOKUP) else self.draft
