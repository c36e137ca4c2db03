"""Streamed answers. Iteration uses a generator that cancels the call on exit, so `break` cancels it too."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

from paceline._errors import PacelineError, translating_errors
from paceline._responses import Response, read_response


class Stream:
    """The parts of an answer, for one `for` loop. Leaving the loop or a `with` block stops the generation."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._closed = False

    def __iter__(self) -> Iterator[Response]:
        try:
            with translating_errors():
                for message in self._call:
                    yield read_response(message)
        except PacelineError:
            if not self._closed:
                raise
        finally:
            self.close()

    def close(self) -> None:
        """Stop the generation. A loop over the stream ends, in any thread."""
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream:
    """`Stream`, for `async for` and `async with`."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._closed = False

    async def __aiter__(self) -> AsyncIterator[Response]:
        try:
            with translating_errors():
                async for message in self._call:
                    yield read_response(message)
        except PacelineError:
            if not self._closed:
                raise
        finally:
            await self.close()

    async def close(self) -> None:
        """Stop the generation. A loop over the stream ends, in any task."""
        self._closed = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
