"""What one rank holds of the model. The head and the workers all load their part this way."""

from collections.abc import Callable

from ..batch import Batch
from ..kernels.interface import Floats
from ..model.checkpoint import Checkpoint
from ..model.share import Backends, Share
from ..params import ContextParams
from ..placement import Assignment


class Holding:
    """Belongs to the computing thread. `check` may raise to end the load."""

    def __init__(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        backends: Backends,
        assignment: Assignment,
        check: Callable[[], None],
    ) -> None:
        self.assignment = assignment
        self.share = Share(
            checkpoint, backends, assignment, params.quant, params.cache_type, check, params.context
        )

    def forward(self, batch: Batch, x: Floats) -> tuple[Batch, Floats]:
        """The batch as it is to travel on, and this rank's output."""
        return batch, self.share.forward(batch, x)

    def close(self) -> None:
        """Free the weights."""
        del self.share
