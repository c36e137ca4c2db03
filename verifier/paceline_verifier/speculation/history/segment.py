"""An immutable suffix array over passages of text, and the search for a sequence's ending in several.

Building one is all array operations, which release the GIL. A search calls no numpy, which would be slower.
"""

import heapq
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

CONTEXT = 32  # the most tokens that a match compares; a power of two
LEAST_MATCH = 2
GAP = -1  # stands between passages
_BEFORE_START = -2  # pads a short sequence, and matches nothing
_CONTEXT_BYTES = 4 * CONTEXT

Tokens = NDArray[np.int32]
Hashes = NDArray[np.uint64]


class Match(NamedTuple):
    length: int  # how many of the sequence's last tokens agree
    continuation: list[int]


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """Takes at most 16 bytes for each token of `text`."""

    # As int32, last token first, so that the tokens before a position are one slice that compares as bytes.
    text: bytes
    # The positions in `text` that a kept token follows, sorted by those slices; among equals, newest first.
    order: memoryview
    hashes: Hashes  # sorted; see `context_hashes`

    def __len__(self) -> int:
        return len(self.text) // 4

    def holds(self, hashes: Hashes) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = self.hashes.take(self.hashes.searchsorted(hashes), mode="clip") == hashes
        return found

    def context(self, position: int) -> bytes:
        return self.text[4 * position : 4 * position + _CONTEXT_BYTES]

    def continuation(self, position: int, depth: int) -> list[int]:
        tokens = array("i", self.text[4 * max(0, position - depth) : 4 * position]).tolist()[::-1]
        return tokens[: tokens.index(GAP)] if GAP in tokens else tokens


def context_hashes(text: Tokens) -> Hashes:
    """For each token after the first CONTEXT, a hash of it and of the CONTEXT before it."""
    tokens = text.astype(np.uint64)
    hashes, width = tokens, 1
    while width < CONTEXT:
        hashes, width = _joined(hashes[:-width], hashes[width:]), 2 * width
    return _joined(hashes[:-1], tokens[CONTEXT:])


def _joined(left: Hashes, right: Hashes) -> Hashes:
    mixed = (left + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    joined: Hashes = ((mixed ^ (mixed >> np.uint64(29))) + right) * np.uint64(0xBF58476D1CE4E5B9)
    return joined


def build(text: Tokens, keep: NDArray[np.bool_]) -> Segment:
    """Indexes the tokens that `keep` marks, and stores each one's context. `text` has CONTEXT more before."""
    kept = np.concatenate((np.zeros(CONTEXT, bool), keep))
    counts = np.cumsum(np.concatenate(([False], kept, np.zeros(CONTEXT, bool))))
    stored = counts[CONTEXT + 1 :] > counts[: len(kept)]  # a kept token is at most CONTEXT ahead
    stored &= text != GAP
    chosen = stored | np.concatenate(([False], stored[:-1]))  # a gap replaces the token after each passage
    backward = np.concatenate((np.full(CONTEXT, GAP), np.where(stored, text, GAP)[chosen], [GAP]))[::-1]
    positions = np.flatnonzero(kept[chosen][::-1]) + 2  # past the last gap, and the kept token itself
    return _sorted(backward.astype(np.int32).tobytes(), positions, context_hashes(text)[keep])


def merged(segments: Sequence[Segment]) -> Segment:
    """`segments` are newest first."""
    starts = np.cumsum([0, *map(len, segments[:-1])])
    positions = [np.asarray(each.order) + start for each, start in zip(segments, starts, strict=True)]
    hashes = np.concatenate([each.hashes for each in segments])
    return _sorted(b"".join(each.text for each in segments), np.concatenate(positions), hashes)


def _sorted(text: bytes, positions: NDArray[np.intp], hashes: Hashes) -> Segment:
    contexts = sliding_window_view(np.frombuffer(text, np.int32), CONTEXT)[positions]
    ranks = np.argsort(contexts.view(f"S{_CONTEXT_BYTES}")[:, 0], kind="stable")
    return Segment(text, memoryview(positions[ranks].astype(np.int32).tobytes()).cast("i"), np.sort(hashes))


def search(segments: Sequence[Segment], tokens: Sequence[int], depth: int, most: int) -> list[Match]:
    """The `most` longest matches for the end of `tokens`, longest first. `segments` are newest first."""
    ending = array("i", [*tokens[: -CONTEXT - 1 : -1], *[_BEFORE_START] * (CONTEXT - len(tokens))]).tobytes()
    number = int.from_bytes(ending)
    # Matches only shorten on either side of where the ending would sort, so each side is read outward.
    frontier: list[tuple[int, int, int, int]] = []

    def consider(age: int, rank: int, direction: int) -> None:
        segment = segments[age]
        if 0 <= rank < len(segment.order):
            difference = number ^ int.from_bytes(segment.context(segment.order[rank]))
            if (length := (8 * _CONTEXT_BYTES - difference.bit_length()) // 32) >= LEAST_MATCH:
                heapq.heappush(frontier, (-length, age, rank, direction))

    for age, segment in enumerate(segments):
        rank = bisect_left(segment.order, ending, key=segment.context)
        consider(age, rank, 1)
        consider(age, rank - 1, -1)
    matches: list[Match] = []
    while frontier and len(matches) < most:
        negated, age, rank, direction = heapq.heappop(frontier)
        matches.append(Match(-negated, segments[age].continuation(segments[age].order[rank], depth)))
        consider(age, rank + direction, direction)
    return matches
