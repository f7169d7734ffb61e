"""`pipeline-bench experts`: what streaming experts from disk costs, under each setting."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, astuple, dataclass, replace
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import psutil
from rich.console import RenderableType
from rich.table import Table

from pipeline.batch import Batch, Span
from pipeline.engine.api.engine import Engine
from pipeline.engine.api.provenance import Provenance, provenance
from pipeline.errors import InputError
from pipeline.kernels.choose import threads_per_rank
from pipeline.kernels.interface import Array, Bytes, Routes
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.expert_cache import LocalStores
from pipeline.model.experts import ExpertStore, ResidentExperts
from pipeline.model.files.blob import Extent
from pipeline.model.files.disk_reader import AlignedFiles, Buffer
from pipeline.model.loader import Loader
from pipeline.model.shard import Backends, ModelShard
from pipeline.model.tokenizer import load_tokenizer
from pipeline.options import shown_size
from pipeline.params import ContextParams
from pipeline.params.memory import MAX_CHUNK_KB, ExpertOptions
from pipeline.system.files import ALIGNMENT, forget
from pipeline.system.memory import landing

from .output import PLOT_STYLE, Progress, Report, csv_text, save_figure, table
from .params import ExpertsParams
from .process import call_in_new_process
from .ratios import Ratio, compare, in_turn

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


BASE, WHOLE, RESIDENT = "base", "whole reads", "resident"
SLOTS, CHUNK, THREADS, PREFETCH = "slots", "chunk", "threads", "prefetch"
_HEADERS = ("tokens/s", "hits", "ahead", "MB a token", "read s", "repack s", "wait s", "base is")
_MOST_BYTES = 512 << 20
_USUAL_BATCH = 512  # prompt tokens
_COUNTERS = ("needed", "hits", "prefetch_hits", "bytes_read", "read_s", "repack_s", "wait_s")
_WHOLE = 1 << 30  # bytes in a piece that is never cut
_CHARACTERS_A_TOKEN = 32  # far more than any text has
_STYLE = PLOT_STYLE | {"font.size": 9, "axes.axisbelow": True}


@dataclass(frozen=True)
class Setting:
    """One way to stream the experts. `varies` is the one respect in which it is not the base."""

    varies: str
    expert_slots: int | None
    chunk_kb: int
    io_threads: int
    expert_prefetch: str

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "varies"}

    def label(self) -> str:
        return {
            SLOTS: f"{self.expert_slots} slots",
            CHUNK: f"{self.chunk_kb} KiB pieces",
            THREADS: f"{self.io_threads} thread{'s' * (self.io_threads > 1)}",
            PREFETCH: f"prefetch {self.expert_prefetch}",
        }.get(self.varies, self.varies)


@dataclass(frozen=True)
class Phase:
    """Prefill or decode. Times are for the whole phase, and overlap: only `wait_s` is sure loss."""

    seconds: float
    tokens_per_s: float
    hit_rate: float  # of the experts needed, those that had been in memory
    prefetch_hit_rate: float  # and those that were read ahead
    bytes_per_token: float
    read_s: float  # while the drive had a read to do
    repack_s: float  # CPU time, summed over the reading threads
    wait_s: float  # with no expert at hand to compute


@dataclass(frozen=True)
class Row:
    """One setting's medians over the rounds."""

    setting: Setting
    prefill: Phase
    decode: Phase
    prefill_speedup: Ratio  # of the base over this setting
    decode_speedup: Ratio


@dataclass(frozen=True)
class Drive:
    """The drive's rates for experts that are only read, with no repacking and no compute."""

    direct: bool
    pieces_bytes_per_s: float  # as the base setting reads
    whole_bytes_per_s: float  # one whole matrix at a time
    best_bytes_per_s: float  # of those two, and of whole matrices on the base's threads
    pieces_speedup: Ratio


