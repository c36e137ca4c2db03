"""Drafts that need no model: what followed the same tokens earlier, in this request's own text."""

from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from paceline_engine.tree import Tree

_CANDIDATES = 24
# A first estimate of the chance that a match of some length goes on. Calibration corrects it.
_LENGTHS = (2, 3, 4, 5, 7, 10, 16, 32)
_CHANCES = (0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.97)

# An n-gram of one or two tokens has one integer as its key: the last token, plus a multiple of _PAIR for the
# one before. _START stands before both a prediction and the output, so they line up from the first token.
_PAIR, _START = 1 << 31, -2


class NgramIndex:
    """Where each token, and each pair of tokens, ends in a text. A request's choices share it.

    An end is the length of the text up to there. The last token is left out, since nothing follows it.
    """

    def __init__(self, text: Sequence[int] = ()) -> None:
        self.length = len(text)
        tokens = np.array(text[:-1], np.int64)
        before = np.concatenate(([_START], tokens))[:-1]
        keys = np.concatenate((tokens, (before + 1) * _PAIR + tokens))
        order = np.argsort(keys, kind="stable")
        # bisect on a memoryview is quicker than a call into numpy.
        self._keys = memoryview(keys[order].tobytes()).cast("q")
        self._ends = memoryview((order % max(1, len(tokens)) + 1).astype(np.int32).tobytes()).cast("i")

    def ends(self, key: int) -> Sequence[int]:
        """In rising order."""
        first = bisect_left(self._keys, key)
        return self._ends[first : bisect(self._keys, key, first)]


class Lookup:
    """Follows a sequence, and finds its ending in the sequence itself or in a predicted text."""

    def __init__(
        self, prediction: Sequence[int] = (), skip: int = 0, index: NgramIndex | None = None
    ) -> None:
        """`skip` tokens of the sequence, its prompt, are not compared with the prediction.

        `index` is that of the prediction, or else of the sequence's prompt.
        """
        self._prediction = prediction
        self._skip = skip
        self._index = index or NgramIndex()
        self._later: defaultdict[int, list[int]] = defaultdict(list)  # the ends that `_index` lacks
        self._indexed = max(1, self._index.length)
        self._offset = 0  # from the sequence to the text, at the last match

    def guess(self, tokens: Sequence[int], depth: int) -> Tree:
        text, length = self._prediction or tokens, len(tokens) - self._skip
        for end in range(self._indexed, len(text)):
            self._later[text[end - 1]].append(end)
            self._later[_pair_key(text, end, end)].append(end)
        self._indexed = max(self._indexed, len(text))

        # Copying goes forward, so of equal matches the best is the one nearest to where the last led.
        expected = length + self._offset
        nearby = self._nearby(_pair_key(tokens, len(tokens), length), expected) if length else [0]
        nearby = nearby or self._nearby(tokens[-1], expected)
        if not (nearby and text):
            return Tree()
        matched, _, end = max(
            (_match(tokens, length, text, end), -abs(end - expected), end) for end in nearby
        )
        if matched > 2:
            self._offset = end - length

        chain = tuple(text[end : end + depth])
        if not self._prediction:  # a match that runs into the present is a loop, and goes on looping
            chain = (chain * depth)[:depth]
        chances = tuple(_CHANCES[bisect(_LENGTHS, matched + step)] for step in range(len(chain)))
        return Tree(chain, tuple(range(-1, len(chain) - 1)), chances)

    def _nearby(self, key: int, expected: int) -> Sequence[int]:
        ends = [*_around(self._index.ends(key), expected), *_around(self._later.get(key, ()), expected)]
        return _around(ends, expected)


def _pair_key(tokens: Sequence[int], end: int, length: int) -> int:
    """For the pair before `end`, where a text has had `length` tokens."""
    return ((tokens[end - 2] if length > 1 else _START) + 1) * _PAIR + tokens[end - 1]


def _around(ends: Sequence[int], expected: int) -> Sequence[int]:
    middle = bisect(ends, expected)
    return ends[max(0, middle - _CANDIDATES // 2) : middle + _CANDIDATES // 2]


def _match(tokens: Sequence[int], length: int, text: Sequence[int], end: int) -> int:
    """How far the last `length` tokens agree, backward, with the text before `end`."""
    reach = min(_LENGTHS[-1], end, length)
    for back in range(1, reach + 1):
        if tokens[-back] != text[end - back]:
            return back - 1
    return _LENGTHS[-1] if end == length else reach  # equal from the start is as good as the longest
