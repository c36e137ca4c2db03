"""Why a sequence failed. api/failures.py turns that into a gRPC status."""

from dataclasses import dataclass
from enum import Enum, auto


class Cause(Enum):
    INTERNAL = auto()
    HANDED_BACK = auto()  # the verifier cannot go on, through no fault of this request
    STALLED = auto()  # the request was in a step that stalled, and may have caused that
    OVERLOADED = auto()
    SLOW_READER = auto()
    GRAMMAR = auto()


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
