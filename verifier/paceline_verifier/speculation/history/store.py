"""Earlier prompts and answers, apart for each cache salt, within one bound that the tenants share."""

import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline_verifier.speculation.history import segment as suffix_arrays
from paceline_verifier.speculation.history.segment import CONTEXT, GAP, Segment, Tokens

# A segment's objects and its salt's entries count as this many tokens, so many salts take no more memory.
SEGMENT_OVERHEAD = 96
# Text is evicted a segment at a time, so one holds at most this part of the bound, and this many tokens.
_SEGMENT_SHARE, _LARGEST_SEGMENT = 8, 1 << 17
_MERGE_RATIO = 4  # a new segment absorbs the one before, unless that is more than this many times as long
_MOST_SEGMENTS = 32  # of one salt, since a search reads each
_CONVERTED_AT_ONCE = 4096  # tokens; converting Python's integers holds the GIL

_Owner = str | None  # a tenant, or None for a segment that holds text from several


@dataclass(frozen=True)
class Exchange:
    """A prompt, and one answer to it."""

    tenant: str
    salt: bytes  # from `salt_key`
    prompt: Sequence[int]
    answer: Sequence[int]
    prompt_is_known: bool = False  # another choice of the request has brought it


def salt_key(cache_salt: str) -> bytes:
    return hashlib.sha256(cache_salt.encode()).digest()


class Store:
    """One thread adds to it, while any may call `segments`: a salt's tuple is replaced, never changed."""

    def __init__(self, capacity: int) -> None:
        """`capacity` is in tokens."""
        self.capacity = capacity
        self._segment_tokens = min(max(capacity // _SEGMENT_SHARE, 8 * CONTEXT), _LARGEST_SEGMENT)
        self._by_salt: dict[bytes, tuple[Segment, ...]] = {}
        self._by_owner: dict[_Owner, dict[Segment, bytes]] = {}  # oldest first, each with its salt
        self._owners: dict[Segment, _Owner] = {}
        self._used: Counter[_Owner] = Counter()

    @property
    def used(self) -> int:
        return self._used.total()

    def segments(self, salt: bytes) -> tuple[Segment, ...]:
        """Newest first."""
        return self._by_salt.get(salt, ())

    def add(self, exchange: Exchange) -> None:
        """Keeps what is new in the prompt, and all of the answer, since how often it comes is evidence."""
        prompt = exchange.prompt
        start = len(prompt) if exchange.prompt_is_known else max(0, len(prompt) - self.capacity // 2)
        text = _as_array([GAP] * (CONTEXT - start), prompt[max(0, start - CONTEXT) :], exchange.answer)
        keep = np.ones(len(text) - CONTEXT, bool)
        keep[: len(prompt) - start] = self._new(exchange.salt, text[: len(text) - len(exchange.answer)])
        step = self._segment_tokens // 2 - 2 * CONTEXT - 1  # so that two pieces, with their padding, merge
        for first in range(0, len(keep), step):
            if (marks := keep[first : first + step]).any():
                piece = suffix_arrays.build(text[first : first + step + CONTEXT], marks)
                self._insert(exchange.tenant, exchange.salt, piece)
                self._evict(exchange.salt)

    def _new(self, salt: bytes, text: Tokens) -> NDArray[np.bool_]:
        """Which tokens have not followed the same CONTEXT tokens before, under the salt or in `text`."""
        hashes, firsts = np.unique(suffix_arrays.context_hashes(text), return_index=True)
        for segment in self.segments(salt):
            unseen = ~segment.holds(hashes)
            hashes, firsts = hashes[unseen], firsts[unseen]
        new = np.zeros(len(text) - CONTEXT, bool)
        new[firsts] = True
        return new

    def _insert(self, tenant: str, salt: bytes, segment: Segment) -> None:
        older, absorbed, length = list(self.segments(salt)), [], len(segment)
        while older and len(older[0]) <= min(_MERGE_RATIO * length, self._segment_tokens - length):
            length += len(older[0])
            absorbed.append(older.pop(0))
        if absorbed:
            segment = suffix_arrays.merged([segment, *absorbed])
        # Charging mixed text to one tenant would let another, by sharing one salt, evict it from all others.
        owner = tenant if all(self._owners[each] == tenant for each in absorbed) else None
        for each in absorbed:
            self._release(each)
        self._owners[segment] = owner
        self._by_owner.setdefault(owner, {})[segment] = salt
        self._used[owner] += len(segment) + SEGMENT_OVERHEAD
        self._by_salt[salt] = (segment, *older)

    def _evict(self, grown_salt: bytes) -> None:
        """Whoever holds the most loses their oldest text, so that no tenant can flush a smaller one."""
        for segment in self.segments(grown_salt)[_MOST_SEGMENTS:]:
            self._remove(segment)
        while self.used > self.capacity:
            ((largest, _),) = self._used.most_common(1)
            self._remove(next(iter(self._by_owner[largest])))

    def _remove(self, segment: Segment) -> None:
        salt = self._release(segment)
        if rest := tuple(each for each in self._by_salt[salt] if each is not segment):
            self._by_salt[salt] = rest
        else:
            del self._by_salt[salt]

    def _release(self, segment: Segment) -> bytes:
        """Takes it off its owner's account, and returns its salt."""
        owner = self._owners.pop(segment)
        salt = self._by_owner[owner].pop(segment)
        self._used[owner] -= len(segment) + SEGMENT_OVERHEAD
        if not self._by_owner[owner]:
            del self._by_owner[owner], self._used[owner]
        return salt


def _as_array(*parts: Sequence[int]) -> Tokens:
    pieces = []
    for part in parts:
        for start in range(0, len(part), _CONVERTED_AT_ONCE):
            pieces.append(np.array(part[start : start + _CONVERTED_AT_ONCE], np.int32))
            time.sleep(0)  # lets a waiting thread have the GIL
    return np.concatenate(pieces)
