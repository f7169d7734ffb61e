"""A rank's weights from one epoch or head to the next, loaded again only if they are to differ."""

from collections.abc import Callable

from ..model.checkpoint import Checkpoint
from ..model.share import Backends
from ..params import ContextParams
from ..placement import Assignment
from .holding import Holding
from .report import rss


class Keeper:
    """Belongs to the computing thread."""

    def __init__(self, params: ContextParams) -> None:
        self._backends = Backends(params)  # now, so that a bad --device fails now
        self.idle_rss = rss()
        self.holding: Holding | None = None
        self.checkpoint: Checkpoint | None = None  # that it came from
        self._made_from: tuple[object, ...] = ()
        self._check: Callable[[], None] | None = None

    def hold(
        self,
        params: ContextParams,
        checkpoint: Checkpoint,
        model_hash: str,
        assignment: Assignment,
        check: Callable[[], None],
    ) -> Holding:
        """These layers, with empty caches. `check` may raise to end the load, and only that."""
        wanted = (model_hash, params.quant, params.cache_type)
        if self.holding and (wanted, assignment) == (self._made_from, self.holding.assignment):
            self.forget_all()
            return self.holding
        if self._made_from != wanted:
            self.drop()  # freed before the new layers take their place
        old, self.holding, self._check = self.holding, None, check
        try:
            self.holding = Holding(
                params, checkpoint, self._backends, assignment, self._check_the_load, old
            )
        finally:
            self._check = None
        self.checkpoint, self._made_from = checkpoint, wanted
        return self.holding

    def forget_all(self) -> None:
        if self.holding:
            self.holding.share.forget_all()

    def drop(self) -> None:
        holding, self.holding, self.checkpoint = self.holding, None, None
        if holding:
            holding.close()

    def retreat(self, error: Exception) -> bool:
        """Whether this is a fault of the GPU, after which the rank can go on under a new plan."""
        if retreats := self._backends.retreat(error):
            self.drop()
        return retreats

    def _check_the_load(self) -> None:
        if self._check:
            self._check()
