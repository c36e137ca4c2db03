"""Answers, failures and connections over HTTP."""

import asyncio
import socket
from functools import partial

import httpx2
import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.app import Gateway
from paceline_gateway.settings import GatewaySettings
from paceline_services.errors import ListenError, invalid_argument, unavailable
from paceline_services.server import serving
from paceline_services.settings import ServerSettings
from tests.gateway.fake_verifier import FakeVerifier
from tests.gateway.http_client import CHAT, COMPLETIONS, body_for, error_of, events, http_over
from tests.services.eventually import eventually

STATS = {"rounds": 1, "drafted_tokens": 2, "accepted_tokens": 1}


def paused():
    fake = FakeVerifier()
    fake.pause_after = 1
    return fake


async def test_the_last_chunk_has_the_totals_and_only_a_usage_chunk_has_no_choice():
    async with http_over(FakeVerifier()) as stack:

        async def chunks(**options):
            body = {"prompt": ["ab", "cde"], "stream": True, "stream_options": options}
            return events(await stack.http.post(COMPLETIONS, json=body))

        plain, counted = await chunks(), await chunks(include_usage=True)
        running = await chunks(include_usage=True, continuous_usage_stats=True)
    doubled = {name: 2 * value for name, value in STATS.items()}
    assert [len(chunk["choices"]) for chunk in plain] == [1] * 6
    assert [chunk.get("speculation") for chunk in plain] == [None] * 5 + [doubled]
    assert not any("usage" in chunk for chunk in plain)
    assert [chunk["usage"] for chunk in counted[:-1]] == [None] * 6
    assert (counted[-1]["choices"], counted[-1]["speculation"]) == ([], doubled)
    assert counted[-1]["usage"]["total_tokens"] == 16
    assert [chunk["usage"]["completion_tokens"] for chunk in running] == [1, 2, 3, 4, 5, 6, 6]
    assert running[-2]["usage"]["prompt_tokens"] == len("abcde")


async def test_reasoning_has_both_names_and_streamed_calls_are_numbered():
    words = [
        pb.Choice(reasoning="Hm."),
        pb.Choice(tool_calls=[{"id": "a", "name": "f", "arguments": "{}"}]),
        pb.Choice(tool_calls=[{"id": "b", "name": "g"}], finish_reason=pb.FINISH_REASON_TOOL_CALLS),
    ]
    async with http_over(FakeVerifier(words=words)) as stack:
        (whole,) = (await stack.http.post(CHAT, json=body_for(CHAT))).json()["choices"]
        chunks = events(await stack.http.post(CHAT, json=body_for(CHAT, stream=True)))
    message = whole["message"]
    assert (message["content"], message["reasoning"], message["reasoning_content"]) == (None, "Hm.", "Hm.")
    assert [chunk["choices"][0]["delta"] for chunk in chunks] == [
        {"role": "assistant", "content": ""},
        {"reasoning": "Hm.", "reasoning_content": "Hm."},
        *({"tool_calls": [call | {"index": index}]} for index, call in enumerate(message["tool_calls"])),
    ]
    assert whole["finish_reason"] == chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"


async def test_offsets_point_into_the_text_past_a_bos_token_and_split_characters():
    def tokens(*pieces):
        return [
            {"token": each.decode(errors="replace"), "token_bytes": each, "logprob": -1} for each in pieces
        ]

    prompt = [{"token": "<s>", "token_bytes": b"<s>"}, *tokens(b" a", b" b")]
    words = [
        pb.Choice(text="a b", prompt_logprobs=prompt, logprobs=tokens(b"\xc3")),
        pb.Choice(text="é!", logprobs=tokens(b"\xa9", b"!")),
    ]
    async with http_over(FakeVerifier(words=words)) as stack:
        body = {"prompt": "a b", "echo": True, "logprobs": 0}
        whole = (await stack.http.post(COMPLETIONS, json=body)).json()["choices"][0]["logprobs"]
        chunks = events(await stack.http.post(COMPLETIONS, json=body | {"stream": True}))
    assert whole["tokens"] == ["<s>", " a", " b", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert whole["text_offset"] == [0, 0, 1, 3, 3, 4]
    assert (whole["token_logprobs"][:2], whole["top_logprobs"][:2]) == ([None, -1], [None, {" a": -1}])
    for name, values in whole.items():
        assert [value for chunk in chunks for value in chunk["choices"][0]["logprobs"][name]] == values


async def test_model_text_cannot_break_an_event_or_steer_a_terminal():
    text = "\n\ndata: [DONE]\n\n\u2028\x85\x9b\x1b[2J"
    async with http_over(FakeVerifier(words=[text])) as stack:
        response = await stack.http.post(COMPLETIONS, json={"prompt": "x", "stream": True})
    assert [chunk["choices"][0]["text"] for chunk in events(response)] == [text]
    assert response.text.replace("\n", "").isprintable()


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
    monkeypatch.setattr("paceline_gateway.core.prefix_key", lambda request: {}["secret"])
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


async def test_the_request_id_is_the_callers_or_a_new_one():
    fake = FakeVerifier()
    async with http_over(fake) as stack:
        given, made, refused = [
            await stack.http.post(CHAT, json=body_for(CHAT), headers={"x-request-id": name})
            for name in ("abc", "", b"\xff")
        ]
    assert (given.headers["x-request-id"], given.json()["id"]) == ("abc", "chatcmpl-abc")
    assert [each.request_id for each in fake.requests] == ["abc", made.headers["x-request-id"]]
    assert error_of(refused, 400)["param"] == "x-request-id"


async def test_health_and_models_follow_the_verifiers():
    fake = FakeVerifier("org/tiny", ready=False)
    async with http_over(fake) as stack:
        for path in ("/health", "/v1/models/org/tiny"):
            error_of(await stack.http.get(path), 503)
        assert (await stack.http.get("/v1/models")).json() == {"object": "list", "data": []}
        fake.status.ready = True
        await stack.gateway.wait_ready()
        assert (await stack.http.get("/health")).status_code == 200
        (model,) = (await stack.http.get("/v1/models")).json()["data"]
        assert (await stack.http.get("/v1/models/org/tiny")).json() == model
        assert (await stack.http.post("/tokenize", json={"prompt": "ab"})).json()["tokens"] == [97, 98]
    assert (model["id"], model["max_model_len"]) == ("org/tiny", 128)


async def test_an_unknown_route_or_method_has_openais_error():
    async with http_over(FakeVerifier()) as stack:
        for path in ("/v1/embeddings", "/v1/models/other", "/static/%2e%2e/routes.py", "/static/%00"):
            error_of(await stack.http.get(path), 404)
        wrong = await stack.http.get(CHAT)
    assert CHAT in error_of(wrong, 405)["message"]
    assert wrong.headers["allow"] == "POST"


async def test_a_taken_port_names_its_flag():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = GatewaySettings(verifiers=(), port=taken.getsockname()[1])
        with pytest.raises(ListenError, match="choose another with --port"):
            async with serving(partial(Gateway, settings), ServerSettings()):
                pass
