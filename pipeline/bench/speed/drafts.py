"""`pipeline-bench speed --measure copy,chat`: each prompt with drafts and without, in turn."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.resources import files
from statistics import median
from typing import Any

from rich.table import Table

from pipeline.bench.output import Progress, table
from pipeline.bench.params import SpeedParams
from pipeline.bench.ratios import compare, in_turn
from pipeline.bench.workloads import OURS
from pipeline.engine.api.engine import Engine
from pipeline.engine.output.tasks import Completion
from pipeline.engine.speculative.drafters import Drafter, LayerLoader, Proposer, open_drafter
from pipeline.errors import PipelineError
from pipeline.model.checkpoint import Checkpoint
from pipeline.options import pick
from pipeline.params import NONE, DraftOptions, SamplingParams

NO_DRAFTS, WAITING = "no drafts", "draft-then-wait"  # the sides, beside ours
Replies = list[list[Completion]]  # by prompt, then by run
_WAITING_LENGTHS = 2, 4, 8, 16
_KEPT = 3, 2, 2, 1  # of those lengths, after each of the first prompts
_WARM_UP = "Count from one to ten."
_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class DraftSpeedup:
    """Our decode speed over another side's."""

    overall: float  # of all prompts together
    worst: float  # the rest of each prompt's own ratio
    best: float
    median: float
    interval: tuple[float, float] | None  # 95% for the median


@dataclass(frozen=True)
class DraftFigure:
    """One kind of prompts on one side. Counts are summed over the runs."""

    work: str
    side: str
    draft: str
    draft_length: int
    draft_depth: int
    tokens_per_s: float
    by_prompt: list[float]
    first_token_s: float  # the median
    tokens: int
    drafted: int
    accepted: int
    cancelled: int
    acceptance: float | None
    equal_prompts: int  # whose tokens were, in every run, those of the first with no drafts
    speedup: DraftSpeedup | None


def draft_tables(figures: list[DraftFigure]) -> list[Table]:
    speeds, counts = [], []
    for one in figures:
        work, gain = one.work if one.side == OURS else "", one.speedup
        ratios = [f"{x:.2f}x" for x in (gain.overall, gain.worst, gain.best)] if gain else [""] * 3
        times = f"{one.tokens_per_s:.1f} t/s", f"{one.first_token_s:.3f} s"
        speeds.append([work, one.side, *times, *ratios])
        if one.side != NO_DRAFTS:
            numbers = map(str, (one.draft_length, one.drafted, one.accepted, one.cancelled))
            share = "" if one.acceptance is None else f"{one.acceptance:.0%}"
            equal = f"{one.equal_prompts} of {len(one.by_prompt)}"
            counts.append([work, one.side, *numbers, share, equal])
    names = "Work", "Side"
    of_speeds = *names, "Decode", "First token", "Our speedup", "Worst", "Best"
    of_counts = *names, "Length", "Drafted", "Accepted", "Cancelled", "Rate", "Equal"
    return [table(of_speeds, speeds, names), table(of_counts, counts, names)]


def draft_row(figure: DraftFigure) -> dict[str, Any]:
    row: dict[str, Any] = asdict(figure) | {"measure": figure.work, "median": figure.tokens_per_s}
    row["unit"], row["settings"] = "tokens/s", f"--draft {shlex.quote(figure.draft)}"
    if figure.side != NO_DRAFTS:
        row["settings"] += f" --draft-length {figure.draft_length}"
        row["settings"] += f" --draft-depth {figure.draft_depth}"
    if gain := figure.speedup:
        row.update(speedup=gain.overall, worst=gain.worst, best=gain.best)
        row["paired_speedup"] = gain.median
        row["paired_low"], row["paired_high"] = gain.interval or (None, None)
    return row


def _speed_of(replies: Replies) -> float:
    """All decoded tokens over all the time, with each prompt at its median run."""
    tokens = sum(median(len(one.tokens) - 1 for one in runs) for runs in replies if runs)
    seconds = sum(median(one.decode_s for one in runs) for runs in replies if runs)
    return tokens / seconds if seconds else 0.0


