"""The options of `pipeline-bench experts`, and the settings that they come to."""

from dataclasses import dataclass, replace
from typing import Any

from pipeline.address import listed
from pipeline.errors import InputError
from pipeline.options import Converter, Params, integer, one_of, option, size
from pipeline.params import MAX_CONTEXT
from pipeline.params.experts import MAX_CHUNK_KB, MAX_IO_THREADS, MAX_SLOTS, ExpertOptions

BASE, WHOLE, RESIDENT = "base", "whole reads", "resident"
SLOTS, CHUNK, THREADS, PREFETCH = "slots", "chunk", "threads", "prefetch"
# The options of a rank that the bench takes as they are.
RANK_OPTIONS = (
    *("model", "context", "quant", "cache_type"),
    *("threads", "backend", "device", "gpu_layers", "cpu_moe", "chunk_size"),
)


@dataclass(frozen=True)
class Setting:
    """`varies` is the one respect in which it differs from the base."""

    varies: str
    expert_slots: int | None
    chunk_kb: int
    io_threads: int
    expert_prefetch: str

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "varies"}


def _each(convert: Converter) -> Converter:
    def convert_all(value: Any) -> tuple[Any, ...]:
        values = tuple(dict.fromkeys(map(convert, listed(value))))
        if not values:
            raise InputError("give one value, or several with commas between them")
        return values

    return convert_all


# fmt: off
@dataclass(frozen=True, kw_only=True)
class ExpertsParams(Params):
    expert_slots: tuple[int, ...] | None = option(
        None, _each(integer(1, MAX_SLOTS)), "N,N",
        "experts in memory (default: 1/8 of them, then 1/32, 1/4 and 1/2)", "sweep")
    expert_cache: tuple[int, ...] | None = option(
        None, _each(size), "SIZE,SIZE", "the same as sizes, such as 1GiB,4GiB", "sweep")
    chunk_kb: tuple[int, ...] | None = option(
        None, _each(integer(4, MAX_CHUNK_KB)), "N,N", "KiB in a piece (default: 256,64,1024)",
        "sweep")
    io_threads: tuple[int, ...] | None = option(
        None, _each(integer(1, MAX_IO_THREADS)), "N,N", "threads that read (default: 16,1,4)",
        "sweep")
    expert_prefetch: tuple[str, ...] | None = option(
        None, _each(one_of("on", "off", "auto")), "A,B", "of on, off and auto (default: all)",
        "sweep")
    resident: str = option(
        "auto", one_of("on", "off", "auto"), "on|off|auto",
        "also run with every expert in memory; auto does if they fit", "sweep")

    prompt_tokens: int = option(512, integer(1, MAX_CONTEXT), "N", "tokens to prefill", "workload")
    decode_tokens: int = option(
        64, integer(1, MAX_CONTEXT), "N", "tokens to decode after them", "workload", "-n")
    runs: int = option(
        3, integer(1, 1000), "N", "rounds of all settings; a confidence interval takes 6",
        "workload")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expert_slots and self.expert_cache:
            raise InputError("--expert-slots and --expert-cache conflict: give one bound")

    def settings(self, experts: int, slots_in: Converter) -> list[Setting]:
        """The first value of each list makes the base. `slots_in` turns a size into slots."""
        usual = ExpertOptions()
        slots = self.expert_slots or tuple(map(slots_in, self.expert_cache or ()))
        slots = tuple(dict.fromkeys(slots or [max(experts // n, 1) for n in (8, 32, 4, 2)]))
        chunks = self.chunk_kb or (usual.chunk_kb, 64, 1024)
        threads = self.io_threads or (usual.io_threads, 1, 4)
        prefetches = self.expert_prefetch or ("auto", "off", "on")
        base = Setting(BASE, slots[0], chunks[0], threads[0], prefetches[0])
        return [
            base,
            replace(base, varies=WHOLE, chunk_kb=MAX_CHUNK_KB, io_threads=1),
            *(replace(base, varies=SLOTS, expert_slots=n) for n in slots[1:]),
            *(replace(base, varies=CHUNK, chunk_kb=n) for n in chunks[1:]),
            *(replace(base, varies=THREADS, io_threads=n) for n in threads[1:]),
            *(replace(base, varies=PREFETCH, expert_prefetch=mode) for mode in prefetches[1:]),
        ]
