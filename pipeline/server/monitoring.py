"""The bodies of /v1/cluster and /metrics: what the ranks last reported, without asking them.

Every label of a metric comes from a fixed set, or from the presets.
"""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pipeline import progress
from pipeline.cluster.rank.admin import Status, engine_info
from pipeline.engine.output.tasks import Completion

from .models import Models

_STATES = ("loading", "serving", "recovering", "broken", "closed", "idle", "standby")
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
_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/models", "/v1/cancel", "/v1/sessions"),
    *("/v1/responses", "/v1/messages", "/api/chat", "/api/generate", "/infill"),
    *("/v1/embeddings", "/v1/rerank", "/api/embed"),
)
_LONG_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_SHORT_S = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5)
_TOKENS = {
    "prompt": "Tokens of prompts, cached ones included",
    "cached": "Tokens of prompts that were not computed again",
    "generated": "Tokens of replies",
    "drafted": "Draft tokens that were sent round the ring",
    "accepted": "Draft tokens that were confirmed",
    "cancelled": "Draft tokens that a rejection made useless",
}


def cluster_status(models: Models) -> dict[str, Any]:
    """The body of /v1/cluster. Call it on the event loop; it never waits."""
    engine, status, params = models.engine, models.status(), models.params
    if engine and (monitor := engine.monitor):
        info, (running, waiting) = monitor.info(), monitor.requests()
        ranks, links, standbys = monitor.ranks(status), monitor.links(status), monitor.standbys()
    else:  # no rank has been started
        info = engine_info(params, Status(), [None] * len(params.named_workers))
        info["model_path"] = params.model if models.alias else ""
        running, waiting, ranks, links, standbys = 0, 0, [], [], []
    return info | {
        "model_alias": models.alias,
        "preset_aliases": models.catalogue.aliases,
        "state": status.state,
        "reason": status.reason,
        "recoveries": status.recoveries,
        "layers": engine.config.layers if engine else 0,
        "context": engine.context if engine else 0,
        "requests": {"running": running, "waiting": waiting + models.swap_queue.waiting},
        "progress": [
            {"label": one.label, "done": one.done, "total": one.total, "unit": one.unit}
            for one in progress.under_way()
        ],
        "vision": engine.sees if engine else None,
        "adds_system": models.system is not None,
        "standbys": standbys,
        "ranks": list(map(asdict, ranks)),
        "links": list(map(asdict, links)),
    }


def _gauge(name: str, about: str, label: str, values: Mapping[Any, float | None]) -> Metric:
    family = GaugeMetricFamily(f"pipeline_{name}", about, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([str(key)], float(value))
    return family


class Metrics(Collector):
    """The server's counters, histograms and gauges. Any thread may report to them."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"pipeline_{name}", about, labels, registry=registry)

        def seconds(name: str, about: str, label: str, buckets: tuple[float, ...]) -> Histogram:
            name = f"pipeline_{name}_seconds"
            return Histogram(name, about, [label], registry=registry, buckets=buckets)

        self._requests = counter("requests", "HTTP requests that were answered", "route", "status")
        self._replies = counter("completions", "Replies that ended", "model", "finish_reason")
        self._tokens = {
            kind: counter(f"{kind}_tokens", about, "model") for kind, about in _TOKENS.items()
        }
        self._request_s = seconds("request", "From a request to its last byte", "route", _LONG_S)
        self._first_s = seconds("first_token", "From a prompt to its first token", "model", _LONG_S)
        self._token_s = seconds("token", "A reply's mean time between tokens", "model", _SHORT_S)
        for alias in models.catalogue.presets:  # so that the first reply shows as a rise
            for tokens in self._tokens.values():
                tokens.labels(alias)

    def answered(self, route: str, status: int, seconds: float) -> None:
        paths = f"{route}/", f"/v1{route}/"
        route = next((r for r in _ROUTES if any(p.startswith(f"{r}/") for p in paths)), "other")
        self._requests.labels(route, status).inc()
        self._request_s.labels(route).observe(seconds)

    def completed(self, alias: str, done: Completion) -> None:
        self._replies.labels(alias, done.finish_reason).inc()
        counts = {"prompt": len(done.prompt_tokens), "generated": len(done.tokens)}
        for kind, tokens in self._tokens.items():
            count = counts[kind] if kind in counts else getattr(done, f"{kind}_tokens")
            tokens.labels(alias).inc(count)
        if done.tokens:
            self._first_s.labels(alias).observe(done.first_token_s)
        if len(done.tokens) > 1:
            self._token_s.labels(alias).observe(done.decode_s / (len(done.tokens) - 1))

    def collect(self) -> Iterator[Metric]:
        """The gauges, of what is known. Ranks go by number, as addresses may change without end."""
        models, now = self._models, cluster_status(self._models)
        engine = [rank for rank in now["ranks"] if rank["rank"] is not None]
        places = collections.Counter(rank["state"] for rank in now["ranks"])
        states = {state: state == now["state"] for state in _STATES}
        yield _gauge("state", "1 for the ring's present state", "state", states)
        held = models.alias if now["state"] in ("serving", "recovering") else None
        loaded = {alias: alias == held for alias in models.catalogue.presets}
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
        layers = {one["rank"]: sum(end - first for first, end in one["layers"]) for one in engine}
        yield _gauge("rank_layers", "The layers that a rank holds", "rank", layers)
        for name, (key, about) in _OF_A_RANK.items():
            yield _gauge(name, about, "rank", {one["rank"]: one[key] for one in engine})
        for name, (key, about) in _OF_A_LINK.items():
            yield _gauge(name, about, "rank", {one["source"]: one[key] for one in now["links"]})