@dataclass(frozen=True)
class Memory:
    """The memory of a process that runs only the base setting, as `pipeline-run` would."""

    peak_rss_bytes: int
    idle_rss_bytes: int
    dense_bytes: int
    slot_bytes: int
    cache_bytes: int
    other_bytes: int  # the peak less all of those


@dataclass(frozen=True)
class ExpertsReport(Report):
    """The rows of all settings, and what the drive and the memory allow."""

    model: str
    backend: str
    threads: int
    experts: int
    expert_bytes: int  # the mean
    prompt_tokens: int
    decode_tokens: int
    runs: int
    rows: list[Row]
    drive: Drive
    memory: Memory
    identical: bool  # whether every run gave the same logits
    # The base's prefill time over the longer of the resident one and the drive's for those bytes.
    prefill_over_bound: Ratio | None
    provenance: Provenance

    def describe_base(self) -> str:
        base = self.rows[0].setting
        return (
            f"{base.expert_slots} slots for {self.experts} experts of "
            f"{shown_size(self.expert_bytes)}, {base.chunk_kb} KiB pieces, {base.io_threads} "
            f"reading threads, prefetch {base.expert_prefetch}"
        )

    def failure(self) -> str:
        if self.identical or "torch" in self.backend:
            return ""
        return "The runs' logits differ. Check the drive, and the model's files."

    def plot(self, path: str) -> None:
        save_figure(lambda: _draw(self), path, _STYLE)

    def as_csv(self) -> str:
        rows = [
            {**asdict(row.setting), "phase": phase, **asdict(getattr(row, phase))}
            for row in self.rows
            for phase in ("prefill", "decode")
        ]
        rows = [row | asdict(self.provenance) for row in rows]
        return csv_text(list(rows[0]), rows)

    def parts(self) -> Iterator[RenderableType]:
        drive, memory = self.drive, self.memory
        yield f"{self.model}, {self.backend} ops, -t {self.threads}, median of {self.runs}"
        yield f"base: {self.describe_base()}"
        yield _table(self, "prefill", self.prompt_tokens)
        yield _table(self, "decode", self.decode_tokens)
        yield (
            f"The drive alone, {'with direct I/O' if drive.direct else 'through the page cache'}: "
            f"{drive.pieces_bytes_per_s / 1e9:.2f} GB/s in pieces and "
            f"{drive.whole_bytes_per_s / 1e9:.2f} in whole reads, {drive.pieces_speedup.shown()}; "
            f"{drive.best_bytes_per_s / 1e9:.2f} at best."
        )
        if self.prefill_over_bound:
            ratio = self.prefill_over_bound.shown()
            yield f"Prefill takes {ratio} the longer of resident compute and the drive's time."
        yield (
            f"Peak memory of the base: {shown_size(memory.peak_rss_bytes)} = idle "
            f"{shown_size(memory.idle_rss_bytes)} + dense {shown_size(memory.dense_bytes)} + slots "
            f"{shown_size(memory.slot_bytes)} + KV {shown_size(memory.cache_bytes)} + other "
            f"{memory.other_bytes / (1 << 20):.1f} MiB."
        )
        yield f"Logits are {'' if self.identical else 'NOT '}bit-identical in all runs."


def _table(report: ExpertsReport, name: str, tokens: int) -> Table:
    rows = []
    for row in report.rows:
        phase = getattr(row, name)
        reading = [
            f"{phase.hit_rate:.0%}",
            f"{phase.prefetch_hit_rate:.0%}",
            f"{phase.bytes_per_token / 1e6:.2f}",
            *(f"{seconds:.2f}" for seconds in (phase.read_s, phase.repack_s, phase.wait_s)),
        ]
        shown = reading if row.setting.expert_slots else [""] * len(reading)
        speedup = getattr(row, f"{name}_speedup").shown() if row is not report.rows[0] else ""
        rows.append([row.setting.label(), f"{phase.tokens_per_s:.1f}", *shown, speedup])
    first = f"{name} of {tokens}"
    return table([first, *_HEADERS], rows, left=[first])


