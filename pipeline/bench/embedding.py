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
from dataclasses import dataclass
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
_MEMORY_FACTORS = 1, 8
_SETTLE_S = 0.3  # after which the last side's threads have stopped spinning


class _Side(NamedTuple):
    name: str
    model: str
    threads: int


@dataclass(frozen=True)
class SideSpeed:
    """One side's speed, and how it compares with sentence-transformers if that ran."""

    name: str
    passages_per_s: float
    ratio: Ratio | None
    least_cosine: float | None


@dataclass(frozen=True)
class EmbedReport(Report):
    """The result of `pipeline-bench embed`."""

    model: str
    threads: int
    passages: int
    sides: list[SideSpeed]
    peer_batch: int | None  # the size with which it was fastest
    peak_bytes: dict[int, int]  # by passages: ours in float32, without the vectors themselves

    def parts(self) -> Iterator[RenderableType]:
        yield f"{self.model}: {self.passages} passages, {self.threads} threads"
        rows = [
            (
                *(one.name, f"{one.passages_per_s:.0f}", one.ratio.shown() if one.ratio else ""),
                "" if one.least_cosine is None else f"{one.least_cosine:.6f}",
            )
            for one in self.sides
        ]
        yield table(("", "passages/s", "ratio", "least cosine"), rows, ("",))
        if self.peer_batch:
            yield f"{PEER} was fastest in batches of {self.peer_batch}."
        else:
            yield f"{PEER} is not installed, so there is nothing to compare with."
        peaks = (f"{shown_size(size)} for {count}" for count, size in self.peak_bytes.items())
        yield f"Peak memory beside the vectors: {', '.join(peaks)}."


def measure_embedding(ring: ContextParams, params: EmbedParams, progress: Progress) -> EmbedReport:
    threads, texts = ring.threads or usable_cores(), passages(params.passages)
    has_peer = util.find_spec("sentence_transformers") is not None
    if has_peer and (ring.model.endswith(".gguf") or ":" in os.path.basename(ring.model)):
        raise InputError(f"{PEER} reads no GGUF, so give a folder or a hub id of safetensors")
    sides = [_Side(name, ring.model, threads) for name in [*_QUANTS, *[PEER] * has_peer]]
    with ExitStack() as stack:
        processes = {side: stack.enter_context(Subprocess(side.name)) for side in sides}

        def run(side: _Side, batch: int = 0) -> tuple[float, Floats]:
            time.sleep(_SETTLE_S)
            return processes[side].call(_timed, side, texts, batch)

        progress("warming up")
        vectors, batch = {side.name: run(side, _PEER_BATCHES[0])[1] for side in sides}, 0
        if has_peer:
            batch = max(_PEER_BATCHES, key=lambda size: run(sides[-1], size)[0])
        speeds: dict[str, list[float]] = {side.name: [] for side in sides}
        for done in range(params.runs):
            progress("embedding", done, params.runs)
            for side in in_turn(sides, done):
                speeds[side.name].append(run(side, batch)[0])
        progress("watching memory")
        counts = [factor * len(texts) for factor in _MEMORY_FACTORS]
        peaks = {n: processes[sides[0]].call(_peak, sides[0], texts, n) for n in counts}
    results = []
    for name, own in speeds.items():
        compares = has_peer and name != PEER
        ratio = compare(own, speeds[PEER]) if compares else None
        cosine = _least_cosine(vectors[name], vectors[PEER]) if compares else None
        results.append(SideSpeed(name, median(own), ratio, cosine))
    return EmbedReport(ring.model, threads, len(texts), results, batch or None, peaks)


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
