"""Plain HTTP to a gateway in front of fake verifiers."""

import json
import ssl
from contextlib import asynccontextmanager

import httpx2

from tests.gateway.fake_verifier import gateway_over

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = {"prompt": "hello", "messages": [{"role": "user", "content": "hello"}]}


def client_for(url):
    # An empty TLS context: loading the certificates takes longer than a test.
    return httpx2.AsyncClient(
        base_url=url, timeout=30, trust_env=False, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    )


@asynccontextmanager
async def http_over(*fakes, **settings):
    """`gateway_over`, with an `http` client."""
    async with gateway_over(*fakes, **settings) as stack, client_for(stack.url) as stack.http:
        yield stack


def body_for(route, **fields):
    field = "messages" if route == CHAT else "prompt"
    return {field: HELLO[field]} | fields


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *lines, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert response.headers["x-request-id"]
    return error
