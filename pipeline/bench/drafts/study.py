"""Runs each prompt with drafts and without, in turn, on one ring."""

import json
from collections.abc import Callable
from dataclasses import replace
from importlib.resources import files

from pipeline.bench.report import DraftFigure
from pipeline.bench.speed_params import SpeedParams
from pipeline.engine.output.tasks import Completion
from pipeline.params.draft import NONE, DraftOptions

from .figures import Replies, draft_figures, speed_of
from .switch import Switch

_WAITING_LENGTHS = 2, 4, 8, 16
_KEPT = 3, 2, 2, 1  # of those lengths, after each of the first prompts
_WARM_UP = "Count from one to ten."
_WARM_UP_TOKENS = 8


def prompts_for(work: str) -> list[str]:
    prompts: list[str] = json.loads(files(__package__).joinpath("prompts.json").read_bytes())[work]
    return prompts


def measure_drafts(
    switch: Switch, work: str, speed: SpeedParams, progress: Callable[[str], None]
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
            # Neither drift nor going first may favour a side.
            for side in [ours, plain, *waiting][:: -1 if (run + index) % 2 else 1]:
                replies[side][index].append(_reply(switch, side, prompt, speed.decode_tokens + 1))
            if not run and index < len(_KEPT):
                waiting.sort(key=lambda side: -speed_of(replies[side]))
                del waiting[_KEPT[index] :]
    return draft_figures(work, replies, ours, plain, *waiting)


def _reply(switch: Switch, side: DraftOptions, prompt: str, tokens: int) -> Completion:
    switch.to(side)
    return switch.ring.generate(prompt, max_tokens=tokens, temp=0)
