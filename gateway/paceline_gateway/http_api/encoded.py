"""JSON that is encoded bit by bit as an answer grows.

As Python objects a large answer takes ten times its size, and encoding it at once holds the event loop.
"""

from collections.abc import Iterator
from typing import Any, Self

from paceline_gateway.http_api.shapes import to_json

PIECE_BYTES = 64 * 1024


class _Encoded:
    _OPEN: bytes
    _CLOSE: bytes

    def __init__(self) -> None:
        self._full: list[bytes] = []
        self._last = bytearray()
        self.size = 0  # in bytes

    def copy(self) -> Self:
        """The two share the memory of what they hold so far."""
        self._seal()
        other = type(self)()
        other._full, other.size = self._full.copy(), self.size
        return other

    def pieces(self) -> list[bytes]:
        self._seal()
        return [self._OPEN, *self._full, self._CLOSE]

    def _write(self, text: str) -> None:
        self._last += text.encode()
        self.size += len(text)
        if len(self._last) >= PIECE_BYTES:
            self._seal()

    def _seal(self) -> None:
        if self._last:
            self._full.append(bytes(self._last))
            self._last.clear()


class EncodedString(_Encoded):
    _OPEN = _CLOSE = b'"'

    def extend(self, text: str) -> None:
        if text:
            self._write(to_json(text)[1:-1])


class EncodedList(_Encoded):
    _OPEN, _CLOSE = b"[", b"]"

    def extend(self, items: list[Any]) -> None:
        if items:
            self._write(("," if self.size else "") + to_json(items)[1:-1])


class Document:
    """A JSON value with encoded strings and lists in it, as pieces of bytes that it shares with them."""

    def __init__(self, value: object) -> None:
        self.pieces: list[bytes] = []
        self._add(value)

    def batches(self) -> Iterator[bytes]:
        """The whole text, with small pieces joined."""
        start = size = 0
        for end, piece in enumerate(self.pieces, 1):
            size += len(piece)
            if size >= PIECE_BYTES or end == len(self.pieces):
                yield b"".join(self.pieces[start:end])
                start, size = end, 0

    def _add(self, value: object) -> None:
        pieces = self.pieces
        if isinstance(value, _Encoded):
            pieces += value.pieces()
        elif isinstance(value, Document):
            pieces += value.pieces
        elif value and isinstance(value, dict):
            for index, (key, member) in enumerate(value.items()):
                pieces.append(f"{',' if index else '{'}{to_json(key)}:".encode())
                self._add(member)
            pieces.append(b"}")
        elif value and isinstance(value, list):
            for index, member in enumerate(value):
                pieces.append(b"," if index else b"[")
                self._add(member)
            pieces.append(b"]")
        else:
            pieces.append(to_json(value).encode())
