"""What an API gives the core to receive one generation."""

from collections.abc import Sequence
from typing import Protocol

from paceline.v1 import generation_pb2 as pb


class Receiver(Protocol):
    """It gets the answer in small parts, and turns each at once into the form that its client reads."""

    # Whether the client sees nothing before the end.
    whole: bool

    def check(self, prompt_tokens: int) -> None:
        """Raises RequestError if the answer to a prompt of this length would be too large."""

    async def take_prompt_logprobs(self, tokens: Sequence[pb.TokenLogprob]) -> None:
        """The next slice. They come once, before the first part, and belong to every choice."""

    async def take(self, part: pb.GenerateStreamResponse) -> None:
        """The next part. Raises RequestError if the answer has grown too large."""

    def start_over(self) -> None:
        """Forget what has come. A stream is asked to only before its first part, or after its last."""
