"""The routing policy: which model a request means, and which verifier gets it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import grpc

from paceline_services.errors import RequestError, invalid_argument, unavailable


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


def resolve_model(requested: str, replicas: Iterable[Replica]) -> str:
    """A model whose verifiers are all down still counts: its requests are UNAVAILABLE, not NOT_FOUND."""
    models = sorted({replica.model for replica in replicas if replica.model})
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


def choose_replica(model: str, replicas: Iterable[Replica], tried: Collection[str] = ()) -> Replica | None:
    """The least loaded ready replica of the model that was not tried. Equals take turns."""
    usable = (each for each in replicas if each.ready and each.model == model and each.address not in tried)
    return min(usable, key=lambda each: (each.load, each.last_used), default=None)
