"""What /metrics tells Prometheus. Every label comes from a fixed set, or from the presets."""

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from pipeline.engine.output.tasks import Completion

from .gauges import Gauges
from .models import Models

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/v1/cancel", "/v1/sessions")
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


class Metrics:
    """The server's counters and histograms. Any thread may report to them."""

    def __init__(self, models: Models) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(Gauges(models))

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
        for alias in models.aliases:  # so that the first reply shows as a rise
            for tokens in self._tokens.values():
                tokens.labels(alias)

    def answered(self, route: str, status: int, seconds: float) -> None:
        route = next((one for one in _ROUTES if f"{route}/".startswith(f"{one}/")), "other")
        self._requests.labels(route, status).inc()
        self._request_s.labels(route).observe(seconds)

    def completed(self, alias: str, done: Completion) -> None:
        self._replies.labels(alias, done.finish_reason).inc()
        counts = {
            "prompt": len(done.prompt_tokens),
            "cached": done.cached_tokens,
            "generated": len(done.tokens),
            "drafted": done.drafted_tokens,
            "accepted": done.accepted_tokens,
            "cancelled": done.cancelled_tokens,
        }
        for kind, tokens in self._tokens.items():
            tokens.labels(alias).inc(counts[kind])
        if done.tokens:
            self._first_s.labels(alias).observe(done.first_token_s)
        if len(done.tokens) > 1:
            self._token_s.labels(alias).observe(done.decode_s / (len(done.tokens) - 1))

    def text(self) -> bytes:
        """The body of /metrics. Call it on the event loop; it never waits."""
        return generate_latest(self._registry)
