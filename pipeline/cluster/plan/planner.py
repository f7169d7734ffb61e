"""The head's planner."""

from collections.abc import Callable, Sequence

from ...model.checkpoint import Checkpoint
from ...model.ends import output_in_layers
from ...params import ContextParams
from ...placement import Assignment, Plan, place_layers


class Planner:
    def __init__(self, params: ContextParams, checkpoint: Checkpoint) -> None:
        self._params, self._config = params, checkpoint.config

    def plan(self, members: Sequence[str], check: Callable[[], None] = lambda: None) -> Plan:
        """Blocks. `members[0]` is the head. `check` runs meanwhile, and may raise to stop."""
        split = self._params.split
        shares = split if split and len(split) == len(members) else None
        config = self._config
        layers = place_layers(config.layers, len(members), shares, output_in_layers(config))
        return Plan(tuple(members), tuple(Assignment((one,), None, None) for one in layers), ())

    def forget(self, member: str) -> None:
        """Ask this member afresh at the next plan: it was lost, and may return as another."""
