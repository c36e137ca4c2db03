"""Where a service listens, how it stops, and how it reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    # For every port, 0 picks a free one.
    grpc_port: int = 0
    metrics_port: int = 0
    # Serves only gRPC health checks, and never with TLS.
    health_port: int | None = None
    # PEM files for mutual TLS between the services: all three, or none.
    mtls_certfile: str | None = None
    mtls_keyfile: str | None = None
    mtls_ca_certs: str | None = None
    # Seconds that open requests get to finish once the service is told to stop.
    drain_timeout: float = 30.0
    log_format: Literal["text", "json"] = "text"
    # Log a line for each request. None means on with JSON logs, and off with text logs.
    enable_log_requests: bool | None = None
    otlp_traces_endpoint: str | None = None
