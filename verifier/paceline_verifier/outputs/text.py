"""Incremental detokenisation, and the search for stop strings."""

import os
from collections.abc import Callable, Sequence

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CONTEXT = 32  # tokens
_LONGEST_CHARACTER = 4  # bytes


class Detokenizer:
    """Incremental decoding. A token's text depends on its neighbours, so the previous piece is decoded too.

    Not tokenizers' DecodeStream: that raises on a stray byte under byte fallback, repeats a prompt that ends
    inside a character, cannot flush, and takes no tokenizer written in Python.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._context = _last_piece(decode, list(prompt[-_LONGEST_CONTEXT:]))
        self._pending: list[int] = []
        self._retry_at = 0  # how many tokens must be pending before all are decoded again

    def push(self, token: int) -> str:
        """Returns the new text. An incomplete character is held back until its last byte arrives."""
        self._pending.append(token)
        # A logit bias can keep thousands of tokens waiting, too many to decode again for each new one.
        if (count := len(self._pending)) > _LONGEST_CONTEXT:
            if count < self._retry_at or not _is_certain(self._decode(self._pending[-_LONGEST_CONTEXT:])):
                return ""
            self._retry_at = count * 9 // 8  # back off: the tail may decode cleanly while the whole does not
        if not _is_certain(text := self.rest()):
            return ""
        self._context, self._pending, self._retry_at = self._pending, [], 0
        return text

    @property
    def inside_character(self) -> bool:
        return self._decode(self._pending[-_LONGEST_CHARACTER:]).endswith(_BROKEN)

    def rest(self) -> str:
        """The text of the pending tokens, even if it ends in an incomplete character."""
        before, whole = self._decode(self._context), self._decode(self._context + self._pending)
        # `before` is not always a prefix of `whole`: a prompt can end inside a character.
        known = os.path.commonprefix([before, whole])  # noqa: RUF071
        if known != before and not before.endswith(_BROKEN) and whole.startswith(_BROKEN, len(known)):
            # Under byte fallback, one invalid byte turns its whole run into U+FFFD, even text already sent.
            return self._decode(self._pending)
        return whole[len(known) :]


def _is_certain(text: str) -> bool:
    return bool(text) and not text.endswith(_BROKEN)


def _last_piece(decode: Callable[[list[int]], str], prompt: list[int]) -> list[int]:
    """The tokens of the prompt's last character, which may be incomplete."""
    for end in range(len(prompt), max(0, len(prompt) - _LONGEST_CHARACTER), -1):
        for start in reversed(range(end)):
            if (text := decode(prompt[start:end])) and _BROKEN not in text:
                return prompt[end:] or prompt[start:]
    return prompt


class StopScanner:
    """Passes text on, but never any part of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""  # could be the start of a stop string
        # For each stop string, where in `held` it could start. Without these, every token would search all
        # of a long held text for every stop string, and stop the event loop for seconds.
        self._starts = [0] * len(stops)
        self.found = ""  # the stop string that has ended the text

    @property
    def stopped(self) -> bool:
        return bool(self.found)

    def push(self, text: str) -> str:
        text, stops = self.held + text, list(zip(self._stops, self._starts, strict=True))
        # Take the stop string that ends first, so that the result does not depend on chunking.
        if found := [(at + len(stop), at) for stop, start in stops if (at := text.find(stop, start)) >= 0]:
            end, start = min(found)
            self.held, self.found = "", text[start:end]
            return text[:start]
        starts = [start_of_partial(text, stop, start) for stop, start in stops]
        safe = min(starts, default=len(text))
        self.held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]


def start_of_partial(text: str, stop: str, start: int = 0) -> int:
    """Where the longest suffix of `text[start:]` that is a prefix of `stop` begins."""
    at = text.find(stop[0], max(start, len(text) - len(stop) + 1))
    if at < 0:
        return len(text)
    return at if stop.startswith(text[at:]) else len(text) - _overlap(text, stop, len(text) - at - 1)


def _overlap(text: str, stop: str, most: int) -> int:
    """The greatest length, up to `most`, of a suffix of `text` that is a prefix of `stop`.

    Trying each length takes a step for every character of a text such as "aaa...". A length of at least
    `half` is right if its first and its last `half` characters both match, and each is one search.
    """
    while most:
        half = (most + 1) // 2
        at = text.find(stop[:half], len(text) - most)
        last = stop.rfind(text[-half:], 0, len(text) - at) if at >= 0 else -1
        if last < 0:
            most = half - 1
        elif (most := last + half) == len(text) - at:
            break
    return most
