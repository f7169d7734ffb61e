"""The options for a model that is larger than the memory."""

from dataclasses import dataclass

from pipeline.options import Kind, Params, integer, one_of, option, size

_REQUEST_MEMORY = 512 << 20


# fmt: off
@dataclass(frozen=True, kw_only=True)
class MemoryOptions(Params):
    """A rank's memory limit, and how it streams the layers that do not fit."""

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
    # fmt: on

    @property
    def request_memory(self) -> int:
        """The bytes that a server's open requests may take in all, outside the ring."""
        return min((self.max_memory or 1 << 62) // 8, _REQUEST_MEMORY)
