"""The proposer's metrics."""

from collections.abc import Sized

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from paceline_engine.cache.allocator import CacheAllocator
from paceline_services.telemetry.buckets import LATENCY_BUCKETS


class ProposerMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, label: str = "model_name") -> Counter:
            return Counter(f"paceline_proposer_{name}", meaning, [label], registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"paceline_proposer_{name}", meaning, ["model_name"], registry=registry)

        self.streams = Gauge(
            "paceline_proposer_verifiers", "Verifiers past the handshake.", registry=registry
        )
        self.handshakes = counter("handshakes_total", "Handshakes, accepted or refused.", "result")
        self.sessions = gauge("sessions", "Open sessions.")
        self.kv_usage = gauge("kv_cache_usage_perc", "The part of the KV pages that sessions hold, 0 to 1.")
        self.rows = counter("step_tokens_total", "Tokens run through the draft, prefill included.")
        self.trees = counter("trees_total", "Trees sent.")
        self.declined = counter(
            "declined_sessions_total", "Sessions dropped for want of room, or on an error."
        )
        self.step_seconds = Histogram(
            "paceline_proposer_step_seconds",
            "Time in draft steps. The rate of its sum is the proposer's utilisation.",
            ["model_name"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        for result in ("accepted", "refused"):
            self.handshakes.labels(result)


class DraftMetrics:
    """One draft's view of them."""

    def __init__(self, metrics: ProposerMetrics, name: str) -> None:
        self._sessions = metrics.sessions.labels(name)
        self._kv_usage = metrics.kv_usage.labels(name)
        self._rows = metrics.rows.labels(name)
        self._step_seconds = metrics.step_seconds.labels(name)
        self.declined = metrics.declined.labels(name)

    def watch(self, allocator: CacheAllocator, sessions: Sized) -> None:
        self._sessions.set_function(lambda: len(sessions))
        self._kv_usage.set_function(lambda: allocator.usage)

    def stepped(self, rows: int, seconds: float) -> None:
        self._rows.inc(rows)
        self._step_seconds.observe(seconds)
