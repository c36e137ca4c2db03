"""Long answers are converted a slice at a time, so that none holds the event loop."""

# How many logprobs to convert before yielding to the event loop: a millisecond or two of work.
SLICE_LOGPROBS = 512


def tokens_in_slice(alternatives: int) -> int:
    return SLICE_LOGPROBS // (1 + alternatives)
