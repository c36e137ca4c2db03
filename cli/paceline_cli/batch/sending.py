"""Sends a batch's lines to a gateway, and writes each answer as it comes."""

import asyncio
import ssl
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click
import httpx2

from paceline_cli.batch.files import Line, Output
from paceline_cli.failures import Failure

_PATIENCE = 300.0  # seconds without any answer, while the gateway is full or has no verifier
_REFUSAL = 10.0  # seconds
_PROXY_FAILURES = 413, 504  # that may be due to one long or slow line
_REPORT_SECONDS = 0.2, 10.0  # on a terminal, and in a log


class Progress:
    def __init__(self, total: int, earlier: int) -> None:
        self._total, self._earlier = total, earlier
        self.answered = self.failed = 0
        self.sent_at: dict[str, float] = {}  # of the requests that await a reply
        self.changed_at, self._reported_at = time.monotonic(), 0.0

    @property
    def complete(self) -> bool:
        return self._earlier + self.answered + self.failed == self._total

    @property
    def stalled(self) -> bool:
        """Nothing has finished for long, and nothing is running: a refusal comes at once."""
        now = time.monotonic()
        return now - self.changed_at > _PATIENCE and all(now - at < _REFUSAL for at in self.sent_at.values())

    def __str__(self) -> str:
        earlier = f" ({self._earlier} by an earlier run)" if self._earlier else ""
        return f"{self._earlier + self.answered} of {self._total} answered{earlier}, {self.failed} failed"

    def count(self, *, failed: bool) -> None:
        self.answered, self.failed = self.answered + (not failed), self.failed + failed
        self.changed_at, terminal = time.monotonic(), sys.stderr.isatty()
        if self.changed_at - self._reported_at > _REPORT_SECONDS[not terminal]:
            self._reported_at = self.changed_at
            click.echo(f"{self}\r" if terminal else self, err=True, nl=not terminal)


def is_url(text: str) -> bool:
    try:
        url = httpx2.URL(text)
    except httpx2.InvalidURL:
        return False
    return url.scheme in ("http", "https") and bool(url.host) and 0 < (url.port or 80) < 1 << 16


def connect(url: str, api_key: str | None, trusted_certificates: str | None) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1"),
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        verify=ssl.create_default_context(cadata=trusted_certificates),
        timeout=httpx2.Timeout(None, connect=30),
        limits=httpx2.Limits(max_connections=None),  # send_all bounds them
        trust_env=False,
    )


async def until_healthy(client: httpx2.AsyncClient) -> None:
    while True:
        with suppress(httpx2.TransportError):
            if (await client.get("/health")).is_success:
                return
        await asyncio.sleep(0.25)


async def send_all(
    client: httpx2.AsyncClient, lines: Sequence[Line], output: Output, progress: Progress, concurrency: int
) -> None:
    """Raises Failure if the gateway cannot be used at all. The lines that are left then get no record."""
    waiting, progress.changed_at = iter(lines), time.monotonic()

    async def work() -> None:
        for line in waiting:
            record = await _record(client, line, progress)
            output.write(record)
            progress.count(failed=bool(record["error"]))

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, len(lines))):
                workers.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _record(client: httpx2.AsyncClient, line: Line, progress: Progress) -> dict[str, Any]:
    if line.problem:
        return line.record(None, {"code": "invalid_request", "message": line.problem})
    while True:
        progress.sent_at[line.id] = time.monotonic()
        try:
            reply = await client.post(
                line.url, content=line.body, headers={"content-type": "application/json"}
            )
            body = reply.json()
            error = None if reply.status_code == 200 else body["error"]
        except httpx2.TransportError as failure:
            raise Failure(f"cannot reach {client.base_url}: {failure or type(failure).__name__}") from failure
        except (ValueError, KeyError, TypeError):
            message = f"a proxy answered {reply.status_code} {reply.reason_phrase}"
            if reply.status_code in _PROXY_FAILURES:
                del progress.sent_at[line.id]
                return line.record(None, {"code": "proxy_error", "message": message})
            if reply.status_code in (502, 503):
                raise Failure(f"cannot reach the gateway behind {client.base_url}: {message}") from None
            raise Failure(f"the server at {client.base_url} is not a Paceline gateway's HTTP port") from None
        del progress.sent_at[line.id]
        if reply.status_code == 401:
            raise Failure("the gateway needs a valid key: give --api-key, or set PACELINE_API_KEY")
        if not (error and reply.status_code in (429, 503)):
            break
        if progress.stalled:
            raise Failure(f"the gateway has refused every request for {_PATIENCE:g} s: {error['message']}")
        await asyncio.sleep(1)
    response = {
        "status_code": reply.status_code,
        "request_id": reply.headers.get("x-request-id"),
        "body": body,
    }
    return line.record(
        response, error and {"code": error.get("code") or error["type"], "message": error["message"]}
    )
