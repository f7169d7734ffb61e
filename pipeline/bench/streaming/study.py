"""Runs each setting in turn. The field names of the results are those of the JSON."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from operator import mul
from statistics import mean, median

from pipeline.bench.ratios import Ratio, compare
from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.params import ContextParams

from .drive import Drive
from .params import StreamingParams
from .trial import PROMPT_TOKENS, Trial, run_trial

_BASE = "one lap, no prefetch"


@dataclass(frozen=True)
class Setting:
    name: str
    laps: int
    tokens_per_s: float  # the median
    runs: list[float]
    streamed_bytes: int  # for each token, by all ranks
    share_of_drive: float  # of the speed at which the drive gives those bytes
    share_of_ideal: float  # the same for what exceeds the caps, as if the pool took no memory
    gain: Ratio  # over the first setting
    peak_rss_bytes: list[int]  # by rank
    within_caps: bool
    same_output: bool  # tokens and log probabilities, as with everything resident


@dataclass(frozen=True)
class Study:
    model: str
    model_bytes: int
    ranks: int
    max_memory: int  # of each rank
    memory_share: float  # of the model, that the caps leave room for beside all else
    resident_tokens_per_s: float
    drive_bytes_per_s: float  # the median
    wide_drive_bytes_per_s: float  # into memory too large for the processor's cache
    disk_rate: int | None
    settings: list[Setting]


def study_streaming(
    params: ContextParams, options: StreamingParams, say: Callable[[str], None]
) -> Study:
    if params.peers:
        raise InputError("this benchmark starts its own ranks: give --local N, not --peers")
    layers, tokens = open_checkpoint(params.model).config.layers, options.decode_tokens
    context = params.context or PROMPT_TOKENS + tokens + 1
    params = replace(params.without_auto_gpu(), context=context)
    say("everything resident")
    resident = run_trial(replace(params, max_memory=None, n_layer_window=None), tokens)
    size = sum(rank.weight_bytes for rank in resident.ranks)
    other = mean(rank.peak_rss_bytes - rank.weight_bytes for rank in resident.ranks)
    cap = params.max_memory or round(other + size * options.memory_share / params.ranks)
    room = (cap - other) * params.ranks
    if room >= size:
        raise InputError("the whole model fits in --max-memory, so nothing would be streamed")

    capped = replace(params, max_memory=cap, n_layer_window=layers, prefetch="on")
    settings = {_BASE: replace(capped, prefetch="off"), "one lap": capped}
    for window in options.windows if params.ranks > 1 else ():
        settings[f"-lw {window}"] = replace(capped, n_layer_window=window)
    if params.ranks > 1:
        settings["as planned"] = replace(capped, n_layer_window=None)
    trials: dict[str, list[Trial]] = {name: [] for name in settings}
    rates, wide_rates = [], []
    with closing(Drive(params, round(size - room))) as drive:
        for run in range(options.runs):
            for name, setting in settings.items():
                say(f"run {run + 1} of {options.runs}: {name}")
                rates.append(drive.bytes_per_s())
                wide_rates.append(drive.bytes_per_s(wide=True))
                trials[name].append(run_trial(setting, tokens))

    rate = median(rates)  # one reading is too short to judge one run by

    def seconds_for(streamed: list[float]) -> float:
        """The ranks share the drive, and --disk-rate binds each alone."""
        return max(sum(streamed) / rate, max(streamed) / (params.disk_rate or rate))

    def summary(name: str) -> Setting:
        runs = trials[name]
        speeds = [trial.tokens_per_s for trial in runs]
        streamed = [[r.streaming.get("streamed_bytes", 0) for r in trial.ranks] for trial in runs]
        ideal = [(size - room) / params.ranks] * params.ranks
        peaks = [max(t.ranks[rank].peak_rss_bytes for t in runs) for rank in range(params.ranks)]
        return Setting(
            name=name,
            laps=len(runs[0].ranks[0].layers),
            tokens_per_s=median(speeds),
            runs=speeds,
            streamed_bytes=round(median(map(sum, streamed))),
            share_of_drive=median(map(mul, speeds, map(seconds_for, streamed))),
            share_of_ideal=median(speeds) * seconds_for(ideal),
            gain=compare(speeds, [trial.tokens_per_s for trial in trials[_BASE]]),
            peak_rss_bytes=peaks,
            within_caps=max(peaks) <= cap,
            same_output=all(trial.output == resident.output for trial in runs),
        )

    return Study(
        model=params.model,
        model_bytes=size,
        ranks=params.ranks,
        max_memory=cap,
        memory_share=room / size,
        resident_tokens_per_s=resident.tokens_per_s,
        drive_bytes_per_s=rate,
        wide_drive_bytes_per_s=median(wide_rates),
        disk_rate=params.disk_rate,
        settings=list(map(summary, settings)),
    )
