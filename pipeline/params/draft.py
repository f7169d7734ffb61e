"""The options of speculation."""

from dataclasses import dataclass

from ..options import Params


@dataclass(frozen=True, kw_only=True)
class DraftOptions(Params):
    pass
