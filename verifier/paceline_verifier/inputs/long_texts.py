"""Bounds on the memory that tokenizing takes: about 120 bytes for a byte of text, and 300 for a token."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from paceline_services.errors import CONTEXT_LENGTH_EXCEEDED, invalid_argument

T = TypeVar("T")

SHORT_BYTES = 1 << 17
_SLICE_CHARACTERS = SHORT_BYTES // 4  # so that a slice has at most SHORT_BYTES
# docs/api.md lists these limits. The last two grow with a very long context.
_UNCOUNTED_BYTES = 1 << 20
_MAX_TOKENS = 1 << 19
_MAX_BYTES, _BYTES_PER_TOKEN = 1 << 22, 8

# One thread rather than a lock: malloc keeps freed memory per thread, so each thread would keep its peak.
_long_work = ThreadPoolExecutor(1, "long-text")


def run_by_size(size: int, work: Callable[[], T]) -> T:
    """Runs small work in the calling thread. Large work runs one job at a time, to bound memory."""
    return work() if size <= SHORT_BYTES else _long_work.submit(work).result()


def slices(text: str) -> Iterator[str]:
    return (text[at : at + _SLICE_CHARACTERS] for at in range(0, len(text), _SLICE_CHARACTERS))


@dataclass(frozen=True)
class TextLimit:
    """How long a request's text may be. The checks raise RequestError."""

    field: str
    max_characters: int
    context: int  # in tokens, at least
    count_tokens: Callable[[str], int]

    @property
    def _max_bytes(self) -> int:
        return max(_MAX_BYTES, _BYTES_PER_TOKEN * self.context)

    def check_unrendered(self, size: int) -> None:
        """A chat gets twice the limit of its rendered text, as templates may drop earlier reasoning."""
        self._check_bytes(size, 2 * self._max_bytes)

    def check_characters(self, text: str) -> None:
        if len(text) > self.max_characters:
            most = f"no more than {self.max_characters:,} can fit the context"
            raise invalid_argument(
                self.field, f"has {len(text):,} characters; {most}", CONTEXT_LENGTH_EXCEEDED
            )

    def check(self, text: str) -> None:
        self.check_characters(text)
        self._check_bytes(size := len(text.encode()), self._max_bytes)
        if size <= _UNCOUNTED_BYTES:
            return
        count, most = 0, max(_MAX_TOKENS, self.context * 9 // 8)  # cuts between slices add tokens
        for part in slices(text):
            if (count := count + self.count_tokens(part)) > most:
                problem = f"has more than {most:,} tokens, and cannot fit the context"
                raise invalid_argument(self.field, problem, CONTEXT_LENGTH_EXCEEDED)

    def _check_bytes(self, size: int, most: int) -> None:
        if size > most:
            raise invalid_argument(self.field, f"must have at most {most:,} bytes, got {size:,}")
