"""The request that verifiers get for a generation, and a whole answer from its parts."""

import secrets
from collections import defaultdict
from collections.abc import Iterable

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument
from paceline_services.request_records import current_traceparent

# Starts the salt of a team, and so no salt that a client gives: none can look into another team's cache.
_TEAM_SALT = "\0"


def prepare(
    request: pb.GenerateStreamRequest, request_id: str, model: str, team: str
) -> verifier_pb2.GenerateRequest:
    """Fix the model and the seed, so that every verifier would give this request the same answer."""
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


class Joiner:
    """Merges each part as it comes, so that no part is kept and little is left to do at the end."""

    def __init__(self) -> None:
        self._whole = pb.GenerateResponse()
        self._last = pb.GenerateStreamResponse()
        # By choice, its text and its reasoning so far. Merging appends lists, but replaces strings.
        self._texts: defaultdict[int, tuple[bytearray, bytearray]] = defaultdict(
            lambda: (bytearray(), bytearray())
        )

    def choice(self, index: int) -> pb.Choice:
        choices = self._whole.choices
        while len(choices) <= index:
            choices.add(index=len(choices))
        return choices[index]

    def add(self, part: pb.GenerateStreamResponse) -> None:
        self._last = part
        for delta in part.choices:
            self.choice(delta.index).MergeFrom(delta)
            text, reasoning = self._texts[delta.index]
            text += delta.text.encode()
            reasoning += delta.reasoning.encode()
            if delta.finish_reason:
                self._set_texts(delta.index)

    def finish(self) -> pb.GenerateResponse:
        for index in list(self._texts):
            self._set_texts(index)
        whole, last = self._whole, self._last
        whole.id, whole.model = last.id, last.model
        if last.HasField("usage"):
            whole.usage.CopyFrom(last.usage)
        if last.HasField("speculation"):
            whole.speculation.CopyFrom(last.speculation)
        return whole

    def _set_texts(self, index: int) -> None:
        choice = self.choice(index)
        choice.text, choice.reasoning = (each.decode() for each in self._texts.pop(index))


def join_parts(parts: Iterable[pb.GenerateStreamResponse]) -> pb.GenerateResponse:
    joiner = Joiner()
    for part in parts:
        joiner.add(part)
    return joiner.finish()
