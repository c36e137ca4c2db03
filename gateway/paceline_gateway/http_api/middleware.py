"""Wraps every HTTP route: request id, authentication, admission, response headers and metrics."""

import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline_gateway.access.admission import ANYONE, Admission, SlowReader, TimedWrite
from paceline_gateway.call import REQUEST_ID_KEY, Call, request_id
from paceline_gateway.http_api import routes
from paceline_gateway.http_api.body.parsing import BodyReader
from paceline_gateway.http_api.connection_state import ConnectionTracker
from paceline_gateway.http_api.errors import ANTHROPIC_ROUTES, ApiError, in_openai_terms
from paceline_gateway.metrics import GatewayMetrics
from paceline_gateway.service import GatewayService
from paceline_services.telemetry.tracing import TRACEPARENT_KEY

_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
]
# Everything else needs a key. The pages ask for one when the API refuses them.
_PUBLIC = ("/health", "/", "/docs", "/openapi.json")
_PUBLIC_FOLDER = "/static/"
# These count as open requests, from before their body is read until they end.
_ADMITTED_ROUTES = (
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/tokenize",
    "/detokenize",
)
_PIECE_BYTES = 64 * 1024


class HttpApi:
    """An ASGI application."""

    def __init__(
        self,
        service: GatewayService,
        admission: Admission,
        metrics: GatewayMetrics,
        allowed_origins: Sequence[str] = (),
    ) -> None:
        self._origins = allowed_origins
        self._service = service
        self._admission = admission
        self._metrics = metrics
        self._reader = BodyReader()
        self._started = int(time.time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, tracker = request_id(), ConnectionTracker(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.http_responses.labels(message["status"]).inc()
                keys = [REQUEST_ID_KEY, *["request-id"] * scope["path"].startswith(ANTHROPIC_ROUTES)]
                ids = [(key.encode(), name.encode()) for key in keys]
                message["headers"] = [*message["headers"], *ids, *_HEADERS]
            await tracker.send(message)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            nonlocal name
            try:
                with in_openai_terms():
                    name = request_id(Headers(scope=scope).get(REQUEST_ID_KEY) or name)
                    with suppress(SlowReader):  # the client is not reading, so send it no error
                        await self._serve(name, scope, tracker, receive, send)
            except ApiError as error:
                await error.response(scope)(scope, receive, send)

        try:
            await self._with_cors(respond)(scope, receive, send_with_headers)
        finally:
            tracker.end()

    def _with_cors(self, app: ASGIApp) -> ASGIApp:
        """Outside authentication: a browser's preflight has no key, and a page must be able to read a 401."""
        if not self._origins:
            return app
        exposed = [REQUEST_ID_KEY, "request-id", "retry-after"]
        return CORSMiddleware(app, self._origins, ["GET", "POST"], ["*"], expose_headers=exposed)

    async def _serve(
        self, name: str, scope: Scope, tracker: ConnectionTracker, receive: Receive, send: Send
    ) -> None:
        path, headers = scope["path"], Headers(scope=scope)
        method = path if path in _ADMITTED_ROUTES else "other"
        public = path in _PUBLIC or path.startswith(_PUBLIC_FOLDER)
        key = ANYONE if public else self._admission.identify(method, _authorization(headers))
        async with AsyncExitStack() as held:
            call = Call(
                method=method,
                request_id=name,
                key=key,
                traceparent=headers.get(TRACEPARENT_KEY, ""),
                charge_answer=held.enter_context(self._admission.answers.account(key.tenant)),
            )
            context = routes.Context(
                service=self._service,
                reader=self._reader,
                started=self._started,
                call=call,
                charge_body=held.enter_context(self._admission.bodies.account(key.tenant)),
                charge_copies=held.enter_context(self._admission.bodies.account(key.tenant)),
            )
            scope["state"] = {"context": context}
            if path in _ADMITTED_ROUTES:
                with tracker.queued():
                    timed_write = await held.enter_async_context(self._admission.admit(method, key))
                await routes.app(scope, tracker.receive, partial(_send_in_pieces, send, timed_write))
            else:
                await routes.app(scope, receive, send)


def _authorization(headers: Headers) -> str:
    """Anthropic's clients send their key in x-api-key."""
    return headers.get("authorization") or (f"Bearer {key}" if (key := headers.get("x-api-key")) else "")


async def _send_in_pieces(send: Send, timed_write: TimedWrite, message: Message) -> None:
    """Splits large writes: uvicorn would buffer one whole and return, evading the timeout and budgets."""
    body, start = message.get("body", b""), 0
    while len(body) - start > _PIECE_BYTES:
        await timed_write(send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True}))
        start += _PIECE_BYTES
    await timed_write(send({**message, "body": body[start:]} if start else message))
