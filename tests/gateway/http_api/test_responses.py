"""Failures before and during an answer, and clients that leave."""

import asyncio
from functools import partial

import pytest

from paceline_services.errors import invalid_argument, unavailable
from tests.gateway.fake_verifier import FakeVerifier, paused
from tests.gateway.http_client import CHAT, COMPLETIONS, body_for, error_of, events, http_over
from tests.services.eventually import eventually


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failure_before_the_first_chunk_has_its_status(stream):
    fake = FakeVerifier(error=invalid_argument("chat", "is longer than sampling.max_tokens allows"))
    async with http_over(fake) as stack:
        body = body_for(CHAT, stream=stream, max_completion_tokens=1)
        refused = error_of(await stack.http.post(CHAT, json=body), 400)
        unknown = error_of(await stack.http.post(CHAT, json=body | {"model": "other"}), 404)
        fake.error = unavailable("going")
        busy = await stack.http.post(CHAT, json=body)
    assert refused["message"] == "messages is longer than max_completion_tokens allows"
    assert (refused["param"], unknown["param"], unknown["code"]) == ("messages", "model", "model_not_found")
    assert (error_of(busy, 503)["type"], busy.headers["retry-after"]) == ("server_error", "1")


async def test_a_loss_mid_answer_restarts_a_whole_answer_and_is_an_event_in_a_stream():
    failing = FakeVerifier(error=unavailable("going"), fail_after=1)
    async with http_over(failing, FakeVerifier(running_requests=9)) as stack:
        whole = await stack.http.post(COMPLETIONS, json={"prompt": "x"})
        first, last = events(await stack.http.post(COMPLETIONS, json={"prompt": "x", "stream": True}))
    assert whole.json()["choices"][0]["text"] == "one two three"
    assert first["choices"][0]["text"] == "one"
    assert "lost mid-answer" in last["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_fault_of_the_gateway_is_logged_and_not_shown(stream, monkeypatch, caplog):
    monkeypatch.setattr("paceline_gateway.service.prefix_key", lambda request: {}["secret"])
    async with http_over(FakeVerifier()) as stack:
        error = error_of(await stack.http.post(CHAT, json=body_for(CHAT, stream=stream)), 500)
    assert "secret" in caplog.text
    assert "secret" not in error["message"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_every_prompt_without_another_token(stream, caplog):
    fake = paused()
    async with http_over(fake) as stack:
        call = asyncio.create_task(
            stack.http.post(COMPLETIONS, json={"prompt": ["a", "b"], "stream": stream})
        )
        await eventually(lambda: fake.open_calls == 2)
        call.cancel()
        await eventually(lambda: fake.open_calls == 0)
        labels = {"method": COMPLETIONS, "model_name": "tiny", "team": "", "code": "CANCELLED"}
        assert stack.gateway.registry.get_sample_value("paceline_gateway_requests_total", labels) == 2
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_a_client_that_leaves_halfway_through_its_body_is_no_error(caplog):
    async with http_over(FakeVerifier()) as stack:
        _, writer = await asyncio.open_connection("127.0.0.1", stack.gateway.service.http_port)
        writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{")
        writer.close()
        count = partial(stack.gateway.registry.get_sample_value, "paceline_gateway_http_responses_total")
        await eventually(lambda: count({"status": "400"}) == 1)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