def _draw(report: ExpertsReport) -> "Figure":
    """A bar for each setting: where the time goes in prefill and decode, and what decode reads."""
    from matplotlib.figure import Figure

    rows = report.rows
    groups = [BASE if r.setting.varies in (RESIDENT, WHOLE) else r.setting.varies for r in rows]
    places = np.cumsum([1, *(1 if a == b else 1.5 for a, b in pairwise(groups))])
    figure = Figure(figsize=(11, 1.9 + 0.36 * places[-1]), dpi=130, layout="constrained")
    prefill, decode, reads = figure.subplots(1, 3, sharey=True)
    _times(prefill, places, [row.prefill for row in rows], 1)
    _times(decode, places, [row.decode for row in rows], 1000 / report.decode_tokens)
    prefill.set_xlabel(f"seconds to prefill {report.prompt_tokens} tokens")
    decode.set_xlabel("ms to decode a token")
    bars = reads.barh(places, [row.decode.bytes_per_token / 1e6 for row in rows], color="#999999")
    reads.bar_label(bars, [f"{row.decode.hit_rate:.0%} hits" for row in rows], padding=3)
    reads.set_xlabel("MB read to decode a token")
    for axes in prefill, decode, reads:
        axes.grid(axis="x")
        axes.margins(x=0.25)
    prefill.set_yticks(places, [row.setting.label() for row in rows])
    prefill.set_ylim(places[-1] + 0.7, 0.3)
    figure.legend(*prefill.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(f"{Path(report.model).name[:100]}\nbase: {report.describe_base()}")
    return figure


def _times(axes: "Axes", places: Any, phases: Sequence[Phase], scale: float) -> None:
    """Reading and repacking go on beside the computing thread, so they have thin bars below it."""
    total, wait, read, repack = (
        scale * np.array([getattr(phase, name) for phase in phases])
        for name in ("seconds", "wait_s", "read_s", "repack_s")
    )
    axes.barh(places - 0.17, total - wait, 0.46, color="#0072B2", label="compute")
    bars = axes.barh(places - 0.17, wait, 0.46, total - wait, color="#D55E00", label="wait")
    axes.barh(places + 0.16, read, 0.14, color="#555555", label="read, alongside")
    axes.barh(places + 0.32, repack, 0.14, color="#5BBF9A", label="repack (CPU time), alongside")
    axes.bar_label(bars, [f"{phase.tokens_per_s:.1f}/s" for phase in phases], padding=3)


def _stored_matrices(checkpoint: Checkpoint, counts: dict[int, int]) -> list[Extent]:
    """The first experts' matrices, in file order. `counts` is each layer's number of experts."""
    found = set[Extent]()
    for layer, count in counts.items():
        for name in "gate", "up", "down":
            pieces = checkpoint.pieces(f"blk.{layer}.ffn_{name}_exps.weight")
            parts = 1 if len(pieces) >= count else count  # a tensor for each expert, or a stack
            for path, info in pieces:
                size = info.size // parts
                found |= {Extent(path, info.offset + n * size, size) for n in range(parts)}
        if sum(extent.size for extent in found) > 4 * _MOST_BYTES:
            break
    chosen, room = [], _MOST_BYTES
    for extent in sorted(found):
        if room > 0 and extent.size:
            chosen.append(extent)
            room -= extent.size
    return chosen


def _read_rate(matrices: Sequence[Extent], chunk: int, threads: int) -> float:
    """The drive's own rate for these matrices, in bytes a second."""
    forget({extent.path for extent in matrices})
    files, step = AlignedFiles(chunk), max(chunk - ALIGNMENT, ALIGNMENT)
    pieces = [
        Extent(path, offset + at, min(step, size - at))
        for path, offset, size, _ in matrices
        for at in range(0, size, step)
    ]
    room = max(piece.size for piece in pieces) + 2 * ALIGNMENT
    room += -room % ALIGNMENT
    memory = np.frombuffer(landing(threads * room), np.uint8)  # on huge pages, as the reader's is
    memory[::ALIGNMENT] = 0
    left = iter(pieces)  # which the threads share

    def drain(memory: Bytes) -> None:
        buffer = Buffer(memory)
        for piece in left:
            files.read(piece, buffer)

    with closing(files):
        began = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(drain, memory.reshape(threads, room)))
        return sum(piece.size for piece in pieces) / (time.perf_counter() - began)


