"""The HTTP port, from its opening to the drain."""

import asyncio
import socket
from functools import partial

import httpx2
import pytest

from paceline_gateway.app import Gateway
from paceline_gateway.settings import GatewaySettings
from paceline_services.errors import ListenError
from paceline_services.serving.server import serving
from paceline_services.settings import ServerSettings
from tests.gateway.fake_verifier import STATS, paused
from tests.gateway.http_client import COMPLETIONS, error_of, events, http_over
from tests.services.eventually import eventually


async def test_a_taken_port_names_its_flag():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = GatewaySettings(verifiers=(), port=taken.getsockname()[1])
        with pytest.raises(ListenError, match="choose another with --port"):
            async with serving(partial(Gateway, settings), ServerSettings()):
                pass


@pytest.mark.parametrize("stream", [False, True])
async def test_the_drain_lets_an_answer_finish_and_refuses_new_ones(stream):
    fake = paused()
    async with http_over(fake) as stack:
        call = asyncio.create_task(stack.http.post(COMPLETIONS, json={"prompt": "x", "stream": stream}))
        await eventually(lambda: fake.open_calls == 1)
        stopping = asyncio.create_task(stack.stop())
        error_of(await stack.http.get("/health"), 503)
        refusal = error_of(await stack.http.post(COMPLETIONS, json={"prompt": "x"}), 503)
        fake.resume.set()
        await stopping
        response = await call
    assert "shutting down" in refusal["message"]
    assert (events(response)[-1] if stream else response.json())["speculation"] == STATS


async def test_an_answer_that_outlasts_the_drain_is_cut_and_does_not_look_complete():
    fake = paused()
    async with http_over(fake, drain_timeout=0) as stack:
        call = asyncio.create_task(stack.http.post(COMPLETIONS, json={"prompt": "x", "stream": True}))
        await eventually(lambda: fake.open_calls == 1)
        await stack.stop()
        with pytest.raises(httpx2.TransportError):
            await call
        await eventually(lambda: fake.open_calls == 0)
