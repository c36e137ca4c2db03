"""Where a service listens, and how it stops."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    # For both ports, 0 picks a free one.
    grpc_port: int = 0
    metrics_port: int = 0
    # Seconds that open requests get to finish once the service is told to stop.
    drain_timeout: float = 30.0
