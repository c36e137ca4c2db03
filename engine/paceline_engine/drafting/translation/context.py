"""A growing text in the draft's own tokens."""

from paceline_engine.drafting.translation.byte_tokenizer import (
    UNSPELLED,
    ByteTokenizer,
    ending,
    starts_character,
)

_ANCHOR_TOKENS = 4


class Retokenizer:
    """More text can change a text's last tokens, so those are held back. The others are settled for good.

    Only the held tokens, and a few before them, are ever encoded again.
    """

    def __init__(self, tokenizer: ByteTokenizer, hold: int) -> None:
        self._tokenizer = tokenizer
        self._hold = hold
        self._anchor: list[bytes] = []  # the last settled tokens, which can decide how the next ones split
        self._text = b""  # of the held tokens
        self._held: list[int] = []

    @property
    def held(self) -> list[int]:
        return _spelled(self._held)

    def extend(self, text: bytes) -> list[int]:
        """Returns the tokens that this settles. A text's first token is settled at once."""
        self._text += text
        tokens = self._tokenizer.encode_after(ending(self._anchor, _ANCHOR_TOKENS), self._text)
        self._held = self._tokenizer.encode(self._text) if tokens is None else tokens
        count = max(len(self._held) - self._hold, 0)
        end = sum(map(self._tokenizer.size, self._held[:count]))
        for _ in range(3):  # a character has at most three more bytes
            if count and not starts_character(self._text, end):
                count -= 1
                end -= self._tokenizer.size(self._held[count])
        return self._settle(count if self._anchor else max(count, 1))

    def flush(self) -> list[int]:
        """Settles the held tokens."""
        return self._settle(len(self._held))

    def _settle(self, count: int) -> list[int]:
        settled, self._held, at = self._held[:count], self._held[count:], 0
        for token in settled:
            self._anchor.append(self._text[at : at + self._tokenizer.size(token)])
            at += len(self._anchor[-1])
        self._text, self._anchor = self._text[at:], self._anchor[-2 * _ANCHOR_TOKENS :]
        return _spelled(settled)


def _spelled(tokens: list[int]) -> list[int]:
    return [token for token in tokens if token != UNSPELLED]
