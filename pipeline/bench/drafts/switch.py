"""Changes how a running ring drafts, so that all sides are timed on the same processes."""

from collections.abc import Callable

from pipeline.engine.api.ring import Ring, engine_of, tokenizer_of
from pipeline.engine.speculative.choose import open_drafter
from pipeline.engine.speculative.drafter import Drafter, Proposer
from pipeline.model.checkpoint import Checkpoint
from pipeline.params import SamplingParams
from pipeline.params.draft import NONE, DraftOptions


class Switch:
    """Each change makes the engine forget what it has learnt. A draft model stays loaded."""

    def __init__(self, ring: Ring, checkpoint: Checkpoint) -> None:
        self.ring = ring
        self.own = DraftOptions(
            **{name: getattr(ring.params, name) for name in DraftOptions.options()}
        )
        load = open_drafter(ring.params, checkpoint, tokenizer_of(ring), ring.context)
        self._kept = _Kept(load) if load else None

    def to(self, options: DraftOptions) -> None:
        """With the ring's own --draft, or none."""
        kept = None if options.draft == NONE else self._kept
        engine_of(self.ring).set_drafting(options, kept.open if kept else None)


class _Kept:
    """A drafter that can be opened again after it is closed."""

    _drafter: Drafter

    def __init__(self, load: Callable[[], Drafter]) -> None:
        self._load: Callable[[], Drafter] | None = load
        self._guessers: list[Proposer] = []

    def open(self) -> Drafter:
        if self._load:
            self._drafter, self._load = self._load(), None
        return self

    @property
    def costly(self) -> bool:
        return self._drafter.costly

    def begin(self, sampling: SamplingParams) -> Proposer:
        self._guessers.append(self._drafter.begin(sampling))
        return self._guessers[-1]

    def close(self) -> None:
        while self._guessers:
            self._guessers.pop().close()
