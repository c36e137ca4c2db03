"""The request that verifiers get for a generation, and a whole answer from its parts."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Sequence

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument
from paceline_services.telemetry.request_records import current_traceparent

# Starts the salt of a team, and so no salt that a client gives: none can look into another team's cache.
_TEAM_SALT = "\0"
# Precedes each choice's length and bytes on the wire. A whole answer and a part have the same fields.
_CHOICES_TAG = bytes([pb.GenerateResponse.CHOICES_FIELD_NUMBER << 3 | 2])
_LARGE_BYTES = 1 << 20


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

    def pieces(self, index: int, start: Sequence[bytes]) -> list[bytes]:
        """As an item of a response's `choices`."""
        strings = pb.Choice(index=index, text=self._text.decode(), reasoning=self._reasoning.decode())
        pieces = [*start, bytes(self._deltas), strings.SerializeToString()]
        return [_CHOICES_TAG + _varint(sum(map(len, pieces))), *pieces]


def _varint(number: int) -> bytes:
    data = bytearray()
    while number > 0x7F:
        data.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*data, number))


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

    async def serialize(self, start: Sequence[bytes] = ()) -> bytes:
        """Empties this into a GenerateResponse. `start` are serialised Choices to merge in before each.

        Protobuf's own encoder would hold the event loop, for several copies of the whole.
        """
        head = pb.GenerateStreamResponse()
        head.CopyFrom(self._last)  # the last part has the totals
        head.ClearField("choices")
        pieces = [head.SerializeToString()]
        large = self.size + len(self) * sum(map(len, start)) > _LARGE_BYTES
        for index in sorted(self._choices):
            pieces += self._choices.pop(index).pieces(index, start)
            if large:
                await asyncio.sleep(0)
        # Joining this much releases the GIL.
        return await asyncio.to_thread(b"".join, pieces) if large else b"".join(pieces)
