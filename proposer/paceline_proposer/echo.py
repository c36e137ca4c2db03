"""Guesses the draft's own guesses, so that one draft step can grow several levels of a tree."""

import sys
from collections.abc import Iterable

# (tokens that match, tokens worth a row of the draft's step)
_MATCHES = ((4, 3), (2, 2), (1, 1))


class Echo:
    """A context, with a character for each token: a string's search needs no index."""

    def __init__(self) -> None:
        self._text = ""

    def extend(self, tokens: Iterable[int]) -> None:
        self._text += _as_text(tokens)

    def after(self, path: Iterable[int]) -> list[int]:
        """What followed, the last time that the text ended as it does with `path` added."""
        text = self._text + _as_text(path)
        for matched, worth in _MATCHES:
            if (start := text.rfind(text[-matched:], 0, -1)) >= 0:
                return [ord(token) for token in text[start + matched : start + matched + worth]]
        return []


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(chr(token % (sys.maxunicode + 1)) for token in tokens)