class Sample(NamedTuple):
    """One run of one setting."""

    prefill: Phase
    decode: Phase
    digest: bytes  # of all the logits
    direct: bool


class _SwappableStore:
    """A layer's ExpertStore, which passes each call to whichever store it has been given."""

    store: ExpertStore
    choose: Callable[[Array], Routes]

    def __init__(self, load: Loader, layer: int, config: ExpertsConfig) -> None:
        self.layer = load, layer, config
        self.resident: ExpertStore | None = None

    def run(self, h: Array, routes: Routes, add_to: Array, only: range | None = None) -> Array:
        return self.store.run(h, routes, add_to, only)

    def foresee(self, choose: Callable[[Array], Routes]) -> None:
        self.choose = choose


class _ExpertsRunner:
    """One rank whose dense weights load once, and whose experts can be moved between runs."""

    def __init__(self, params: ContextParams, checkpoint: Checkpoint) -> None:
        self._params = params
        self._layers: list[_SwappableStore] = []
        backends, layers = Backends(params), range(checkpoint.config.layers)
        self.shard = ModelShard(
            checkpoint, backends, layers, params.quant, params.cache_type, stores=self._new_store
        )
        self._ends = self.shard.load_ends()

    def slots_in(self, size: int) -> tuple[int, int]:
        """The experts that a cache of `size` bytes holds, and their bytes in memory."""
        with closing(self._streamed(replace(self._params, expert_cache=size))) as stores:
            stats = stores.stats()
        return int(stats["slots"]), int(stats["slot_bytes"])

    def close(self) -> None:
        self.shard.close()
        self._layers.clear()
        del self._ends

    def run(self, setting: Setting, prompt: Sequence[int], rest: Sequence[int]) -> Sample:
        """From empty slots. Decode is fed `rest`, so that every setting does the same work."""
        with closing(self._streamed(replace(self._params, **setting.options()))) as stores:
            stores.prepare()
            self.shard.forget_all()
            digest, size = hashlib.sha256(), self._params.chunk_size or _USUAL_BATCH

            def phase(tokens: Sequence[int], start: int, step: int) -> Phase:
                before, seconds = stores.stats(), 0.0
                for at in range(0, len(tokens), step):
                    began, some = time.perf_counter(), tokens[at : at + step]
                    batch = Batch(0, (Span(0, start + at, len(some), 1),), ids=tuple(some))
                    logits = self._ends.logits(self.shard.forward(batch, self._ends.embed(some)))
                    seconds += time.perf_counter() - began
                    digest.update(logits.tobytes())
                return _phase(len(tokens), seconds, before, stores.stats())

            phases = phase(prompt, 0, size), phase(rest, len(prompt), 1)
            return Sample(*phases, digest.digest(), stores.reader.files.direct)

    def _new_store(self, load: Loader, layer: int, config: ExpertsConfig) -> _SwappableStore:
        self._layers.append(_SwappableStore(load, layer, config))
        return self._layers[-1]

    def _streamed(self, params: ContextParams) -> LocalStores:
        """Gives every layer a new streamed store, or its resident one if `params` set no bound."""
        stores = LocalStores(params)
        for swappable in self._layers:
            if params.expert_slots or params.expert_cache:
                swappable.store = stores(*swappable.layer)
            else:
                swappable.resident = swappable.resident or ResidentExperts(*swappable.layer)
                swappable.store = swappable.resident
            swappable.store.foresee(swappable.choose)
        return stores


