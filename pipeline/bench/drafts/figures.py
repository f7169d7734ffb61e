"""Turns the timed replies into the rows of the report."""

from collections.abc import Mapping
from statistics import median

from pipeline.bench.ratios import compare
from pipeline.bench.speed.report import NO_DRAFTS, OURS, WAITING, DraftFigure, DraftSpeedup
from pipeline.engine.output.tasks import Completion
from pipeline.errors import PipelineError
from pipeline.params.draft import DraftOptions

Replies = list[list[Completion]]  # by prompt, then by run


def speed_of(replies: Replies) -> float:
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
            tokens_per_s=speed_of(own),
            by_prompt=[speed_of([runs]) for runs in own],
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
    speeds = [(speed_of([a]), speed_of([b])) for a, b in zip(ours, theirs, strict=True)]
    if not (timed := [pair for pair in speeds if all(pair)]):
        raise PipelineError("Every reply ended at its first token, so there is no decode to time.")
    ratios, paired = [a / b for a, b in timed], compare(*zip(*timed, strict=True))
    overall = speed_of(ours) / speed_of(theirs)
    return DraftSpeedup(overall, min(ratios), max(ratios), paired.paired, paired.interval)
