"""What the ring at hand means for kept state."""

from collections.abc import Callable
from typing import Any

from ..model.checkpoint import Checkpoint
from ..params import ContextParams
from .desk import Desk
from .forming import Former


class Upkeep:
    """`with_a_ring` does a job on the computing thread."""

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        former: Former,
        desk: Desk,
        with_a_ring: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._params, self._checkpoint, self._former = params, checkpoint, former
        self._desk, self._with_a_ring = desk, with_a_ring

    def adopt(self) -> None:
        """A ring begins to serve, or its codecs have been switched."""
