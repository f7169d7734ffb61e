"""One batch's pass through a stage's layers, from its upload to its download."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from .attention import Run
from .base import Array, BaseOps, Floats, Plan, Rows
from .recurrent import ScanRun

Runs: TypeAlias = list[Run] | list[ScanRun]  # one layer's
Graphs: TypeAlias = dict[Any, Any]  # the steps that a backend has recorded for one stage


class HostStep(NamedTuple):
    """All that differs from one batch to the next."""

    x: Floats
    rotations: list[Floats]
    runs: list[Runs]  # by layer. Every layer's runs have the same starts and lengths
    keep: list[int] | None  # the rows that leave the model's last layer, if not all


class Step(NamedTuple):
    """A HostStep, where the backend computes."""

    x: Array
    rotations: list[Array]
    plans: list[Plan]  # by layer
    keep: Rows | None


class StepOps(BaseOps, Protocol):
    """A backend's ops for a whole step. The bodies here serve one that runs each op when called."""

    def plan(self, runs: Sequence[Runs]) -> list[Plan]:
        """Each layer's runs as `attend` and `scan` take them, made once for a batch."""
        return list(runs)

    def run_step(
        self, compute: Callable[[Step], Array], step: HostStep, graphs: Graphs | None
    ) -> Floats:
        """The result of `compute`, in host memory. No array that its ops return may outlive it,
        apart from those that `select` makes of rows named by the host.

        With `graphs`, the caller promises that `compute` makes the same calls for any step of the
        same shapes, and that none of them touches the host. The backend may then replay them.
        """
        rotations = [self.upload(rotation) for rotation in step.rotations]
        ready = Step(self.upload(step.x), rotations, self.plan(step.runs), step.keep)
        return self.download(compute(ready))
