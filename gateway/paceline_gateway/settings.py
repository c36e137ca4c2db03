"""The gateway's settings."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    # HOST:PORT each. A name that resolves to several addresses means all of them.
    verifiers: tuple[str, ...]
    # The HTTP port; 0 picks a free one.
    port: int = 0
    # Seconds between two status polls of one verifier.
    poll_interval: float = 0.5
