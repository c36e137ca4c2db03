"""JSON that is encoded incrementally as an answer grows.

As Python objects a large answer takes ten times its size, and encoding it at once blocks the event loop.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, Self, cast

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
        """The copy shares the bytes written so far, and can be extended independently."""
        self._seal()
        other = type(self)()
        other._full, other.size = self._full.copy(), self.size
        return other

    @property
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
    """A JSON object or array, as a list of byte pieces. Its members' pieces are shared, not copied."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = pieces

    @classmethod
    def of_object(cls, members: Mapping[str, object]) -> Self:
        """A member is a Document, an encoded string or list, or a value with none of these inside it."""
        pieces = []
        for encoded, run in groupby(members.items(), lambda each: isinstance(each[1], (_Encoded, Document))):
            if not encoded:
                pieces += [b",", to_json(dict(run))[1:-1].encode()]
                continue
            for key, value in run:
                pieces += [b",", f"{to_json(key)}:".encode(), *cast(Document | _Encoded, value).pieces]
        return cls([b"{", *pieces[1:], b"}"])

    @classmethod
    def of_array(cls, items: Sequence["Document"]) -> Self:
        pieces = []
        for item in items:
            pieces += [b",", *item.pieces]
        return cls([b"[", *pieces[1:], b"]"])

    def batches(self) -> Iterator[bytes]:
        """The whole text, with small pieces joined."""
        start = size = 0
        for end, piece in enumerate(self.pieces, 1):
            size += len(piece)
            if size >= PIECE_BYTES or end == len(self.pieces):
                yield b"".join(self.pieces[start:end])
                start, size = end, 0
