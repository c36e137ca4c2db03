"""A sequence's failure, as the error that its caller gets."""

import grpc

from paceline_services.errors import RequestError, internal, invalid_argument, overloaded, unavailable
from paceline_verifier.failure import Cause, Failure


def as_error(failure: Failure) -> RequestError:
    match failure.cause:
        case Cause.INTERNAL:
            return internal(failure.message)
        case Cause.HANDED_BACK:
            return unavailable(failure.message)
        case Cause.STALLED:  # with no hint to retry, which tells the gateway to suspect the request
            return RequestError(grpc.StatusCode.UNAVAILABLE, None, failure.message)
        case Cause.OVERLOADED:
            return overloaded(failure.message)
        case Cause.SLOW_READER:
            return RequestError(grpc.StatusCode.RESOURCE_EXHAUSTED, None, failure.message)
        case Cause.GRAMMAR:
            return invalid_argument("structured_output", failure.message)
