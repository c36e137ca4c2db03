"""Turns a choice's whole and partial tool calls into pieces that add up to each call once."""

from collections.abc import Iterator
from dataclasses import dataclass

from paceline.v1 import generation_pb2 as pb


@dataclass(frozen=True)
class CallPiece:
    index: int  # of the call, in its choice
    id: str
    name: str
    arguments: str
    first: bool


class CallPieces:
    """The whole call is the authority. Partial ones only preview it, and an older verifier sends none."""

    def __init__(self) -> None:
        self._index = self._sent = 0

    def of(self, choice: pb.Choice) -> Iterator[CallPiece]:
        for call in choice.tool_calls:
            if (rest := call.arguments[self._sent :]) or not self._sent:
                yield CallPiece(self._index, call.id, call.name, rest, first=not self._sent)
            self._index, self._sent = self._index + 1, 0
        if (partial := choice.partial_call).arguments and partial.offset == self._sent:
            yield CallPiece(self._index, partial.id, partial.name, partial.arguments, first=not self._sent)
            self._sent += len(partial.arguments)
