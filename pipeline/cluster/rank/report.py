"""What a rank says about itself when asked."""

import dataclasses
from dataclasses import dataclass, fields
from typing import Any, get_origin

from pipeline.comm.wire import field
from pipeline.system.memory import peak_rss

from .model_runner import ModelRunner


@dataclass(frozen=True, kw_only=True)
class RankReport:
    rank: int
    layers: list[list[int]]  # half-open ranges
    backend: str
    isa: str
    activation_bytes_sent: int = 0  # payloads as sent, without headers
    peak_rss_bytes: int
    idle_rss_bytes: int  # before it loaded any weights
    weight_bytes: int  # the stored size of its matrices
    peak_cache_bytes: int
    activation_values_sent: int = 0
    encode_s: float = 0.0  # in all, for what it sent
    decode_s: float = 0.0  # in all, for what it received
    datatype: str = ""  # its link's entry in --comm-datatype; a ring of one has no link
    prefill_datatype: str = ""  # what that comes to
    decode_datatype: str = ""
    datatype_reason: str = ""  # if auto chose them
    weight_bytes_received: int = 0  # from heads, since the process started
    skipped_tokens: int = 0  # drafts that it knew to be useless before their turn came
    experts: dict[str, float] = dataclasses.field(default_factory=dict)  # if they are streamed
    streaming: dict[str, float] = dataclasses.field(default_factory=dict)  # if its layers are
    expert_peers: list[dict[str, Any]] = dataclasses.field(default_factory=list)


def make_report(rank: int, runner: ModelRunner, **traffic: Any) -> RankReport:
    shard = runner.shard
    return RankReport(
        rank=rank,
        layers=[[window.start, window.stop] for window in shard.windows],
        backend=shard.backend,
        isa=shard.isa,
        peak_rss_bytes=peak_rss(),
        idle_rss_bytes=runner.idle_rss,
        weight_bytes=shard.weight_bytes,
        peak_cache_bytes=shard.peak_cache_bytes(),
        skipped_tokens=runner.skipped_tokens,
        experts=runner.expert_stats(),
        expert_peers=runner.peer_reports(),
        streaming=shard.streaming_stats(),
        **traffic,
    )


def parse_report(meta: dict[str, Any]) -> RankReport:
    kinds: dict[str, Any] = {f.name: get_origin(f.type) or f.type for f in fields(RankReport)}
    return RankReport(**{name: field(meta, name, kind) for name, kind in kinds.items()})
