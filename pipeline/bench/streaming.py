"""`pipeline-bench streaming`: decode with too little memory, against what the drive allows."""

import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from operator import mul
from statistics import mean, median
from typing import NamedTuple

import numpy as np
from rich.console import RenderableType

from pipeline.cluster.protocol import RankReport
from pipeline.engine.api.engine import Engine
from pipeline.engine.api.provenance import Provenance, provenance
from pipeline.errors import InputError
from pipeline.model.checkpoint import open_checkpoint
from pipeline.model.streaming.streamer import Images, folder_for
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.system.memory import landing

from .output import Progress, Report, table
from .params import StreamingParams
from .process import call_in_new_process
from .ratios import Ratio, compare
from .ring_runs import SEED

_PIECE_BYTES = 4 << 20
_THREADS = 4
_ROUND_BYTES = _THREADS * _PIECE_BYTES
_WIDE_BYTES = 64 << 20  # more than most processors cache
_MOST_BYTES = 1 << 30
_PROMPT_TOKENS = 8
_BASE = "one lap, no prefetch"
_HEADERS = "", "laps", "tokens/s", "gain", "read a token", "of drive", "of ideal", "peak", "output"


class Drive:
    """The drive under --cache-dir, timed on a temporary file of `size` bytes, or at most 1 GiB."""

    def __init__(self, params: ContextParams, size: int) -> None:
        folder = folder_for(params)
        self._memory = landing(_WIDE_BYTES)
        self._memory[:] = np.random.default_rng(0).bytes(len(self._memory))
        try:
            self._file = Images(folder, None)
            while self._file.size < min(size, _MOST_BYTES):
                self._file.add(self._memory)
        except OSError as error:
            raise InputError(
                f"cannot time the drive in {folder}: {error.strerror or error}. "
                "Name a folder on a disk with --cache-dir."
            ) from error

    def bytes_per_s(self, wide: bool = False) -> float:
        """Into 16 MiB over and over, which a processor may cache, or if `wide` into 64 MiB."""
        span = _WIDE_BYTES if wide else _ROUND_BYTES

        def read(first: int) -> None:
            for offset in range(first, self._file.size, _ROUND_BYTES):
                self._file.read(offset, self._memory[offset % span :][:_PIECE_BYTES])

        with ThreadPoolExecutor(_THREADS) as threads:
            began = time.perf_counter()
            list(threads.map(read, range(0, _ROUND_BYTES, _PIECE_BYTES)))
            return self._file.size / (time.perf_counter() - began)

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Setting:
    """The runs of one way to stream the layers."""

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
class StreamingReport(Report):
    """The model, its cap and the drive's rate, and each setting's speed against them."""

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
    provenance: Provenance  # of the run with everything resident

    def parts(self) -> Iterator[RenderableType]:
        rate = self.disk_rate
        limit = f", and each rank reads at most {rate / 1e9:.2f}" if rate else ""
        yield (
            f"Weights: {shown_size(self.model_bytes)}. A cap of {shown_size(self.max_memory)} a "
            f"rank leaves room for {self.memory_share:.0%} of them.\n"
            f"The drive gives {self.drive_bytes_per_s / 1e9:.2f} GB/s "
            f"({self.wide_drive_bytes_per_s / 1e9:.2f} into 64 MiB of memory){limit}. "
            f"All resident: {self.resident_tokens_per_s:.2f} tokens/s."
        )
        rows = []
        for one in self.settings:
            speed = str(one.laps), f"{one.tokens_per_s:.2f}", f"{one.gain.paired:.2f}x"
            shares = f"{one.share_of_drive:.0%}", f"{one.share_of_ideal:.0%}"
            read, same = shown_size(one.streamed_bytes), "same" if one.same_output else "DIFFERS"
            over = "" if one.within_caps else " OVER THE CAP"
            peak = shown_size(max(one.peak_rss_bytes)) + over
            rows.append([one.name, *speed, read, *shares, peak, same])
        yield table(_HEADERS, rows, left=[""])


class Trial(NamedTuple):
    """One timed run."""

    output: tuple[list[int], list[float]]  # tokens, and their log probabilities
    tokens_per_s: float
    ranks: list[RankReport]
    provenance: Provenance


def run_trial(params: ContextParams, tokens: int) -> Trial:
    """With a new process as the head, so that its peak memory is this run's."""
    return call_in_new_process("A timed run", _trial, params, tokens)


def _trial(params: ContextParams, tokens: int) -> Trial:
    vocabulary = open_checkpoint(params.model).config.vocabulary
    prompt = random.Random(SEED).choices(range(vocabulary), k=_PROMPT_TOKENS)
    with Engine(replace(params, draft="none")) as engine:
        # The first token comes from the prompt; each one after it is a decode step.
        done = engine.generate(prompt, max_tokens=tokens + 1, temp=0, ignore_eos=True)
        output, ranks = (done.tokens, done.logprobs), engine.ranks()
        return Trial(output, done.decode_tokens_per_s, ranks, provenance(engine, SEED))


def measure_streaming(
    params: ContextParams, options: StreamingParams, progress: Progress
) -> StreamingReport:
    if params.peers:
        raise InputError("this benchmark starts its own ranks: give --local N, not --peers")
    layers, tokens = open_checkpoint(params.model).config.layers, options.decode_tokens
    context = params.context or _PROMPT_TOKENS + tokens + 1
    params = replace(params.without_auto_gpu(), context=context)
    progress("everything resident")
    resident = run_trial(replace(params, max_memory=None, n_layer_window=None), tokens)
    size = sum(rank.weight_bytes for rank in resident.ranks)
    other = mean(rank.peak_rss_bytes - rank.weight_bytes for rank in resident.ranks)
    cap = params.max_memory or round(other + size * options.memory_share / params.ranks)
    room = (cap - other) * params.ranks
    if room >= size:
        raise InputError("the whole model fits in --max-memory, so nothing would be streamed")

    capped = replace(params, max_memory=cap, n_layer_window=layers, prefetch="on")
    settings = {_BASE: replace(capped, prefetch="off"), "one lap": capped}
    if params.ranks > 1:
        settings |= {f"-lw {n}": replace(capped, n_layer_window=n) for n in options.windows}
        settings["as planned"] = replace(capped, n_layer_window=None)
    trials: dict[str, list[Trial]] = {name: [] for name in settings}
    rates, wide_rates = [], []
    with closing(Drive(params, round(size - room))) as drive:
        for run in range(options.runs):
            for name, setting in settings.items():
                progress(f"run {run + 1} of {options.runs}: {name}")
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

    return StreamingReport(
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
        provenance=resident.provenance,
    )
