"""What a request's log line and span say of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from paceline_services.telemetry.request_records import RequestRecord
from paceline_verifier.sequence import Sequence


@contextmanager
def summarizing(record: RequestRecord, choices: list[Sequence]) -> Iterator[None]:
    """Adds the counts to the record, however the block ends."""
    try:
        yield
    finally:
        record.fields |= {
            "prompt_tokens": len(choices[0].request.prompt),
            "cached_tokens": choices[0].cached_tokens or 0,
            "completion_tokens": sum(each.produced for each in choices),
            "rounds": sum(each.rounds for each in choices),
            "drafted_tokens": sum(each.drafted_tokens for each in choices),
            "accepted_tokens": sum(each.accepted_tokens for each in choices),
        }
