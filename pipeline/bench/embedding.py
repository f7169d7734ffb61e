"""`pipeline-bench embed`: short passages a second, against sentence-transformers.

Each side has a process of its own, and they take turns on the same number of threads.
"""

import json
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module, resources, util
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from rich.console import RenderableType

from pipeline.engine.api.ring import Ring
from pipeline.errors import InputError
from pipeline.kernels.interface import Floats
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.system.memory import rss
from pipeline.system.topology import usable_cores

from .output import Progress, Report, table
from .params import EmbedParams
from .process import Subprocess
from .ratios import Ratio, compare, in_turn

PEER = "sentence-transformers"
_QUANTS = {"pipeline-run": None, "pipeline-run --quant q8_0": "q8_0"}
_WORDS = 10, 60  # in a passage
_PEER_BATCHES = 16, 32, 64, 128
_PAST_THE_BEST = 0.9  # of the best speed so far; no larger batch is then tried
_WARM_UP = 64  # passages
_MEMORY_FACTORS = 1, 4
_SETTLE_S = 0.3  # after which the last side's threads have stopped spinning


class _Side(NamedTuple):
    name: str
    model: str
    threads: int


@dataclass(frozen=True)
class SideSpeed:
    """One side's speed, and how it compares with sentence-transformers if that ran."""

    name: str
    passages_per_s: list[float]  # in each round
    ratio: Ratio | None
    least_cosine: float | None


@dataclass(frozen=True)
class EmbedReport(Report):
    """The result of `pipeline-bench embed`."""

    model: str
    threads: int
    passages: int
    sides: list[SideSpeed]
    peer_batches: dict[int, float]  # its speed by batch size, of which the rounds take the best
    peak_bytes: dict[int, int]  # by passages: ours with q8_0, without the vectors themselves

    def parts(self) -> Iterator[RenderableType]:
        yield f"{self.model}: {self.passages} passages, {self.threads} threads"
        rows = [
            (
                *(
                    one.name,
                    f"{median(one.passages_per_s):.0f}",
                    one.ratio.shown() if one.ratio else "",
                ),
                "" if one.least_cosine is None else f"{one.least_cosine:.6f}",
            )
            for one in self.sides
        ]
        yield table(("", "passages/s", "ratio", "least cosine"), rows, ("",))
        if tried := [f"{speed:.0f} at {size}" for size, speed in self.peer_batches.items()]:
            yield f"{PEER} ran with its best batch size: {', '.join(tried)}."
        else:
            yield f"{PEER} is not installed, so there is nothing to compare with."
        if peaks := [f"{shown_size(size)} for {count}" for count, size in self.peak_bytes.items()]:
            yield f"Peak memory with q8_0, beside the vectors: {', '.join(peaks)}."


def measure_embedding(
    ring: ContextParams, params: EmbedParams, progress: Progress
) -> Iterator[EmbedReport]:
    """A report after each round, and a last one that has the memory too."""
    threads, texts = ring.threads or usable_cores(), passages(params.passages)
    has_peer = util.find_spec("sentence_transformers") is not None
    if has_peer and (ring.model.endswith(".gguf") or ":" in os.path.basename(ring.model)):
        raise InputError(f"{PEER} reads no GGUF, so give a folder or a hub id of safetensors")
    sides = [_Side(name, ring.model, threads) for name in [*_QUANTS, *[PEER] * has_peer]]
    with ExitStack() as stack:
        processes = {side: stack.enter_context(Subprocess(side.name)) for side in sides}

        def run(side: _Side, batch: int, count: int = len(texts)) -> tuple[float, Floats]:
            time.sleep(_SETTLE_S)
            return processes[side].call(_timed, side, texts[:count], batch)

        progress("warming up")
        for side in sides:
            run(side, _PEER_BATCHES[0], _WARM_UP)
        tried: dict[int, float] = {}
        for size in _PEER_BATCHES if has_peer else ():
            tried[size] = run(sides[-1], size)[0]
            if tried[size] < _PAST_THE_BEST * max(tried.values()):
                break
        batch = max(tried, key=tried.__getitem__, default=0)
        speeds, vectors = {side.name: list[float]() for side in sides}, {}
        for done in range(params.runs):
            progress("embedding", done, params.runs)
            for side in in_turn(sides, done):
                speed, vectors[side.name] = run(side, batch)
                speeds[side.name].append(speed)
            results = [_compared(name, speeds, vectors) for name in speeds]
            yield (report := EmbedReport(ring.model, threads, len(texts), results, tried, {}))
        progress("watching memory")
        counts = [factor * len(texts) for factor in _MEMORY_FACTORS]
        peaks = {n: processes[sides[1]].call(_peak, sides[1], texts, n) for n in counts}
        yield replace(report, peak_bytes=peaks)


def _compared(name: str, speeds: dict[str, list[float]], vectors: dict[str, Floats]) -> SideSpeed:
    own = list(speeds[name])
    if name == PEER or PEER not in speeds:
        return SideSpeed(name, own, None, None)
    cosine = _least_cosine(vectors[name], vectors[PEER])
    return SideSpeed(name, own, compare(own, speeds[PEER]), cosine)


def passages(count: int) -> list[str]:
    """Runs of words from the benches' prompts, the same every time."""
    prompts = json.loads((resources.files("pipeline.bench.speed") / "prompts.json").read_bytes())
    words, draw = " ".join(one for own in prompts.values() for one in own).split(), random.Random(0)
    starts = (draw.randrange(len(words) - _WORDS[1]) for _ in range(count))
    return [" ".join(words[start : start + draw.randint(*_WORDS)]) for start in starts]


def _least_cosine(ours: Floats, theirs: Floats) -> float:
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return float(((ours * theirs).sum(1) / lengths).min())


@cache
def _embedder(side: _Side) -> Callable[[list[str], int], Any]:
    """In a side's own process. Both tokenise with the same library, which reads the variable."""
    os.environ["RAYON_NUM_THREADS"] = str(side.threads)
    if side.name != PEER:
        ring = Ring(side.model, threads=side.threads, quant=_QUANTS[side.name], device="cpu")
        return lambda texts, batch: ring.embed(texts)
    for bar in "tqdm", "tqdm.auto":  # whose own lock would outlive a process that is killed
        import_module(bar).tqdm.set_lock(threading.RLock())
    torch = import_module("torch")
    torch.set_num_threads(side.threads)
    import_module("transformers").logging.disable_progress_bar()
    model = import_module("sentence_transformers").SentenceTransformer(side.model, device="cpu")
    model = model.to(torch.float32)
    return lambda texts, batch: model.encode(texts, batch_size=batch)


def _timed(side: _Side, texts: list[str], batch: int) -> tuple[float, Floats]:
    embed = _embedder(side)
    began = time.perf_counter()
    vectors = embed(texts, batch)
    return len(texts) / (time.perf_counter() - began), vectors


def _peak(side: _Side, texts: list[str], count: int) -> int:
    """Sampled, since the system's own peak may date from the loading."""
    peak, ended = rss(), threading.Event()

    def watch() -> None:
        nonlocal peak
        while not ended.wait(0.01):
            peak = max(peak, rss())

    threading.Thread(target=watch, daemon=True).start()
    vectors: Floats = _embedder(side)(texts * (count // len(texts)), 0)
    ended.set()
    return max(peak, rss()) - vectors.nbytes
