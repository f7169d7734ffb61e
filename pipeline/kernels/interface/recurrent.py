"""The recurrent mixers' scans."""

from typing import Protocol


class RecurrentOps(Protocol):
    pass
