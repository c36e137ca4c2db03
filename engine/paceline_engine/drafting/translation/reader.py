"""Reads one sequence of the target's tokens as the draft's."""

from collections.abc import Iterator, Sequence

from paceline_engine.drafting.translation.context import Retokenizer
from paceline_engine.drafting.translation.translator import Translator

_HELD_TOKENS = 8
_MOST_BYTES_A_TOKEN = 8  # read for each token that the draft can hold
_SLICE_BYTES = 4096  # a few milliseconds of tokenizing


class Reader:
    def __init__(self, translator: Translator, draft_context_length: int) -> None:
        self.translator = translator
        self.context = Retokenizer(translator.draft, min(_HELD_TOKENS, draft_context_length // 8))
        self.length = 0  # in the target's tokens
        self.last_pieces: list[bytes] = []  # of the target's tokens
        self._most_read = 2 * draft_context_length  # of the target's tokens at once; more could not fit
        self._most_bytes = _MOST_BYTES_A_TOKEN * draft_context_length
        self._settled: list[int] = []

    def read(self, tokens: Sequence[int]) -> None:
        for _ in self.reading(tokens):
            pass

    def reading(self, tokens: Sequence[int]) -> Iterator[int]:
        """Reads a slice at a time. Between slices it yields the bytes that are left, which are never 0."""
        translator, before = self.translator, self._draft_length()
        self.length += len(tokens)
        tokens = tokens[-self._most_read :]
        pieces = list(map(translator.for_draft, tokens))
        left = whole = sum(map(len, pieces))
        text = bytearray()
        for piece in pieces:
            if left <= self._most_bytes:
                text += piece
            left -= len(piece)
            if left and len(text) >= _SLICE_BYTES:
                self._settled += self.context.extend(bytes(text))
                text.clear()
                yield left
        self._settled += self.context.extend(bytes(text))
        if whole <= self._most_bytes:
            # A draft may spell chat markup in many tokens, but it seldom has to guess any.
            markup, added = translator.markup_lengths(tokens), self._draft_length() - before
            translator.observe(len(tokens) - len(markup), added - sum(markup))
        recent = map(translator.target_piece, tokens[-_HELD_TOKENS:])
        self.last_pieces = [*self.last_pieces, *recent][-_HELD_TOKENS:]

    def take_settled(self) -> list[int]:
        """The draft's tokens that have settled since the last call."""
        settled, self._settled = self._settled, []
        return settled

    def _draft_length(self) -> int:
        return len(self._settled) + len(self.context.held)
