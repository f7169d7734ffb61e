"""What the head can say of its ring at any moment, from what each rank has last told it."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from pipeline.cluster.head.coordinator import Coordinator, PresetInfo
from pipeline.cluster.rank.admin import AdminService, Status, engine_info, workers_of
from pipeline.cluster.rank.metrics import THE_HEAD, MetricsReader, RecentMetrics
from pipeline.cluster.rank.runner_cache import RunnerCache
from pipeline.engine.request_queue import RequestQueue
from pipeline.model.checkpoint import Checkpoint
from pipeline.params import ContextParams

from .status import MemberStatus, RingStatus

_PROBE_S = 10.0  # for one link's rate to come, before the next link is timed anyway
_RETRY_S = 300.0


class Observed(Protocol):
    expert_mode: str

    def status(self) -> RingStatus: ...


@dataclass(frozen=True, kw_only=True)
class RankView:
    """Here and in a link, None is a figure that is not known."""

    rank: int | None
    address: str
    state: str
    reason: str
    layers: list[list[int]]
    rss_bytes: int | None
    cache_bytes: int | None  # the part of that which holds sequences
    busy_share: float | None
    silent_s: float | None  # since its last word


@dataclass(frozen=True, kw_only=True)
class LinkView:
    source: int
    target: int
    datatype: str | None  # its entry in --comm-datatype
    prefill_datatype: str | None  # what that comes to
    decode_datatype: str | None
    bytes_per_s: float | None  # that it can carry
    sent_bytes_per_s: float | None  # that it does carry
    delay_s: float | None  # half of a round trip


class Monitor:
    """Nothing here waits, or involves the computing thread. One thread may call `tick`."""

    def __init__(
        self,
        engine: Observed,
        params: ContextParams,
        checkpoint: Checkpoint,
        runner_cache: RunnerCache,
        head: Coordinator | None,
        request_queue: RequestQueue,
        preset_info: PresetInfo,
    ) -> None:
        self._engine, self._params, self._checkpoint = engine, params, checkpoint
        self._runner_cache, self._head, self._request_queue, self._preset_info = (
            runner_cache,
            head,
            request_queue,
            preset_info,
        )
        self._meter, self._recent_metrics = (
            MetricsReader(request_queue.inbox, runner_cache, once=False),
            RecentMetrics(),
        )
        self._probed: dict[tuple[str, str], float] = {}  # when each link was last told to
        self._was_idle = False
        if head:
            set_mode = partial(setattr, engine, "expert_mode")
            head.parts.callback(
                AdminService(head.endpoint, params, self._for_control, set_mode).close
            )

    def tick(self) -> None:
        """Have every rank's vitals read again. Until the first call, ranks are asked nothing."""
        head, status = self._head, self._engine.status()
        epoch = head.epoch if head else None
        stage_link = epoch.stage_link if epoch else None
        self._recent_metrics.add(self._meter.read(stage_link, epoch.info if epoch else None))
        if head and status.state != "closed":
            untimed = self._link_to_time(status)
            if stage_link and untimed and untimed.rank == 0:
                self._meter.time_link(stage_link)
            head.call(partial(head.membership.poll_metrics, untimed.address if untimed else ""))

    def requests(self) -> tuple[int, int]:
        """How many run, and how many wait for their turn."""
        running, everyone = len(self._request_queue.scheduler.running), self._request_queue.open
        return min(running, everyone), max(everyone - running, 0)

    def info(self) -> dict[str, Any]:
        """As ENGINE_INFO gives it, but with the model's hash only if that is known already."""
        status = self._for_control()
        latest = [self._recent_metrics_of(one).latest for one in workers_of(self._params, status)]
        theirs = [metrics.expert_peers if metrics else None for metrics in latest]
        return engine_info(self._params, status, theirs)

    def leaving(self) -> list[str]:
        """The workers that will exit when this head lets them go."""
        members = self._head.membership.members if self._head else {}
        return [one.name for one in members.values() if one.present and one.once]

    def ranks(self, status: RingStatus) -> list[RankView]:
        views = []
        for member in status.members:
            recent_metrics = (
                self._recent_metrics
                if member.rank == 0
                else self._recent_metrics_of(member.address)
            )
            metrics, is_working = (
                recent_metrics.latest,
                status.state == "serving" and member.rank is not None,
            )
            views.append(
                RankView(
                    rank=member.rank,
                    address=member.address,
                    state=member.state,
                    reason=member.reason,
                    layers=member.layers,
                    rss_bytes=metrics.rss_bytes if metrics else None,
                    cache_bytes=metrics.cache_bytes if metrics and metrics.is_counted else None,
                    busy_share=recent_metrics.busy_share() if is_working else None,
                    silent_s=recent_metrics.silent_s,
                )
            )
        return views

    def links(self, status: RingStatus) -> list[LinkView]:
        return [self._link(source, target) for source, target in _neighbours(status)]

    def _link(self, source: MemberStatus, target: MemberStatus) -> LinkView:
        recent_metrics = (
            self._recent_metrics_of(source.address) if source.rank else self._recent_metrics
        )
        metrics = recent_metrics.latest
        if metrics and metrics.next != (target.address if target.rank else THE_HEAD):
            metrics = None  # of an earlier ring
        round_trip_s = metrics.round_trip_s if metrics else 0.0
        if not source.rank:
            round_trip_s = self._recent_metrics_of(target.address).round_trip_s
        return LinkView(
            source=source.rank or 0,
            target=target.rank or 0,
            datatype=source.datatype or None,
            prefill_datatype=metrics.prefill_datatype if metrics else None,
            decode_datatype=metrics.decode_datatype if metrics else None,
            bytes_per_s=(metrics.bytes_per_s or None) if metrics else None,
            sent_bytes_per_s=recent_metrics.sent_bytes_per_s() if metrics else None,
            delay_s=round_trip_s / 2 or None,
        )

    def _link_to_time(self, status: RingStatus) -> MemberStatus | None:
        """Its sender. One at a time and between requests, since links may share a network's air."""
        now, was_idle = time.monotonic(), self._was_idle
        self._was_idle = status.state == "serving" and not self._request_queue.open
        if not (was_idle and self._was_idle):
            return None
        for source, target in _neighbours(status):
            link, view = (source.address, target.address), self._link(source, target)
            if view.decode_datatype and view.bytes_per_s is None:
                if now > self._probed.get(link, -_RETRY_S) + _RETRY_S:
                    self._probed[link] = now
                    return source
                if now < self._probed[link] + _PROBE_S:
                    return None
            elif view.bytes_per_s:
                self._probed.pop(link, None)  # so a worker that restarts is timed at once
        return None

    def _recent_metrics_of(self, worker: str) -> RecentMetrics:
        member = self._head.membership.members.get(worker) if self._head else None
        return member.recent_metrics if member else RecentMetrics()

    def _for_control(self) -> Status:
        status, runner = self._engine.status(), self._runner_cache.runner
        ring = [member for member in status.members if member.state == "in_ring"]
        return Status(
            checkpoint=self._checkpoint,
            workers=tuple(member.address for member in ring[1:]),
            layer_split=tuple(
                sum(end - first for first, end in one.layers) for one in ring if one.layers
            ),
            linked=status.state == "serving",
            peers=runner.peers if runner else None,
            mode=self._engine.expert_mode,
            alias=self._preset_info.alias,
            aliases=self._preset_info.aliases,
        )


def _neighbours(status: RingStatus) -> list[tuple[MemberStatus, MemberStatus]]:
    """The two ends of each link. A ring that does not serve has none, nor has a ring of one."""
    ring = [member for member in status.members if member.state == "in_ring"]
    if status.state != "serving" or len(ring) < 2:
        return []
    return list(zip(ring, [*ring[1:], ring[0]], strict=True))
