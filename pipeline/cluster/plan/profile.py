"""What a rank says of itself to a planner, and how that is read from a peer's message."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any

from pipeline.comm.probe import LinkSpeed
from pipeline.comm.wire import field
from pipeline.errors import WireError
from pipeline.kernels.interface import WEIGHT_TYPES
from pipeline.model.files.tensor import row_bytes

from .costs import ModelCosts
from .machines import Speeds
from .speeds import MAX_SIDE, Sample

MAX_SAMPLE = 256 << 20  # several times any processor's cache
_MAX_POOLS = 32


class PlanTag(StrEnum):
    DESCRIBE = "describe"
    TIME_MACHINE = "time_machine"
    EXPECT = "expect"
    TIME_LINK = "time_link"


@dataclass(frozen=True, kw_only=True)
class Description:
    """What takes no time to find out. Sizes are bytes, and 0 stands for a flag not given."""

    host: str
    setup: str  # the same for ranks that must be equally fast
    pools: dict[str, int]  # free memory, with what it holds now, by the name of what is shared
    device_pool: dict[str, int]  # its GPU's own, if it has one
    max_memory: int
    idle: int  # its process without a model
    threads: int
    cores: int  # the host's
    gpu_layers: int  # -1 leaves it to the plan
    gpu_is_optional: bool  # no flag asked for it
    gpu_shares_memory: bool
    cpu_moe: bool
    expert_cache: int
    expert_slots: int
    prefetch: bool
    repacks: bool
    has_model: bool
    storage: int  # for weights from a head
    expert_peers: list[str]  # those that alone hold the experts of `expert_patterns`
    expert_patterns: list[str]

    @property
    def cap(self) -> float:
        """What --max-memory leaves."""
        return max(self.max_memory - self.idle, 0) if self.max_memory else math.inf


@dataclass(frozen=True, kw_only=True)
class Timings:
    speeds: Speeds  # of its GPU, or without one the same as the next
    processor: Speeds
    disk: float
    drive: str  # empty if no other rank can share it


def as_meta(record: Description | Timings) -> dict[str, Any]:
    return asdict(record)


def parse_description(meta: dict[str, Any]) -> Description:
    kinds = {item.name: getattr(item.type, "__origin__", item.type) for item in fields(Description)}
    found = Description(**{name: field(meta, name, kind) for name, kind in kinds.items()})  # type: ignore[arg-type]
    pools = found.pools | found.device_pool
    numbers = [meta[name] for name, kind in kinds.items() if kind is int and name != "gpu_layers"]
    if not (
        found.pools
        and len(pools) <= _MAX_POOLS
        and all(type(size) is int and size >= 0 for size in [*pools.values(), *numbers])
        and all(type(text) is str for text in [*found.expert_peers, *found.expert_patterns])
    ):
        raise WireError("its description has a figure that is impossible")
    return found


def parse_timings(meta: dict[str, Any]) -> Timings:
    speeds, processor = (
        Speeds(*_positive(field(meta, name, list), len(Speeds._fields)))
        for name in ("speeds", "processor")
    )
    (disk,) = _positive([meta.get("disk")], 1)
    return Timings(speeds=speeds, processor=processor, disk=disk, drive=field(meta, "drive", str))


def parse_link(meta: dict[str, Any]) -> LinkSpeed:
    return LinkSpeed(*_positive([meta.get(name) for name in LinkSpeed._fields], 2))


def _positive(values: Sequence[Any], count: int) -> Sequence[float]:
    if len(values) != count or not all(type(v) is float and 1e-12 < v < 1e20 for v in values):
        raise WireError("a measurement in it is impossible")
    return values


def sample_for(model: ModelCosts) -> Sample:
    """In the model's shape, as near as every type allows. A small model may fit in the cache."""
    hidden, width = (
        min(max(round(side / 256) * 256, 256), MAX_SIDE) for side in (model.hidden, model.width)
    )
    if 3 * width * row_bytes(model.weight_type, hidden) > MAX_SAMPLE // 8:
        width = max(width // 1024, 1) * 256
    size = 1 << max(round(math.log2(model.size)), 22)
    return Sample(model.weight_type, hidden, width, min(size, MAX_SAMPLE))


def parse_sample(meta: object) -> Sample | None:
    if meta is None:
        return None
    sample = Sample(*(field(meta, name, kind) for name, kind in Sample.__annotations__.items()))
    sides = all(0 < side <= MAX_SIDE and not side % 256 for side in (sample.hidden, sample.width))
    if not (sides and sample.weight_type in WEIGHT_TYPES and 0 < sample.size <= MAX_SAMPLE):
        raise WireError(f"a sample is {MAX_SAMPLE} bytes at most, of a known type and shape")
    return sample
