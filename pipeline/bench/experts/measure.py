"""Runs every setting in alternating rounds, and reduces the samples to a report."""

import logging
from contextlib import closing
from dataclasses import astuple, replace
from pydoc_data.topics import topics
from statistics import median

import psutil

from pipeline.bench.output import Progress
from pipeline.bench.params import ExpertsParams
from pipeline.bench.process import call_in_new_process
from pipeline.bench.ratios import Ratio, compare, in_turn
from pipeline.engine.api.ring import Ring
from pipeline.errors import InputError
from pipeline.kernels.choose import threads_per_rank
from pipeline.model.checkpoint import Checkpoint, open_checkpoint
from pipeline.model.config.feed_forward import ExpertsConfig
from pipeline.model.tokenizer import load_tokenizer
from pipeline.options import Converter
from pipeline.params import ContextParams
from pipeline.params.memory import MAX_CHUNK_KB, ExpertOptions
from pipeline.system.files import forget

from .drive import read_rate, stored_matrices
from .report import (
    BASE,
    CHUNK,
    PREFETCH,
    RESIDENT,
    SLOTS,
    THREADS,
    WHOLE,
    Drive,
    ExpertsReport,
    Memory,
    Phase,
    Row,
    Setting,
)
from .runner import ExpertsRunner, Sample

log = logging.getLogger(__name__)

_WHOLE = 1 << 30  # bytes in a piece that is never cut
_CHARACTERS_A_TOKEN = 32  # far more than any text has


def measure_experts(
    params: ContextParams,
    options: ExpertsParams,
    text: str | None,
    progress: Progress,
) -> ExpertsReport:
    params, checkpoint = params.without_auto_gpu(), open_checkpoint(params.model)
    parts = enumerate(block.feed_forward for block in checkpoint.config.blocks)
    counts = {layer: part.count for layer, part in parts if isinstance(part, ExpertsConfig)}
    if not counts:
        raise InputError(f"{checkpoint.name} has no routed experts, so none can be streamed.")
    prompt, rest = _workload(checkpoint, params, options, text)

    progress("loading", 0, 1)
    runner = ExpertsRunner(params, checkpoint)
    with closing(runner):
        experts, all_bytes = runner.all_experts()
        settings = _settings(options, experts, runner.slots_in)
        base = settings[0]
        if _with_resident(options.resident, params, all_bytes):
            settings.insert(1, replace(base, varies=RESIDENT, expert_slots=None))
        matrices = stored_matrices(checkpoint, counts)
        names = [
            name for name in checkpoint.layer_tensors(range(max(counts) + 1)) if "_exps" in name
        ]
        files = {path for name in names for path in checkpoint.files(name)}
        samples: dict[Setting, list[Sample]] = {setting: [] for setting in settings}
        ways = (base.chunk_kb << 10, base.io_threads), (_WHOLE, 1), (_WHOLE, base.io_threads)
        rates: list[list[float]] = []
        steps = options.runs * len(settings) + 1
        # The first run also grows the kernels' scratch memory, so it is not counted.
        warm = settings[1] if settings[1].varies == RESIDENT else base
        if not runner.run(warm, prompt, rest[:1]).direct and not forget(files):
            log.warning("the page cache cannot be emptied here, so reads may not reach the drive")
        for run in range(options.runs):
            rates.append([read_rate(matrices, *way) for way in ways])
            for at, setting in enumerate(in_turn(settings, run)):
                progress(f"round {run + 1}: {setting.varies}", run * len(settings) + at, steps)
                forget(files)
                samples[setting].append(runner.run(setting, prompt, rest))
        backend = runner.shard.backend

    progress("memory", steps - 1, steps)
    of_base = replace(params, **base.options())
    memory = call_in_new_process("The run for memory", _memory, of_base, prompt, len(rest))
    pieces, whole, _ = zip(*rates, strict=True)
    best = list(map(max, rates))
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
        prefill_over_bound=(
            _over_bound(samples[base], samples[warm], best, len(prompt)) if warm != base else None
        ),
    )


def _settings(options: ExpertsParams, experts: int, slots_in: Converter) -> list[Setting]:
    """The first value of each list makes the base. `slots_in` turns a size into slots."""
    usual = ExpertOptions()
    slots = options.expert_slots or tuple(map(slots_in, options.expert_cache or ()))
    slots = tuple(dict.fromkeys(slots or [max(experts // n, 1) for n in (8, 32, 4, 2)]))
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


def _memory(params: ContextParams, prompt: list[int], generate: int) -> Memory:
    """For a new process, since a process's peak never falls."""
    with Ring(params, draft="none") as ring:
        ring.generate(prompt, max_tokens=generate, temp=0, ignore_eos=True)
        rank = ring.ranks()[0]
    slots = int(rank.experts["slot_bytes"])
    parts = rank.idle_rss_bytes, rank.weight_bytes, slots, rank.peak_cache_bytes
    return Memory(rank.peak_rss_bytes, *parts, rank.peak_rss_bytes - sum(parts))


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


def _over_bound(
    base: list[Sample], resident: list[Sample], rates: list[float], tokens: int
) -> Ratio:
    bounds = [
        max(held.prefill.seconds, streamed.prefill.bytes_per_token * tokens / rate)
        for streamed, held, rate in zip(base, resident, rates, strict=True)
    ]
    return compare([sample.prefill.seconds for sample in base], bounds)
