"""A rank's weights from one epoch or head to the next, loaded again only if they are to differ."""

from collections.abc import Callable

from pipeline.model.checkpoint import Checkpoint
from pipeline.model.shard import Backends
from pipeline.params import ContextParams
from pipeline.placement import Assignment
from pipeline.system.memory import rss

from .model_runner import ModelRunner


class RunnerCache:
    """Belongs to the computing thread."""

    def __init__(self, params: ContextParams) -> None:
        self._backends = Backends(params)  # now, so that a bad --device fails now
        self.idle_rss = rss()
        self.runner: ModelRunner | None = None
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
    ) -> ModelRunner:
        """These layers, with empty caches. `check` may raise to end the load, and only that."""
        wanted = (model_hash, params.quant, params.cache_type)
        if self.runner and (wanted, assignment) == (self._made_from, self.runner.assignment):
            self.forget_all()
            return self.runner
        if self._made_from != wanted:
            self.drop()  # freed before the new layers take their place
        old, self.runner, self._check = self.runner, None, check
        try:
            self.runner = ModelRunner(
                params, checkpoint, self._backends, assignment, self._check_the_load, old
            )
        finally:
            self._check = None
        self.checkpoint, self._made_from = checkpoint, wanted
        return self.runner

    def forget_all(self) -> None:
        if self.runner:
            self.runner.shard.forget_all()

    def drop(self) -> None:
        runner, self.runner, self.checkpoint = self.runner, None, None
        if runner:
            runner.close()

    def retreat(self, error: Exception) -> bool:
        """Whether this is a fault of the GPU, after which the rank can go on under a new plan."""
        if retreats := self._backends.retreat(error):
            self.drop()
        return retreats

    def _check_the_load(self) -> None:
        if self._check:
            self._check()