def _phase(tokens: int, seconds: float, before: dict[str, float], after: dict[str, float]) -> Phase:
    gained = {name: after.get(name, 0) - before.get(name, 0) for name in _COUNTERS}
    needed = gained["needed"]
    return Phase(
        seconds=seconds,
        tokens_per_s=tokens / seconds,
        hit_rate=gained["hits"] / needed if needed else 1.0,
        prefetch_hit_rate=gained["prefetch_hits"] / max(needed, 1),
        bytes_per_token=gained["bytes_read"] / tokens,
        read_s=gained["read_s"],
        repack_s=gained["repack_s"],
        wait_s=gained["wait_s"],
    )


def measure_experts(
    params: ContextParams, options: ExpertsParams, text: str | None, progress: Progress
) -> ExpertsReport:
    params, checkpoint = params.without_auto_gpu(), open_checkpoint(params.model)
    parts = enumerate(block.feed_forward for block in checkpoint.config.blocks)
    counts = {layer: part.count for layer, part in parts if isinstance(part, ExpertsConfig)}
    if not counts:
        raise InputError(f"{checkpoint.name} has no routed experts, so none can be streamed.")
    prompt, rest = _workload(checkpoint, params, options, text)

    progress("loading", 0, 1)
    with closing(_ExpertsRunner(params, checkpoint)) as runner:
        experts, all_bytes = runner.slots_in(1 << 59)  # room for all
        settings = _settings(options, experts, runner)
        base = settings[0]
        if _with_resident(options.resident, params, all_bytes):
            settings.insert(1, replace(base, varies=RESIDENT, expert_slots=None))
        matrices = _stored_matrices(checkpoint, counts)
        names = checkpoint.layer_tensors(range(max(counts) + 1))
        files = {path for name in names if "_exps" in name for path in checkpoint.files(name)}
        samples: dict[Setting, list[Sample]] = {setting: [] for setting in settings}
        ways = (base.chunk_kb << 10, base.io_threads), (_WHOLE, 1), (_WHOLE, base.io_threads)
        rates: list[list[float]] = []
        steps = options.runs * len(settings) + 1
        # The first run also grows the kernels' scratch memory, so it is not counted.
        warm = settings[1] if settings[1].varies == RESIDENT else base
        if not runner.run(warm, prompt, rest[:1]).direct and not forget(files):
            log.warning("the page cache cannot be emptied here, so reads may not reach the drive")
        for run in range(options.runs):
            rates.append([_read_rate(matrices, *way) for way in ways])
            for at, setting in enumerate(in_turn(settings, run)):
                progress(f"round {run + 1}: {setting.varies}", run * len(settings) + at, steps)
                forget(files)
                samples[setting].append(runner.run(setting, prompt, rest))
        backend = runner.shard.backend

    progress("memory", steps - 1, steps)
    of_base = replace(params, **base.options())
    memory, made = call_in_new_process("The run for memory", _memory, of_base, prompt, len(rest))
    pieces, whole, _ = zip(*rates, strict=True)
    best, over_bound = list(map(max, rates)), None
    if warm != base:
        bounds = [
            max(resident.prefill.seconds, streamed.prefill.bytes_per_token * len(prompt) / rate)
            for streamed, resident, rate in zip(samples[base], samples[warm], best, strict=True)
        ]
        over_bound = compare([sample.prefill.seconds for sample in samples[base]], bounds)
    return ExpertsReport(
        model=checkpoint.name,
        backend=backend,
        threads=threads_per_rank(params),
        experts=experts,
        expert_bytes=all_bytes // experts,
        prompt_tokens=len(prompt),
        decode_tokens=len(rest),
        runs=options.runs,
        rows=[_row(setting, samples[setting], samples[base]) for setting in settings],
        drive=Drive(
            direct=samples[base][0].direct,
            pieces_bytes_per_s=median(pieces),
            whole_bytes_per_s=median(whole),
            best_bytes_per_s=median(best),
            pieces_speedup=compare(pieces, whole),
        ),
        memory=memory,
        identical=len({sample.digest for runs in samples.values() for sample in runs}) == 1,
        prefill_over_bound=over_bound,
        provenance=made,
    )


