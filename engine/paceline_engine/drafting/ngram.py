"""Finds what followed a sequence's last tokens elsewhere in a text."""

from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from paceline_engine.tree import Tree

_CANDIDATES = 24  # the most places that are compared
# The chance that a match of each length continues. It is only a start, which calibration corrects.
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


class NgramMatcher:
    """Matches one sequence's ending against `text`, which may be the growing sequence itself."""

    def __init__(self, text: Sequence[int], index: NgramIndex | None = None, skip: int = 0) -> None:
        """`index` covers the start of `text`. The sequence's first `skip` tokens are never compared."""
        self._text = text
        self._skip = skip
        self._index = index or NgramIndex()
        self._later: defaultdict[int, list[int]] = defaultdict(list)  # the ends that `_index` lacks
        self._indexed = max(1, self._index.length)
        self._offset = 0  # from a place in the sequence to its place in the text, at the last good match

    def guess(self, tokens: Sequence[int], depth: int) -> Tree:
        matched, chain = self.continuation(tokens, depth)
        return Tree.chain(chain, [_CHANCES[bisect(_LENGTHS, matched + step)] for step in range(len(chain))])

    def continuation(
        self, tokens: Sequence[int], depth: int, path: Sequence[int] = ()
    ) -> tuple[int, Sequence[int]]:
        """The length of the best match for `tokens` and then `path`, and up to `depth` tokens after it."""
        text, length = self._text, len(tokens) + len(path) - self._skip
        for end in range(self._indexed, len(text)):
            self._later[text[end - 1]].append(end)
            self._later[_pair_key(text, end, end)].append(end)
        self._indexed = max(self._indexed, len(text))

        # Copying goes forward, so among equal matches the best is the nearest to where the last one led.
        tail, expected = [*tokens[-_LENGTHS[-1] :], *path], length + self._offset
        nearby = self._nearby(_pair_key(tail, len(tail), length), expected) if length else [0]
        nearby = nearby or self._nearby(tail[-1], expected)
        if not (nearby and text):
            return 0, ()
        matched, _, end = max((_match(tail, length, text, end), -abs(end - expected), end) for end in nearby)
        if matched > 2:
            self._offset = end - length

        chain = list(text[end : end + depth])
        if text is tokens:  # a match that runs into the sequence's own end is a loop, which goes on looping
            chain = ([*chain, *path] * depth)[:depth]
        return matched, chain

    def _nearby(self, key: int, expected: int) -> Sequence[int]:
        ends = [*_around(self._index.ends(key), expected), *_around(self._later.get(key, ()), expected)]
        return _around(ends, expected)


def _pair_key(tokens: Sequence[int], end: int, length: int) -> int:
    """The key of the two tokens before `end`, of which only the last `length` count."""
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
