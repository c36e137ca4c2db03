"""The request that verifiers get for a generation, and a whole answer from its parts."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence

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


class _JoinedChoice:
    """Serialised messages merge when they are concatenated: lists are appended, but strings replaced."""

    def __init__(self) -> None:
        self._deltas, self._text, self._reasoning = bytearray(), bytearray(), bytearray()

    def add(self, delta: pb.Choice) -> int:
        text, reasoning = delta.text.encode(), delta.reasoning.encode()
        rest = pb.Choice()
        rest.CopyFrom(delta)
        rest.index, rest.text, rest.reasoning = 0, "", ""
        data = rest.SerializeToString()
        self._deltas += data
        self._text += text
        self._reasoning += reasoning
        return len(data) + len(text) + len(reasoning)

    def serialized(self, index: int, start: Sequence[bytes]) -> bytes:
        strings = pb.Choice(index=index, text=self._text.decode(), reasoning=self._reasoning.decode())
        return b"".join((*start, self._deltas, strings.SerializeToString()))


class Joiner:
    """Keeps an answer serialised, part by part, which takes a fifth of the memory that messages do."""

    def __init__(self) -> None:
        self._choices: defaultdict[int, _JoinedChoice] = defaultdict(_JoinedChoice)
        self._last = pb.GenerateStreamResponse()
        self.size = 0  # in bytes

    def __len__(self) -> int:
        """The number of choices that have begun."""
        return len(self._choices)

    def add(self, part: pb.GenerateStreamResponse) -> None:
        self._last = part
        for delta in part.choices:
            self.size += self._choices[delta.index].add(delta)

    def head(self) -> bytes:
        """All but the choices, serialised. The last part has the totals."""
        head = pb.GenerateStreamResponse()
        head.CopyFrom(self._last)
        head.ClearField("choices")
        return head.SerializeToString()

    def pop_choices(self, start: Sequence[bytes] = ()) -> Iterator[bytes]:
        """Each one serialised, in order. `start` are serialised Choices to merge in before each."""
        for index in sorted(self._choices):
            yield self._choices.pop(index).serialized(index, start)
