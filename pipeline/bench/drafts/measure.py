"""Runs each prompt with drafts and without, in turn, on one ring."""

import json
from collections.abc import Callable
from dataclasses import replace
from importlib.resources import files

from pipeline.bench.output import Progress
from pipeline.bench.params import SpeedParams
from pipeline.bench.ratios import in_turn
from pipeline.bench.speed.report import DraftFigure
from pipeline.engine.api.ring import Ring, engine_of, tokenizer_of
from pipeline.engine.output.tasks import Completion
from pipeline.engine.speculative.choose import open_drafter
from pipeline.engine.speculative.drafter import Drafter, Proposer
from pipeline.model.checkpoint import Checkpoint
from pipeline.params import SamplingParams
from pipeline.params.draft import NONE, DraftOptions

from .figures import Replies, draft_figures, speed_of

_WAITING_LENGTHS = 2, 4, 8, 16
_KEPT = 3, 2, 2, 1  # of those lengths, after each of the first prompts
_WARM_UP = "Count from one to ten."
_WARM_UP_TOKENS = 8


class DraftSwitch:
    """Changes how a running ring drafts, so that all sides are timed on the same processes.

    Each change makes the engine forget what it has learnt. A draft model stays loaded.
    """

    def __init__(self, ring: Ring, checkpoint: Checkpoint) -> None:
        self.ring = ring
        self.own = DraftOptions(
            **{name: getattr(ring.params, name) for name in DraftOptions.options()}
        )
        load = open_drafter(ring.params, checkpoint, tokenizer_of(ring), ring.context)
        self._kept = _ReusableDrafter(load) if load else None

    def to(self, options: DraftOptions) -> None:
        """With the ring's own --draft, or none."""
        kept = None if options.draft == NONE else self._kept
        engine_of(self.ring).set_drafting(options, kept.open if kept else None)


class _ReusableDrafter:
    """A drafter that can be opened again after it is closed."""

    _drafter: Drafter

    def __init__(self, load: Callable[[], Drafter]) -> None:
        self._load: Callable[[], Drafter] | None = load
        self._proposers: list[Proposer] = []

    def open(self) -> Drafter:
        if self._load:
            self._drafter, self._load = self._load(), None
        return self

    @property
    def costly(self) -> bool:
        return self._drafter.costly

    def begin(self, sampling: SamplingParams) -> Proposer:
        self._proposers.append(self._drafter.begin(sampling))
        return self._proposers[-1]

    def close(self) -> None:
        while self._proposers:
            self._proposers.pop().close()


def prompts_for(work: str) -> list[str]:
    prompts: list[str] = json.loads(files(__package__).joinpath("prompts.json").read_bytes())[work]
    return prompts


def measure_drafts(
    switch: DraftSwitch, work: str, speed: SpeedParams, progress: Progress
) -> list[DraftFigure]:
    ours, prompts = switch.own, prompts_for(work)
    plain = replace(ours, draft=NONE)
    lengths = _WAITING_LENGTHS if speed.against_wait else ()
    waiting = [replace(ours, draft_length=length, draft_depth=1) for length in lengths]
    replies: dict[DraftOptions, Replies] = {
        side: [[] for _ in prompts] for side in (ours, plain, *waiting)
    }
    _reply(switch, ours, _WARM_UP, _WARM_UP_TOKENS)
    for run in range(speed.runs):
        for index, prompt in enumerate(prompts):
            progress(f"Timing {work}, run {run + 1} of {speed.runs}: prompt {index + 1}")
            for side in in_turn([ours, plain, *waiting], run + index):
                replies[side][index].append(_reply(switch, side, prompt, speed.decode_tokens + 1))
            if not run and index < len(_KEPT):
                waiting.sort(key=lambda side: -speed_of(replies[side]))
                del waiting[_KEPT[index] :]
    return draft_figures(work, replies, ours, plain, *waiting)


def _reply(switch: DraftSwitch, side: DraftOptions, prompt: str, tokens: int) -> Completion:
    switch.to(side)
    return switch.ring.generate(prompt, max_tokens=tokens, temp=0)
