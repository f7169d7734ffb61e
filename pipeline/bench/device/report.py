"""The report of `pipeline-bench device`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rich.console import RenderableType

from pipeline.bench.output import Report, table

FORMAT_VERSION = 1
PASSED, MEASURED, FAILED, SKIPPED = "passed", "measured", "failed", "skipped"


@dataclass
class Item:
    """One check or measurement. A figure that was not measured is None."""

    name: str
    status: str = SKIPPED
    reason: str = "the run ended before it"  # why it failed or was skipped


@dataclass
class Timing(Item):
    """One call of an op, or one copy of memory."""

    kernels: list[str] | None = None  # what the call launches
    seconds: float | None = None  # the median of `runs`
    runs: list[float] | None = None
    bytes: int | None = None  # that the call must read, and for a copy also write
    operations: int | None = None  # multiplications and additions
    working_set_bytes: int | None = None  # what the calls go through before they repeat
    bytes_per_s: float | None = None
    bandwidth_share: float | None = None


@dataclass
class ModelSpeed(Item):
    """Decode or prefill of one model, for exactly the layers and tokens that are stated."""

    layers: int | None = None
    tokens: int | None = None
    tokens_per_s: float | None = None  # the median of `runs`
    runs: list[float] | None = None
    bytes_per_token: int | None = None  # for decode
    bandwidth_share: float | None = None
    cuts: list[str] = field(default_factory=list)  # how it falls short of the full measurement


@dataclass(frozen=True, kw_only=True)
class DeviceReport(Report):
    """It lists every item from the start, and each is filled in when its turn comes."""

    format_version: int = FORMAT_VERSION
    release: str
    host: str
    device: dict[str, Any]
    time_limit_s: float
    seconds: float = 0.0
    checks: list[Item]
    bandwidth: Timing
    kernels: list[Timing]
    models: list[ModelSpeed]

    def failure(self) -> str:
        if failed := [item.name for item in self._items() if item.status == FAILED]:
            return f"{len(failed)} of the report's items failed, the first being {failed[0]}"
        return "" if any(c.status == PASSED for c in self.checks) else "no check could be finished"

    def parts(self) -> Iterator[RenderableType]:
        """Of the kernels, only those of the two models. The JSON has the other weight types."""
        yield "{name}: {model}, {driver}".format(**self.device)
        for title, items in ("Checks against the CPU", self.checks), ("Kernels", self.kernels):
            counts = Counter(item.status for item in items)
            yield f"{title}: {', '.join(f'{n} {status}' for status, n in counts.items())}."
        if rate := self.bandwidth.bytes_per_s:
            yield f"Memory bandwidth, by a copy: {rate / 1e9:.1f} GB/s."
        rows = [
            [one.name, f"{one.seconds * 1e6:,.1f} us", _share(one.bandwidth_share), ""]
            for one in self.kernels
            if one.seconds and ("Q4_0" in one.name or not one.name.startswith("product"))
        ]
        for one in self.models:
            speed = f"{one.tokens_per_s:,.1f} tokens/s" if one.tokens_per_s else one.status
            notes = one.reason if one.status == SKIPPED else "; ".join(one.cuts)
            rows.append([one.name, speed, _share(one.bandwidth_share), notes])
        yield table(["", "Measured", "Of bandwidth", "Cut short"], rows, left=["", "Cut short"])
        yield from (f"{i.name} FAILED: {i.reason}" for i in self._items() if i.status == FAILED)

    def _items(self) -> list[Item]:
        return [*self.checks, self.bandwidth, *self.kernels, *self.models]


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"
