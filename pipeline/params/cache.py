"""The options of the cache of weights that a head has sent."""

from dataclasses import dataclass

from pipeline.options import Params, option, path, size


# fmt: off
@dataclass(frozen=True, kw_only=True)
class CacheOptions(Params):
    """Where a worker keeps the weights that a head has sent it."""

    cache_dir: str | None = option(
        None, path, "DIR", "where weights from a head are kept (default: the user's cache)",
        "memory")
    cache_limit: int | None = option(
        None, size, "SIZE", "the most that those weights may take (default: half of the free disk)",
        "memory")
# fmt: on
