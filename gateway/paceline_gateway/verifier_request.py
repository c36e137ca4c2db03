"""Builds the internal request that a verifier gets from a client's request."""

import secrets

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument
from paceline_services.telemetry.request_records import current_traceparent

# Prefix of a team's default cache salt. Clients may not use it, so none can hit another team's cache.
_TEAM_SALT = "\0"


def prepare(
    request: pb.GenerateStreamRequest, request_id: str, model: str, team: str
) -> verifier_pb2.GenerateRequest:
    """Pins the model and the seed, so that every verifier would give this request the same answer."""
    prepared = verifier_pb2.GenerateRequest(request_id=request_id, request=request)
    prepared.request.model = model
    prepared.prompt_logprobs_apart = True
    prepared.traceparent = current_traceparent()
    if request.cache_salt.startswith(_TEAM_SALT):
        raise invalid_argument("cache_salt", "must not start with a NUL character")
    if team and not request.cache_salt:
        prepared.request.cache_salt = _TEAM_SALT + team
    if not request.sampling.HasField("seed"):
        prepared.request.sampling.seed = secrets.randbits(63)
        prepared.seed_is_random = True
    return prepared
