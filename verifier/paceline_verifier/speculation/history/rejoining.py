"""Follows a long match past a few tokens that differ, such as another name in the same tool call.

Just after them, the sequence's ending alone matches little, and in many places: each field of a JSON object
ends alike. The text that was being followed says which place is meant.
"""

from collections.abc import Sequence

from paceline_verifier.speculation.history.segment import CONTEXT, Match

REACH = 48  # tokens of a continuation that are needed beyond a tree's depth
_LONGEST_DETOUR = 16  # tokens, of the sequence or of the earlier text
_LEAST_FOLLOWED = 8  # a match's length
_CREDIT = 0.25  # the part of a match's length that still counts after a detour
_MOST_FOLLOWED = 6


class Follower:
    """For one sequence."""

    def __init__(self) -> None:
        self._followed: list[Match] = []
        self._start = 0  # the sequence's length when they were found

    def extend(self, tokens: Sequence[int], found: list[Match]) -> list[Match]:
        """`found`, after any followed matches that are better. Both lists are longest first."""
        since, longest = tokens[self._start :] if self._followed else (), found[0].length if found else 0
        moved = (_advance(each, since) for each in self._followed)
        matches = sorted((each for each in moved if each and each.length > longest), reverse=True) + found
        if matches and matches[0].length >= _LEAST_FOLLOWED:
            self._followed, self._start = matches[:_MOST_FOLLOWED], len(tokens)
        elif len(since) > REACH:
            self._followed = []
        return matches


def _advance(match: Match, since: Sequence[int]) -> Match | None:
    """The match once the sequence has grown by `since`, or None if it has left the text and not rejoined."""
    text = match.continuation
    agreed = _common_start(text, since)
    length = min(CONTEXT, match.length + agreed)
    if agreed == len(since):
        return Match(length, text[agreed:])
    detour = since[agreed:][::-1]
    ends = [
        end
        for end in range(agreed + 1, min(len(text), agreed + _LONGEST_DETOUR))
        if text[end - 1] == detour[0]
    ]
    if not ends or len(detour) > _LONGEST_DETOUR:
        return None
    rejoined, nearest = max((_common_start(text[agreed:end][::-1], detour), -end) for end in ends)
    return Match(rejoined + int(_CREDIT * length), text[-nearest:])


def _common_start(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
