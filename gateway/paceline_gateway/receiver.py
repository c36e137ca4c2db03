"""The interface through which GatewayService hands one generation's output to the gRPC or HTTP API."""

from collections.abc import Sequence
from typing import Protocol

from paceline.v1 import generation_pb2 as pb


class Receiver(Protocol):
    """Gets the answer in small parts, and encodes each in its API's format as it arrives."""

    # True for a non-streaming request: the client sees nothing before the end.
    whole: bool

    def check(self, prompt_tokens: int) -> None:
        """Raises RequestError if the answer to a prompt of this length would be too large."""

    async def take_prompt_logprobs(self, tokens: Sequence[pb.TokenLogprob]) -> None:
        """The next slice of prompt logprobs. All slices precede the first part, and apply to every choice."""

    async def take(self, part: pb.GenerateStreamResponse) -> None:
        """The next part. Raises RequestError if the answer has grown too large."""

    def start_over(self) -> None:
        """Discards the output so far. For a stream, called only before its first part or after its last."""
