"""The ring's live figures, for the server and pipeline-ctl, from each rank's latest metrics."""

import time
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from pipeline.address import parse_address
from pipeline.cluster.head.coordinator import PresetInfo
from pipeline.cluster.protocol import ControlTag, MachineStatus, ProcessStatus
from pipeline.cluster.rank.admin import AdminService, Status, engine_info, workers_of
from pipeline.cluster.rank.metrics import THE_HEAD, MetricsReader, RecentMetrics
from pipeline.comm.reactor import PeerId
from pipeline.comm.wire import Message

from .builder import RingBuilder
from .recovery import MemberStatus, Recovery, RingStatus

_PROBE_S = 10.0  # for one link's rate to come, before the next link is timed anyway
_RETRY_S = 300.0  # before a link that gave no rate is timed again


@dataclass(frozen=True, kw_only=True)
class RankView:
    """One member as /v1/cluster shows it. A figure that is not known is None."""

    rank: int | None
    group: int | None  # its stage of the ring, which the members of a group share
    name: str
    address: str
    state: str
    reason: str
    layers: list[list[int]]
    device: str
    weight_bytes: int
    rss_bytes: int | None
    cache_bytes: int | None  # the part of `rss_bytes` that holds sequences
    busy_share: float | None
    silent_s: float | None  # since its last metrics came


@dataclass(frozen=True, kw_only=True)
class LinkView:
    """One link as /v1/cluster shows it. A figure that is not known is None."""

    source: int
    target: int
    datatype: str | None  # its entry in --comm-datatype
    prefill_datatype: str | None  # what that comes to
    decode_datatype: str | None
    bytes_per_s: float | None  # that it can carry
    sent_bytes_per_s: float | None  # that it does carry
    delay_s: float | None  # half of a round trip