def draft_figures(
    work: str, replies: Mapping[DraftOptions, Replies], *sides: DraftOptions
) -> list[DraftFigure]:
    """`sides` are ours, that with no drafts, and perhaps the best that waits."""
    ours, plain = (replies[side] for side in sides[:2])
    figures = []
    for name, side in zip((OURS, NO_DRAFTS, WAITING), sides, strict=False):
        own = replies[side]
        every = [one for runs in own for one in runs]
        drafted = sum(one.drafted_tokens for one in every)
        accepted = sum(one.accepted_tokens for one in every)
        figure = DraftFigure(
            work=work,
            side=name,
            draft=side.draft,
            draft_length=side.draft_length,
            draft_depth=side.draft_depth,
            tokens_per_s=_speed_of(own),
            by_prompt=[_speed_of([runs]) for runs in own],
            first_token_s=median(one.first_token_s for one in every),
            tokens=sum(len(one.tokens) for one in every),
            drafted=drafted,
            accepted=accepted,
            cancelled=sum(one.cancelled_tokens for one in every),
            acceptance=accepted / drafted if drafted else None,
            equal_prompts=sum(
                all(one.tokens == theirs[0].tokens for one in runs)
                for runs, theirs in zip(own, plain, strict=True)
            ),
            speedup=None if name == OURS else _speedup(ours, own),
        )
        figures.append(figure)
    return figures


def _speedup(ours: Replies, theirs: Replies) -> DraftSpeedup:
    speeds = [(_speed_of([a]), _speed_of([b])) for a, b in zip(ours, theirs, strict=True)]
    if not (timed := [pair for pair in speeds if all(pair)]):
        raise PipelineError("Every reply ended at its first token, so there is no decode to time.")
    ratios, paired = [a / b for a, b in timed], compare(*zip(*timed, strict=True))
    overall = _speed_of(ours) / _speed_of(theirs)
    return DraftSpeedup(overall, min(ratios), max(ratios), paired.paired, paired.interval)


class DraftSwitch:
    """Changes how a running ring drafts, so that all sides are timed on the same processes.

    Each change makes the engine forget what it has learnt. A draft model stays loaded.
    """

    def __init__(self, engine: Engine, checkpoint: Checkpoint) -> None:
        self.engine = engine
        self.own = DraftOptions(**pick(vars(engine.params), DraftOptions.options()))
        load = open_drafter(engine.params, checkpoint, engine.tokenizer, engine.context)
        self._open = load
        if load and not isinstance(load, LayerLoader):  # which the speculator must know as such
            self._open = _ReusableDrafter(load).open

    def to(self, options: DraftOptions) -> None:
        """With the ring's own --draft, or none."""
        self.engine.start().set_drafting(options, None if options.draft == NONE else self._open)


class _ReusableDrafter:
    """A drafter that can be opened again after it is closed."""

    def __init__(self, load: Callable[[], Drafter]) -> None:
        self._load = cache(load)
        self._proposers: list[Proposer] = []

    def open(self) -> Drafter:
        self.costly = self._load().costly
        return self

    def begin(self, sampling: SamplingParams) -> Proposer:
        self._proposers.append(self._load().begin(sampling))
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
    replies = {side: [list[Completion]() for _ in prompts] for side in (ours, plain, *waiting)}
    _reply(switch, ours, _WARM_UP, _WARM_UP_TOKENS)
    for run in range(speed.runs):
        for index, prompt in enumerate(prompts):
            progress(f"Timing {work}, run {run + 1} of {speed.runs}: prompt {index + 1}")
            for side in in_turn([ours, plain, *waiting], run + index):
                replies[side][index].append(_reply(switch, side, prompt, speed.decode_tokens + 1))
            if not run and index < len(_KEPT):
                waiting.sort(key=lambda side: -_speed_of(replies[side]))
                del waiting[_KEPT[index] :]
    return draft_figures(work, replies, ours, plain, *waiting)


def _reply(switch: DraftSwitch, side: DraftOptions, prompt: str, tokens: int) -> Completion:
    switch.to(side)
    return switch.engine.generate(prompt, max_tokens=tokens, temp=0)
