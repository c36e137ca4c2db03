"""The gRPC options of every server and channel."""

import grpc

from paceline_services.network.addresses import join_address

MAX_MESSAGE_BYTES = 32 * 1024 * 1024

_SHARED_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    # Without these two, a dead peer on a quiet stream is never noticed.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.ping_timeout_ms", 10_000),
)

SERVER_OPTIONS = (
    *_SHARED_OPTIONS,
    # By default a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    # Past 1,000 calls in a burst gRPC would cancel some at random, health checks too, and give no cause.
    ("grpc.server.max_pending_requests", 16_384),
    ("grpc.server.max_pending_requests_hard_limit", 32_768),
    # gRPC would also cancel calls that have waited 30 s for a busy event loop to accept them.
    ("grpc.server_max_unrequested_time_in_server", 3600),
    # Below the keepalive time, or the server closes streams with too_many_pings.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # gRPC cannot evict connections, so one with no handshake holds a slot this long (default: 2 minutes).
    ("grpc.server_handshake_timeout_ms", 5_000),
    # Close a connection that has had no call for this long. Its client reconnects for the next one.
    ("grpc.max_connection_idle_ms", 75_000),
)

CHANNEL_OPTIONS = (
    *_SHARED_OPTIONS,
    # Services start in any order, and the default backoff grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # A new channel must not inherit the backoff of another one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
    # An http_proxy variable is there for downloads, not for traffic between services.
    ("grpc.enable_http_proxy", 0),
)


def open_channel(
    address: str, credentials: grpc.ChannelCredentials | None = None, host: str = ""
) -> grpc.aio.Channel:
    """`host` is the DNS name that `address` came from, if any. The server's certificate must match it."""
    # Without the explicit scheme, gRPC would take a host named "unix" or "dns" for a scheme.
    target = f"dns:///{address}"
    if credentials is None:
        return grpc.aio.insecure_channel(target, options=CHANNEL_OPTIONS)
    name = join_address(host, 0).removesuffix(":0")
    named = [("grpc.ssl_target_name_override", name)] if host else []
    return grpc.aio.secure_channel(target, credentials, options=[*CHANNEL_OPTIONS, *named])
