"""What every HTTP request passes through: its id, the headers of its response, and the count."""

import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline_gateway.core import REQUEST_ID_KEY, Core, request_id
from paceline_gateway.http_api import routes
from paceline_gateway.http_api.errors import ApiError, in_openai_terms
from paceline_gateway.http_api.parsing import BodyReader
from paceline_gateway.metrics import GatewayMetrics

_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
]


class HttpApi:
    """An ASGI application."""

    def __init__(self, core: Core, metrics: GatewayMetrics) -> None:
        self._core = core
        self._metrics = metrics
        self._reader = BodyReader()
        self._started = int(time.time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = routes.app
        try:
            with in_openai_terms():
                name = request_id(Headers(scope=scope).get(REQUEST_ID_KEY))
        except ApiError as error:
            app, name = error.response(), request_id()
        context = routes.Context(core=self._core, reader=self._reader, started=self._started, request_id=name)
        scope["state"] = {"context": context}

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.http_responses.labels(message["status"]).inc()
                message["headers"] = [
                    *message["headers"],
                    (REQUEST_ID_KEY.encode(), name.encode()),
                    *_HEADERS,
                ]
            await send(message)

        await app(scope, receive, send_with_headers)
