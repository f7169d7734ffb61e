"""The options that bound a rank's memory: for layers, for experts and for state."""

from dataclasses import dataclass
from typing import Any

from pipeline.errors import InputError
from pipeline.options import Kind, Params, integer, one_of, option, path, size

_REQUEST_MEMORY = 512 << 20
_WORDS = {"on": "on", "true": "on", "off": "off", "false": "off", "0": "off"}
MAX_SLOTS = 1 << 24
MAX_CHUNK_KB = 1 << 20
MAX_IO_THREADS = 256


def _cache(value: Any) -> str | int:
    try:
        return _WORDS.get(str(value).strip().lower()) or size(value)
    except InputError:
        raise InputError(f"{value!r} is not on, off, or a size such as 4GiB") from None


# fmt: off
@dataclass(frozen=True, kw_only=True)
class MemoryOptions(Params):
    """A rank's memory limit, how it streams the layers that do not fit, and its weight cache."""

    max_memory: int | None = option(
        None, size, "SIZE", "the most memory that this rank may use, such as 8GiB", "memory")
    n_layer_window: int | None = option(
        None, integer(1, 1 << 16), "N",
        "layers that a rank runs in one lap of the ring (default: as planned)", "memory", "-lw")
    prefetch: str = option(
        "on", one_of("on", "off"), "on|off",
        "read streamed layers ahead, while other ranks compute", "memory",
        kind=Kind.ON_OFF, bare="on")
    layer_images: str = option(
        "on", one_of("on", "off"), "on|off",
        "keep streamed layers repacked in a temporary file under --cache-dir", "memory",
        kind=Kind.ON_OFF, bare="on")
    disk_rate: int | None = option(
        None, size, "SIZE", "the most of its streamed layers that this rank reads in a second",
        "memory")
    cache_dir: str | None = option(
        None, path, "DIR", "where weights from a head, and those that --quant makes, are kept "
        "(default: the user's cache)",
        "memory")
    cache_limit: int | None = option(
        None, size, "SIZE", "the most that weights from a head may take "
        "(default: half of the free disk)",
        "memory")

    @property
    def request_memory(self) -> int:
        """The bytes that a server's open requests may take in all, outside the ring."""
        return min((self.max_memory or 1 << 62) // 8, _REQUEST_MEMORY)


@dataclass(frozen=True, kw_only=True)
class ReuseOptions(Params):
    """The limits on the state that is kept, for running requests and for later ones."""

    prefix_cache: str | int | None = option(
        None, _cache, "on|off|SIZE",
        "keep the state of earlier prompts for later ones, in at most SIZE on each rank "
        "(default: on with --serve, and otherwise off)", "memory", kind=Kind.ON_OFF)
    state_memory: int | None = option(
        None, size, "SIZE",
        "the most state that each rank holds, running or kept (default: what its memory leaves)",
        "memory")

    @property
    def keeps_prefixes(self) -> bool:
        return self.prefix_cache not in (None, "off")


@dataclass(frozen=True, kw_only=True)
class ExpertOptions(Params):
    """How many experts stay in memory, and how the rest are read."""

    expert_slots: int | None = option(
        None, integer(1, MAX_SLOTS), "N",
        "keep at most N of this rank's experts in memory, and read the rest from disk",
        "experts from disk")
    expert_cache: int | None = option(
        None, size, "SIZE", "the same bound as a size, such as 4GiB", "experts from disk")
    chunk_kb: int = option(
        256, integer(4, MAX_CHUNK_KB), "N", "KiB in each piece of a read", "experts from disk")
    io_threads: int = option(
        16, integer(1, MAX_IO_THREADS), "N", "threads that read pieces", "experts from disk")
    expert_prefetch: str = option(
        "auto", one_of("on", "off", "auto"), "on|off|auto",
        "read the next layer's likely experts ahead; auto does while it measures a gain",
        "experts from disk", kind=Kind.ON_OFF)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expert_slots and self.expert_cache:
            raise InputError("--expert-slots and --expert-cache conflict: give one bound")
# fmt: on
