"""The gateway's metrics. `model_name` comes from verifiers and `team` from the key file, never a client."""

import grpc
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from paceline_services.serving.metrics_endpoint import LATENCY_BUCKETS


class GatewayMetrics:
    """Their names differ from the verifier's, so that a sum over all services counts no request twice."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._requests = Counter(
            "paceline_gateway_requests_total",
            "Finished requests, by gRPC status. model_name is empty if the request matched no model.",
            ["method", "model_name", "team", "code"],
            registry=registry,
        )
        self.http_responses = Counter(
            "paceline_gateway_http_responses_total",
            "HTTP responses begun, on any route.",
            ["status"],
            registry=registry,
        )
        self.open_requests = Gauge(
            "paceline_gateway_open_requests", "Requests in progress.", registry=registry
        )
        self.slow_readers = Counter(
            "paceline_gateway_slow_readers_total",
            "Requests ended because their client stopped reading.",
            registry=registry,
        )
        self.retries = Counter(
            "paceline_gateway_retries_total",
            "Requests sent to another verifier after one was lost.",
            ["model_name"],
            registry=registry,
        )
        self.resumes = Counter(
            "paceline_gateway_resumes_total",
            "Begun answers that a verifier took over.",
            ["model_name"],
            registry=registry,
        )
        self.suspects = Counter(
            "paceline_gateway_suspected_requests_total",
            "Times that a verifier was lost while it worked on a request, before giving it a token.",
            ["model_name"],
            registry=registry,
        )
        self.verifiers = Gauge("paceline_gateway_verifiers", "Known verifiers.", ["state"], registry=registry)
        self.time_to_first_token = Histogram(
            "paceline_gateway_time_to_first_token_seconds",
            "From a streamed request's arrival to its first message.",
            ["model_name"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.e2e_latency = Histogram(
            "paceline_gateway_e2e_request_latency_seconds",
            "From a request's arrival to its end, for those that succeed.",
            ["method", "model_name"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )

    def count_request(self, method: str, model: str, team: str, code: grpc.StatusCode) -> None:
        self._requests.labels(method, model, team, code.name).inc()
