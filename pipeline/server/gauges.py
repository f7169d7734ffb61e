"""The part of /metrics that is read off the ring at each scrape."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .cluster_status import cluster_status
from .models import Models

_STATES = ("loading", "serving", "recovering", "broken", "closed")
_PLACES = ("in_ring", "spare", "lost", "awaited")
_OUTCOMES = ("done", "refused", "failed")
# By a metric's name: its field in /v1/cluster, and its help.
_OF_A_RANK = {
    "rank_resident_bytes": ("rss_bytes", "A rank's memory"),
    "rank_cache_bytes": ("cache_bytes", "The part of it that holds sequences"),
    "rank_busy_ratio": ("busy_share", "The share of the last 2 s that a rank computed for"),
}
_OF_A_LINK = {
    "link_rate_bytes_per_second": ("bytes_per_s", "What a rank's link can carry"),
    "link_sent_bytes_per_second": ("sent_bytes_per_s", "What it carried in the last 2 s"),
    "link_delay_seconds": ("delay_s", "Half of a round trip on a rank's link"),
}


class Gauges(Collector):
    """Collects the ring's present state for Prometheus.

    Ranks go by number, since addresses may change without end. What is unknown is left out.
    """

    def __init__(self, models: Models) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        models, now = self._models, cluster_status(self._models)
        ring = [rank for rank in now["ranks"] if rank["rank"] is not None]
        places = Counter(rank["state"] for rank in now["ranks"])
        states = {state: state == now["state"] for state in _STATES}
        yield _gauge("state", "1 for the ring's present state", "state", states)
        is_loaded = now["state"] in ("serving", "recovering")
        loaded = {alias: is_loaded and alias == models.alias for alias in models.aliases}
        yield _gauge("model_loaded", "1 for the model that the ring holds", "model", loaded)
        for name, about in ("running", "Replies under way"), ("waiting", "Replies in the queue"):
            yield GaugeMetricFamily(f"pipeline_requests_{name}", about, now["requests"][name])
        about = "Rings formed after a loss"
        yield CounterMetricFamily("pipeline_recoveries", about, now["recoveries"])
        swaps = CounterMetricFamily("pipeline_swaps", "Changes of model", labels=["outcome"])
        for outcome in _OUTCOMES:
            swaps.add_metric([outcome], models.swaps[outcome])
        yield swaps
        yield _gauge("ranks", "Members by their state", "state", {p: places[p] for p in _PLACES})
        layers = {one["rank"]: sum(end - first for first, end in one["layers"]) for one in ring}
        yield _gauge("rank_layers", "The layers that a rank holds", "rank", layers)
        for name, (key, about) in _OF_A_RANK.items():
            yield _gauge(name, about, "rank", {one["rank"]: one[key] for one in ring})
        for name, (key, about) in _OF_A_LINK.items():
            yield _gauge(name, about, "rank", {one["source"]: one[key] for one in now["links"]})


def _gauge(name: str, about: str, label: str, values: Mapping[Any, float | None]) -> Metric:
    family = GaugeMetricFamily(f"pipeline_{name}", about, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([str(key)], float(value))
    return family