class Monitor:
    """Polls the ranks for their metrics, and describes the ranks and links from them.

    It also answers pipeline-ctl at the head. No method waits or involves the compute thread, and
    only one thread may call `tick`.
    """

    def __init__(self, builder: RingBuilder, recovery: Recovery, preset_info: PresetInfo) -> None:
        self._builder, self._recovery, self._preset_info = builder, recovery, preset_info
        self._params, self._request_queue = builder.params, builder.request_queue
        self._reader = MetricsReader(self._request_queue.inbox, builder.runner, once=False)
        self._own_metrics = RecentMetrics()
        self._probed: dict[tuple[str, str], float] = {}  # when each link was last timed
        self._was_idle = False
        if head := builder.coordinator:
            set_mode = self._request_queue.set_expert_mode
            AdminService(head.endpoint, self._params, self._admin_status, set_mode)
            reply = head.endpoint.reactor.reply

            def send_status(caller: PeerId, message: Message) -> None:
                reply(caller, message.tag, summary(recovery.status(), builder.checkpoint.name))

            head.endpoint.route(ControlTag.STATUS, send_status)

    def tick(self) -> None:
        """Have every rank's metrics read again. Until the first call, ranks are asked nothing."""
        head, status = self._builder.coordinator, self._recovery.status()
        epoch = head.epoch if head else None
        stage_link = epoch.stage_link if epoch else None
        self._own_metrics.add(self._reader.read(stage_link))
        if head and status.state != "closed":
            untimed = self._link_to_time(status)
            if stage_link and untimed and untimed.rank == 0:
                self._reader.time_link(stage_link)
            head.call(partial(head.membership.poll_metrics, untimed.address if untimed else ""))

    def requests(self) -> tuple[int, int]:
        """How many requests run, and how many wait for their turn."""
        running, everyone = len(self._request_queue.running), self._request_queue.open
        return min(running, everyone), max(everyone - running, 0)

    def info(self) -> dict[str, Any]:
        """The answer to ENGINE_INFO, with the model's hash only if that is known already."""
        status = self._admin_status()
        latest = [self._worker_metrics(one).latest for one in workers_of(self._params, status)]
        theirs = [metrics.expert_peers if metrics else None for metrics in latest]
        return engine_info(self._params, status, theirs)

    def standbys(self) -> list[dict[str, str]]:
        """The name, the URL and the pass of each worker that would take over, in their order."""
        head, found = self._builder.coordinator, []
        for member in head.rosters.standbys if head else ():
            if member.standby and member.standby.port:
                place = parse_address(member.address)._replace(port=member.standby.port)
                found.append(
                    {
                        "name": member.name,
                        "url": f"http://{place}",
                        "pass": member.standby.page_pass,
                    }
                )
        return found

    def leaving(self) -> list[str]:
        """The workers that will exit when this head lets them go."""
        return [one.label for one in self._builder.members.values() if one.present and one.once]

    def ranks(self, status: RingStatus) -> list[RankView]:
        views = []
        for member in status.members:
            recent = self._metrics_of(member)
            metrics = recent.latest
            is_working = status.state == "serving" and member.rank is not None
            views.append(
                RankView(
                    rank=member.rank,
                    group=member.group,
                    name=member.name,
                    device=member.device,
                    weight_bytes=member.weight_bytes,
                    address=member.address,
                    state=member.state,
                    reason=member.reason,
                    layers=member.layers,
                    rss_bytes=metrics.rss_bytes if metrics else None,
                    cache_bytes=metrics.cache_bytes if metrics and metrics.is_counted else None,
                    busy_share=recent.busy_share() if is_working else None,
                    silent_s=recent.silent_s,
                )
            )
        return views

    def links(self, status: RingStatus) -> list[LinkView]:
        return [self._link(source, target) for source, target in _neighbours(status)]

    def _link(self, source: MemberStatus, target: MemberStatus) -> LinkView:
        recent = self._metrics_of(source)
        metrics = recent.latest
        if metrics and metrics.next != (target.address if target.rank else THE_HEAD):
            metrics = None  # of an earlier ring
        round_trip_s = metrics.round_trip_s if metrics else 0.0
        if not source.rank:
            round_trip_s = self._worker_metrics(target.address).round_trip_s
        return LinkView(
            source=source.rank or 0,
            target=target.rank or 0,
            datatype=source.datatype or None,
            prefill_datatype=metrics.prefill_datatype if metrics else None,
            decode_datatype=metrics.decode_datatype if metrics else None,
            bytes_per_s=(metrics.bytes_per_s or None) if metrics else None,
            sent_bytes_per_s=recent.sent_bytes_per_s() if metrics else None,
            delay_s=round_trip_s / 2 or None,
        )

    def _link_to_time(self, status: RingStatus) -> MemberStatus | None:
        """The sender of a link whose rate should be measured now.

        Links are timed one at a time and between requests, since they may share one medium.
        """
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

    def _metrics_of(self, member: MemberStatus) -> RecentMetrics:
        return self._own_metrics if member.rank == 0 else self._worker_metrics(member.address)

    def _worker_metrics(self, address: str) -> RecentMetrics:
        member = self._builder.members.get(address)
        return member.recent_metrics if member else RecentMetrics()

    def _admin_status(self) -> Status:
        status = self._recovery.status()
        ring = [member for member in status.members if member.state == "in_ring"]
        return Status(
            checkpoint=self._builder.checkpoint,
            workers=tuple(member.address for member in ring[1:]),
            layer_split=tuple(
                sum(end - first for first, end in one.layers) for one in ring if one.layers
            ),
            linked=status.state == "serving",
            peers=self._builder.runner.peer_reports(),
            mode=self._request_queue.expert_mode,
            alias=self._preset_info.alias,
            aliases=self._preset_info.aliases,
        )


def summary(status: RingStatus, model: str) -> ProcessStatus:
    machines = [
        MachineStatus(
            *(one.name, one.address, one.state, one.reason),
            layers=[(first, end) for first, end in one.layers if one.state == "in_ring"],
            device=one.device,
            weight_bytes=one.weight_bytes,
        )
        for one in status.members
    ]
    return ProcessStatus("head", status.state, status.reason, model, machines)


def _neighbours(status: RingStatus) -> list[tuple[MemberStatus, MemberStatus]]:
    """The two ends of each link. A ring that does not serve has none, nor has a ring of one."""
    members = [member for member in status.members if member.state == "in_ring"]
    ring = [next(group) for _, group in groupby(members, lambda member: member.group)]
    if status.state != "serving" or len(ring) < 2:
        return []
    return list(zip(ring, [*ring[1:], ring[0]], strict=True))
