"""What a rank says about itself when asked."""

import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import psutil

from ..comm.wire import field
from ..model.share import Share


@dataclass(frozen=True, kw_only=True)
class RankReport:
    rank: int
    layers: list[list[int]]  # half-open ranges
    backend: str
    isa: str
    activation_bytes_sent: int  # payloads as sent, without headers
    peak_rss_bytes: int
    idle_rss_bytes: int  # before it loaded any weights
    weight_bytes: int  # the stored size of its matrices
    peak_cache_bytes: int


def make_report(rank: int, share: Share, bytes_sent: int, idle_rss: int) -> RankReport:
    return RankReport(
        rank=rank,
        layers=[[share.layers.start, share.layers.stop]],
        backend=share.backend,
        isa=share.isa,
        activation_bytes_sent=bytes_sent,
        peak_rss_bytes=_peak_rss(),
        idle_rss_bytes=idle_rss,
        weight_bytes=share.weight_bytes,
        peak_cache_bytes=share.peak_cache_bytes(),
    )


def parse_report(meta: dict[str, Any]) -> RankReport:
    kinds = {"layers": list, "backend": str, "isa": str}
    names = [item.name for item in fields(RankReport)]
    return RankReport(**{name: field(meta, name, kinds.get(name, int)) for name in names})


def rss() -> int:
    return int(psutil.Process().memory_info().rss)


def _peak_rss() -> int:
    if sys.platform == "linux":  # where getrusage also counts the parent from before the exec
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
