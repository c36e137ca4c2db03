"""Drafts that need no model: what followed the same tokens earlier, in this request's own text."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence

from paceline_engine.tree import Tree

_START = -1  # stands before both a prediction and the output, so that they line up from the first token
_CANDIDATES = 24
# A first estimate of the chance that a match of some length goes on. Calibration corrects it.
_LENGTHS = (2, 3, 4, 5, 7, 10, 16, 32)
_CHANCES = (0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.97)


class Lookup:
    """Follows a sequence, and finds its ending in the sequence itself or in a predicted text."""

    def __init__(self, prediction: Sequence[int] = (), skip: int = 0) -> None:
        """`skip` tokens of the sequence, its prompt, are not compared with the prediction."""
        self._history = [_START]
        self._text = [_START, *prediction] if prediction else self._history
        self._skip = skip
        # Where each token, and each pair of tokens, ends in the text.
        self._ends: defaultdict[int | tuple[int, int], list[int]] = defaultdict(list)
        self._indexed = 0
        self._offset = 0  # from the history to the text, at the last match

    def guess(self, tokens: Sequence[int], depth: int) -> Tree:
        history, text = self._history, self._text
        history += tokens[self._skip + len(history) - 1 :]
        for end in range(self._indexed + 1, len(text) - 1):
            self._ends[text[end]].append(end)
            self._ends[text[end - 1], text[end]].append(end)
        self._indexed = max(0, len(text) - 2)

        # Copying goes forward, so of equal matches the best is the one nearest to where the last led.
        expected = len(history) - 1 + self._offset
        places = self._ends.get((history[-2], history[-1])) if len(history) > 1 else [0]
        places = places or self._ends.get(history[-1], [])
        middle = bisect(places, expected)
        nearby = places[max(0, middle - _CANDIDATES // 2) : middle + _CANDIDATES // 2]
        if not nearby or len(text) < 2:
            return Tree()
        matched, _, end = max((self._match(end), -abs(end - expected), end) for end in nearby)
        if matched > 2:
            self._offset = end - (len(history) - 1)

        chain = text[end + 1 : end + 1 + depth]
        if text is history:  # a match that runs into the present is a loop, and goes on looping
            chain = (chain * depth)[:depth]
        chances = tuple(_CHANCES[bisect(_LENGTHS, matched + step)] for step in range(len(chain)))
        return Tree(tuple(chain), tuple(range(-1, len(chain) - 1)), chances)

    def _match(self, end: int) -> int:
        history, text, longest = self._history, self._text, _LENGTHS[-1]
        for length in range(min(longest, end + 1, len(history))):
            if history[-1 - length] != text[end - length]:
                return length
        return longest  # or as far back as both go
