"""A rank's metrics: its memory, how busy its compute thread is, and its link to the next rank."""

import math
import threading
import time
from contextlib import suppress
from itertools import pairwise
from typing import Any

from pipeline.cluster.protocol import (
    RankMetrics,
)
from pipeline.cluster.transport.stage_link import StageLink
from pipeline.errors import PipelineError
from pipeline.system.memory import rss

from .compute_thread import JobQueue
from .model_runner import ModelRunner

METRICS_EVERY_S = 0.5
THE_HEAD = "head"  # as a link's end, since workers may know it by different addresses
_READINGS = 5  # over which shares and rates are taken
_STALE_S = 3.0
_COUNTING_SHARE = 0.002  # of the compute thread's time, at most


class MetricsReader:
    """Reads a rank's memory, compute thread and link, without ever waiting behind a batch."""

    def __init__(self, jobs: JobQueue, runner: ModelRunner, once: bool) -> None:
        self._jobs, self._runner, self._once = jobs, runner, once
        self._rates: dict[object, float] = {}  # of the link that was last timed
        self._timing: threading.Thread | None = None
        self._cache_bytes: int | None = None
        self._count_at = 0.0

    def read(self, stage_link: StageLink | None, round_trip_s: float = 0.0) -> RankMetrics:
        clock_s, waited_s = self._jobs.clocks()
        link: dict[str, Any] = {}
        if stage_link:
            info = stage_link.info
            link = {
                "next": info.ring[info.next_rank] if info.next_rank else THE_HEAD,
                "prefill_datatype": stage_link.encoder.codec.prefill,
                "decode_datatype": stage_link.encoder.codec.decode,
                "sent_bytes": stage_link.encoder.bytes,
                "round_trip_s": round_trip_s,
                "bytes_per_s": self._rates.get(stage_link.next_address, 0.0),
            }
        if clock_s >= self._count_at:
            self._count_at = math.inf
            self._jobs.put(self._count)
        cache_bytes = self._cache_bytes
        return RankMetrics(
            clock_s=clock_s,
            waited_s=waited_s,
            rss_bytes=rss(),
            cache_bytes=cache_bytes or 0,
            is_counted=cache_bytes is not None,
            once=self._once,
            expert_peers=self._runner.peer_reports(),
            **link,
            took_s=time.perf_counter() - clock_s,
        )

    def time_link(self, stage_link: StageLink) -> None:
        """Time the link in the background, unless that is under way. It should be idle."""

        def work() -> None:
            with suppress(PipelineError):
                speed = stage_link.probe(lambda: None)
                self._rates = {stage_link.next_address: speed.bytes_per_s}

        if not (self._timing and self._timing.is_alive()):
            self._timing = threading.Thread(target=work, name="probe", daemon=True)
            self._timing.start()

    def _count(self) -> None:
        """Count the cache's bytes, on the compute thread. A large cache is counted less often."""
        began = time.thread_time()
        self._cache_bytes = self._runner.cache_bytes
        self._count_at = time.perf_counter() + (time.thread_time() - began) / _COUNTING_SHARE


class RecentMetrics:
    """A rank's latest metrics, as the head has heard them. One thread adds, and any may read."""

    def __init__(self) -> None:
        self._readings: tuple[RankMetrics, ...] = ()
        self._round_trips: tuple[float, ...] = ()
        self._heard_at = 0.0

    def add(self, metrics: RankMetrics, round_trip_s: float = 0.0) -> None:
        self._readings = (*self._readings, metrics)[-_READINGS:]
        self._round_trips = (*self._round_trips, round_trip_s)[-_READINGS:]
        self._heard_at = time.monotonic()

    @property
    def silent_s(self) -> float | None:
        return time.monotonic() - self._heard_at if self._heard_at else None

    @property
    def latest(self) -> RankMetrics | None:
        """None once it is too old to be shown as the present."""
        return self._readings[-1] if self._fresh() else None

    @property
    def round_trip_s(self) -> float:
        """The shortest recent round trip from the head, since noise only ever adds time."""
        return min(self._round_trips, default=0.0) if self._fresh() else 0.0

    def busy_share(self) -> float | None:
        readings = self._fresh()
        if len(readings) < 2 or (seconds := readings[-1].clock_s - readings[0].clock_s) <= 0:
            return None
        return min(max(1 - (readings[-1].waited_s - readings[0].waited_s) / seconds, 0.0), 1.0)

    def sent_bytes_per_s(self) -> float | None:
        readings = self._fresh()
        if len(readings) < 2 or (seconds := readings[-1].clock_s - readings[0].clock_s) <= 0:
            return None
        counts = pairwise(one.sent_bytes for one in readings)  # which a new epoch starts afresh
        return sum(new - old if new >= old else new for old, new in counts) / seconds

    def _fresh(self) -> tuple[RankMetrics, ...]:
        return self._readings if time.monotonic() - self._heard_at < _STALE_S else ()