def _settings(options: ExpertsParams, experts: int, runner: _ExpertsRunner) -> list[Setting]:
    """The first value of each list makes the base."""
    usual = ExpertOptions()
    given = options.expert_slots or [runner.slots_in(n)[0] for n in options.expert_cache or ()]
    slots = tuple(dict.fromkeys(given or [max(experts // n, 1) for n in (8, 32, 4, 2)]))
    chunks = options.chunk_kb or (usual.chunk_kb, 64, 1024)
    threads = options.io_threads or (usual.io_threads, 1, 4)
    prefetches = options.expert_prefetch or ("auto", "off", "on")
    base = Setting(BASE, slots[0], chunks[0], threads[0], prefetches[0])
    return [
        base,
        replace(base, varies=WHOLE, chunk_kb=MAX_CHUNK_KB, io_threads=1),
        *(replace(base, varies=SLOTS, expert_slots=n) for n in slots[1:]),
        *(replace(base, varies=CHUNK, chunk_kb=n) for n in chunks[1:]),
        *(replace(base, varies=THREADS, io_threads=n) for n in threads[1:]),
        *(replace(base, varies=PREFETCH, expert_prefetch=mode) for mode in prefetches[1:]),
    ]


def _memory(params: ContextParams, prompt: list[int], generate: int) -> tuple[Memory, Provenance]:
    """For a new process, since a process's peak never falls."""
    with Engine(replace(params, draft="none")) as engine:
        engine.generate(prompt, max_tokens=generate, temp=0, ignore_eos=True)
        rank, made = engine.ranks()[0], provenance(engine, None)
    slots = int(rank.experts["slot_bytes"])
    parts = rank.idle_rss_bytes, rank.weight_bytes, slots, rank.peak_cache_bytes
    return Memory(rank.peak_rss_bytes, *parts, rank.peak_rss_bytes - sum(parts)), made


def _workload(
    checkpoint: Checkpoint, params: ContextParams, options: ExpertsParams, text: str | None
) -> tuple[list[int], list[int]]:
    """Hit rates depend on the text, so the default is real prose: Python's language reference."""
    count, context = options.prompt_tokens + options.decode_tokens, checkpoint.config.context
    if count > (params.context or context):
        raise InputError(f"{count} tokens do not fit a context of {params.context or context}")
    if text is None:
        text = " ".join(" ".join([topics["execmodel"], *topics.values()]).split())
    tokens = load_tokenizer(checkpoint).encode(text[: count * _CHARACTERS_A_TOKEN])
    if len(tokens) < count:
        raise InputError(
            f"the text has {len(tokens)} tokens, but {count} are needed; give more in -f"
        )
    return tokens[: options.prompt_tokens], tokens[options.prompt_tokens : count]


def _with_resident(mode: str, params: ContextParams, size: int) -> bool:
    """The largest usual setting has half of them in slots as well."""
    if mode != "auto":
        return mode == "on"
    fits = params.device == "cpu" and 2 * size < psutil.virtual_memory().available
    if not fits:
        log.warning("the experts may not all fit, so no resident run; --resident on forces one")
    return fits


def _row(setting: Setting, samples: list[Sample], base: list[Sample]) -> Row:
    phases, speedups = [], []
    for name in "prefill", "decode":
        ours, bases = ([getattr(sample, name) for sample in side] for side in (samples, base))
        phases.append(Phase(*map(median, zip(*map(astuple, ours), strict=True))))
        speedups.append(compare([p.seconds for p in ours], [p.seconds for p in bases]))
    return Row(setting, phases[0], phases[1], speedups[0], speedups[1])
