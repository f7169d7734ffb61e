"""The options of experts that are read from disk as they are needed."""

from dataclasses import dataclass

from pipeline.errors import InputError
from pipeline.options import Kind, Params, integer, one_of, option, size

MAX_SLOTS = 1 << 24
MAX_CHUNK_KB = 1 << 20
MAX_IO_THREADS = 256


# fmt: off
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
