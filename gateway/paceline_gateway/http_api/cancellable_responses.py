"""HTTP responses that generate their content as they are sent, and cancel that if the client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paceline_gateway.http_api.encoded import Document
from paceline_gateway.http_api.errors import ApiError, as_api_error
from paceline_gateway.http_api.shapes import JsonResponse, to_json

# x-accel-buffering stops nginx from buffering the chunks.
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]
_KEEP_ALIVE_SECONDS = 30.0  # proxies often close a connection that is silent for 60


class _CancelledOnDisconnect(Response):
    """Runs `_work` until it ends or the client disconnects. The request's body must already be read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        working = asyncio.create_task(self._work(scope, receive, send))
        tasks = [working, asyncio.create_task(wait_for_disconnect())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not working.cancelled():
            working.result()

    async def _work(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeResponse(_CancelledOnDisconnect):
    def __init__(self, produce: Callable[[], Awaitable[object]]) -> None:
        super().__init__()
        self._produce = produce

    async def _work(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await self._produce()
            response = answer if isinstance(answer, Document) else JsonResponse(answer)
        except Exception as error:
            response = as_api_error(error).response(scope)
        if isinstance(response, Document):
            size = str(sum(map(len, response.pieces))).encode()
            headers = [(b"content-length", size), (b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await _send_document(send, response, more_body=False)
        else:
            await response(scope, receive, send)


class EventStream(_CancelledOnDisconnect):
    """Server-sent events. Headers go out with the first bytes, so an earlier failure gets its own status."""

    def __init__(
        self,
        produce: Callable[[Callable[[Any], Awaitable[None]]], Awaitable[None]],
        named_failure: Callable[[ApiError], object] | None = None,
    ) -> None:
        """With `named_failure`, which makes a failure's event, each event is named by its "type", and no
        [DONE] follows the last. Such a stream also gets comments, so that it outlasts a long prefill."""
        super().__init__()
        self._produce = produce
        self._named_failure = named_failure

    async def _work(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False
        write_lock = asyncio.Lock()  # the prompts of a list share the stream

        async def write(data: bytes, document: Document | None = None) -> None:
            nonlocal begun
            async with write_lock:
                if not begun:
                    begun = True
                    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                await send({"type": "http.response.body", "body": data, "more_body": True})
                if document:
                    await _send_document(send, document, more_body=True, end=b"\n\n")

        async def emit(event: Any) -> None:
            if isinstance(event, Document):
                # Another prompt's failure cancels the caller, and must not cut this event short.
                await asyncio.shield(writes.create_task(write(b"data: ", event)))
            else:
                name = f"event: {event['type']}\n" if self._named_failure else ""
                await write(f"{name}data: {to_json(event)}\n\n".encode())

        async def keep_alive() -> None:
            while self._named_failure:
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                await write(b": keep-alive\n\n")

        async with asyncio.TaskGroup() as writes:
            comments = writes.create_task(keep_alive())
            try:
                await self._produce(emit)
                failure = None
            except Exception as error:
                failure = as_api_error(error)
            comments.cancel()
        if failure and not begun:
            await failure.response(scope)(scope, receive, send)
            return
        if failure:
            await emit((self._named_failure or ApiError.body)(failure))
        await send(
            {"type": "http.response.body", "body": b"" if self._named_failure else b"data: [DONE]\n\n"}
        )


async def _send_document(send: Send, document: Document, *, more_body: bool, end: bytes = b"") -> None:
    batches = document.batches()
    batch = next(batches)
    for following in batches:
        await send({"type": "http.response.body", "body": batch, "more_body": True})
        await asyncio.sleep(0)  # let other tasks run: `send` yields only if the client is slow
        batch = following
    await send({"type": "http.response.body", "body": batch + end, "more_body": more_body})
