"""The gRPC options of every server and channel."""

import grpc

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
    # Below the keepalive time, or the server closes streams with too_many_pings.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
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


def open_channel(address: str) -> grpc.aio.Channel:
    # The scheme keeps a host named like one ("unix", "dns") from being read as one.
    return grpc.aio.insecure_channel(f"dns:///{address}", options=CHANNEL_OPTIONS)
