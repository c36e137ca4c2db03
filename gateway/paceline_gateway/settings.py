"""The gateway's settings."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    # HOST:PORT each. A name that resolves to several addresses means all of them.
    verifiers: tuple[str, ...]
    # The HTTP port; 0 picks a free one.
    port: int = 0
    # If neither of these two gives a key, anyone may call.
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    api_key_file: str | None = None
    # PEM files for TLS on the gRPC and HTTP ports.
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    # The web origins whose pages may call the HTTP API; "*" for all.
    allowed_origins: tuple[str, ...] = ()
    max_open_requests: int = 2048
    # Seconds that a client may leave its answer unread.
    send_timeout: float = 60.0
    # Seconds of silence after which a verifier counts as lost.
    verifier_timeout: float = 5.0
    # Seconds that a request which has lost its verifier may wait for another: because the others are full, or
    # because it is suspected of causing the crash and only one verifier is left.
    resume_wait: float = 30.0
    # Seconds between two status polls of one verifier.
    poll_interval: float = 0.5
