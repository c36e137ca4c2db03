"""The part of a draft session's first message that is the same for every choice of a request."""

from collections.abc import Collection, Sequence

from paceline.internal.v1 import draft_pb2 as pb
from paceline_engine.sampling.processors import Penalties
from paceline_services.protocol.drafts import EMPTY_PREFIX_HASH, extend_hash


class Opening:
    """It takes tens of milliseconds to make for a long prompt, so it is made once, off the event loop."""

    def __init__(self, prompt: Sequence[int], penalties: Penalties, end_tokens: Collection[int]) -> None:
        options = pb.SessionOptions(penalties=pb.Penalties(**vars(penalties)), end_tokens=end_tokens)
        # A serialised TreeRequest, into which each session merges its own fields and further tokens.
        self.message = pb.TreeRequest(open=options, tokens=prompt).SerializeToString()
        self.prompt_hash = extend_hash(EMPTY_PREFIX_HASH, prompt)
