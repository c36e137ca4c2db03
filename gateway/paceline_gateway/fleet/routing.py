"""The routing policy: which model a request means, and which verifier gets it."""

import hashlib
import struct
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import grpc

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import RequestError, invalid_argument, unavailable

_PREFIX_BYTES = 256  # about two KV pages of text
_OVERLOAD_FACTOR, _OVERLOAD_SLACK = 1.25, 2


@dataclass(frozen=True, kw_only=True)
class Replica:
    address: str
    # The model that it last reported; empty if it has never answered.
    model: str
    ready: bool
    # Its running and waiting requests, from all gateways.
    load: int
    # When this gateway last sent it a request. Only the order matters.
    last_used: float
    # `fingerprint` identifies its weights and numerics, and `instance` changes at each restart. Both are
    # empty until it has reported them.
    fingerprint: str = ""
    instance: str = ""
    # How often it has turned ready.
    recoveries: int = 0
    aliases: tuple[str, ...] = ()  # of its model
    request_version: int = 0


def resolve_model(
    requested: str, replicas: Collection[Replica], allowed: Collection[str] | None = None
) -> str:
    """A model whose verifiers are all down still counts: its requests are UNAVAILABLE, not NOT_FOUND."""
    models = sorted({replica.model for replica in replicas if replica.model})
    if requested not in models:
        named = (each.model for each in replicas if requested in each.aliases)
        requested = min((model for model in named if allowed is None or model in allowed), default=requested)
    if allowed is not None:
        models = [model for model in models if model in allowed]
        if requested and requested not in allowed:  # even if unserved, so no model's name leaks
            message = (
                f"this API key may not use {requested[:200]!r}; it may use: {', '.join(sorted(allowed))}"
            )
            raise RequestError(grpc.StatusCode.PERMISSION_DENIED, "model", message)
    if requested in models:
        return requested
    if not models:
        raise unavailable("no verifier is ready; `paceline status` says why")
    served = ", ".join(models)
    if requested:
        message = f"model {requested[:200]!r} is not served; the served models are: {served}"
        raise RequestError(grpc.StatusCode.NOT_FOUND, "model", message)
    if len(models) > 1:
        raise invalid_argument(
            "model", f"is required when several models are served; choose one of: {served}"
        )
    return models[0]


def prefix_key(request: pb.GenerateStreamRequest) -> bytes:
    """The key for prefix-aware routing: equal for prompts that start alike, and for all turns of a chat.

    Empty for a prompt that is too short to gain from the prefix cache.
    """
    match request.WhichOneof("input"):
        case "chat":
            start = b""
            for message in request.chat.messages:
                role = message.role[:_PREFIX_BYTES]
                start += f"{role}\0{message.content[:_PREFIX_BYTES]}\0".encode()
                if role == "user" or len(start) >= _PREFIX_BYTES:
                    break
        case "tokens":
            ids = request.tokens.ids[: _PREFIX_BYTES // 4]
            start = struct.pack(f"<{len(ids)}i", *ids)
        case _:
            start = request.prompt[:_PREFIX_BYTES].encode()
    if len(start) < _PREFIX_BYTES and not request.HasField("chat"):
        return b""
    return hashlib.sha256(request.cache_salt.encode()).digest() + start[:_PREFIX_BYTES]


def choose_replica(
    model: str, replicas: Iterable[Replica], tried: Collection[str] = (), prefix: bytes = b""
) -> Replica | None:
    """Chooses a ready replica of the model that has not been tried.

    With a prefix, rendezvous hashing picks among those that are not overloaded: all gateways agree, and few
    prefixes move when replicas come and go. Without one, the least loaded wins, and ties go to the least
    recently used.
    """
    usable = [each for each in replicas if each.ready and each.model == model and each.address not in tried]
    lightest = min(usable, key=lambda each: (each.load, each.last_used), default=None)
    if not (prefix and lightest):
        return lightest
    max_load = lightest.load * _OVERLOAD_FACTOR + _OVERLOAD_SLACK
    return max(
        (each for each in usable if each.load <= max_load),
        key=lambda each: hashlib.sha256(prefix + each.address.encode()).digest(),
    )
