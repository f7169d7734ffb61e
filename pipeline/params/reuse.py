"""The options of the state that outlives a request."""

from dataclasses import dataclass

from ..options import Params


@dataclass(frozen=True, kw_only=True)
class ReuseOptions(Params):
    pass
