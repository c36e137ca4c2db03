"""Times streamed requests as a client sees them, and sums the timings."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.v1 import generation_pb2 as pb

if TYPE_CHECKING:
    from paceline.v1.generation_pb2_grpc import GenerationServiceAsyncStub


@dataclass(frozen=True, kw_only=True)
class Timing:
    token_ids: tuple[int, ...]
    # The tokens that came after the first message with any. The first one's time is mostly the prefill.
    decoded_tokens: int
    first_token_seconds: float
    total_seconds: float
    reached_limit: bool
    rounds: int
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Of several requests. A ratio with nothing under the line is None."""

    completion_tokens: int
    # One request's speed: all decoded tokens over all decoding time.
    decode_tokens_per_second: float | None
    mean_first_token_seconds: float
    mean_end_to_end_seconds: float
    # A round yields its accepted drafts and one token of the target's own.
    tokens_per_round: float | None
    acceptance_rate: float | None


async def time_request(
    stub: "GenerationServiceAsyncStub",
    request: pb.GenerateStreamRequest,
    on_text: Callable[[str], None] | None = None,
) -> Timing:
    token_ids: list[int] = []
    first_tokens, first_seconds, reached_limit = 0, 0.0, False
    part = pb.GenerateStreamResponse()
    start = time.perf_counter()
    async for part in stub.GenerateStream(request):
        for choice in part.choices:
            if not token_ids:
                first_tokens, first_seconds = len(choice.token_ids), time.perf_counter() - start
            token_ids += choice.token_ids
            reached_limit |= choice.finish_reason == pb.FINISH_REASON_LENGTH
            if on_text:
                on_text(choice.text)
    return Timing(
        token_ids=tuple(token_ids),
        decoded_tokens=len(token_ids) - first_tokens,
        first_token_seconds=first_seconds,
        total_seconds=time.perf_counter() - start,
        reached_limit=reached_limit,
        rounds=part.speculation.rounds,
        drafted_tokens=part.speculation.drafted_tokens,
        accepted_tokens=part.speculation.accepted_tokens,
    )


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
