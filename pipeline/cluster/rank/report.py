"""A rank's report on itself: what it holds, and what it has sent."""

from typing import Any

from pipeline.cluster.protocol import RankReport
from pipeline.system.memory import peak_rss

from .model_runner import ModelRunner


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
