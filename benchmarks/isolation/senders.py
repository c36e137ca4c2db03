"""Ways to send one input to the gateway. Each returns how the gateway answered."""

import json
import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from typing import Any, TypeAlias

import grpc

KEY, LIMITED_KEY = "sender", "limited"
_PATIENCE = 120.0


@dataclass(frozen=True)
class Gateway:
    port: int
    address: str  # of gRPC


Send: TypeAlias = Callable[[Gateway], str]


def post(route: str, body: dict[str, Any] | bytes, *, key: str = KEY, seconds: float = _PATIENCE) -> Send:
    """The client leaves after `seconds`."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()

    def send(gateway: Gateway) -> str:
        with closing(HTTPConnection("127.0.0.1", gateway.port, timeout=seconds)) as web:
            try:
                web.request("POST", route, content, {"authorization": f"Bearer {key}"})
                response, size, end = web.getresponse(), 0, time.monotonic() + seconds
                while chunk := response.read1(1 << 20):
                    size += len(chunk)
                    if time.monotonic() > end:
                        raise TimeoutError
            except TimeoutError:
                return "left"
            except (OSError, HTTPException) as error:
                return type(error).__name__
        return f"{response.status}" + (f" ({size / 1e6:.0f} MB)" if size > 1e6 else "")

    return send


def generate(message: bytes) -> Send:
    """Over gRPC, as bytes, so that they need not be a valid message."""

    def send(gateway: Gateway) -> str:
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        with grpc.insecure_channel(gateway.address, options) as channel:
            call: Any = channel.unary_unary("/paceline.v1.GenerationService/Generate")
            try:
                size = len(call(message, timeout=_PATIENCE, metadata=[("authorization", f"Bearer {KEY}")]))
            except grpc.RpcError as error:
                return error.code().name
        return "OK" + (f" ({size / 1e6:.0f} MB)" if size > 1e6 else "")

    return send


def at_once(*senders: Send) -> Send:
    def send(gateway: Gateway) -> str:
        with ThreadPoolExecutor(len(senders)) as threads:
            outcomes = Counter(threads.map(lambda each: each(gateway), senders))
        return ", ".join(f"{count} x {outcome}" for outcome, count in sorted(outcomes.items()))

    return send


def idle(count: int, first_words: bytes = b"", *, over_grpc: bool = False) -> Send:
    """Connections that say `first_words`, and then nothing for 5 s."""

    def send(gateway: Gateway) -> str:
        port = int(gateway.address.rpartition(":")[2]) if over_grpc else gateway.port
        with ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(socket.create_connection(("127.0.0.1", port), 10)).sendall(first_words)
            time.sleep(5)
        return "left"

    return send
