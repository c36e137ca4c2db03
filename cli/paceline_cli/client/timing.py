"""Times streamed requests as a client sees them, and sums the timings."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline import Response
from paceline.v1 import generation_pb2 as pb

if TYPE_CHECKING:
    from paceline.v1.generation_pb2_grpc import GenerationServiceAsyncStub


@dataclass(frozen=True, kw_only=True)
class Timing:
    token_ids: tuple[int, ...]
    # Excludes the tokens of the first message, whose time is mostly prefill.
    decoded_tokens: int
    first_token_seconds: float
    total_seconds: float
    reached_limit: bool
    rounds: int
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Statistics over several requests. A ratio is None if its denominator is 0."""

    completion_tokens: int
    # One request's speed: all decoded tokens over all decoding time.
    decode_tokens_per_second: float | None
    mean_first_token_seconds: float
    mean_end_to_end_seconds: float
    # A round yields its accepted drafts and one token of the target's own.
    tokens_per_round: float | None
    acceptance_rate: float | None


class Stopwatch:
    """Times one stream, from when it is made."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._token_ids: list[int] = []
        self._first_tokens = 0
        self._first_seconds = 0.0
        self._reached_limit = False
        self._last: Response | pb.GenerateStreamResponse = pb.GenerateStreamResponse()

    def record(self, part: Response | pb.GenerateStreamResponse) -> None:
        self._last = part
        for choice in part.choices:
            if not self._token_ids:
                self._first_tokens = len(choice.token_ids)
                self._first_seconds = time.perf_counter() - self._start
            self._token_ids += choice.token_ids
            self._reached_limit |= choice.finish_reason in ("length", pb.FINISH_REASON_LENGTH)

    def timing(self) -> Timing:
        return Timing(
            token_ids=tuple(self._token_ids),
            decoded_tokens=len(self._token_ids) - self._first_tokens,
            first_token_seconds=self._first_seconds,
            total_seconds=time.perf_counter() - self._start,
            reached_limit=self._reached_limit,
            rounds=self._last.speculation.rounds,
            drafted_tokens=self._last.speculation.drafted_tokens,
            accepted_tokens=self._last.speculation.accepted_tokens,
        )


async def time_request(stub: "GenerationServiceAsyncStub", request: pb.GenerateStreamRequest) -> Timing:
    watch = Stopwatch()
    async for part in stub.GenerateStream(request):
        watch.record(part)
    return watch.timing()


def summarize(timings: Sequence[Timing]) -> Summary:
    decoding = [each for each in timings if each.decoded_tokens]
    rounds = sum(each.rounds for each in timings)
    accepted = sum(each.accepted_tokens for each in timings)
    return Summary(
        completion_tokens=sum(len(each.token_ids) for each in timings),
        decode_tokens_per_second=ratio(
            sum(each.decoded_tokens for each in decoding),
            sum(each.total_seconds - each.first_token_seconds for each in decoding),
        ),
        mean_first_token_seconds=statistics.fmean(each.first_token_seconds for each in timings),
        mean_end_to_end_seconds=statistics.fmean(each.total_seconds for each in timings),
        tokens_per_round=ratio(accepted + rounds, rounds),
        acceptance_rate=ratio(accepted, sum(each.drafted_tokens for each in timings)),
    )


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None
