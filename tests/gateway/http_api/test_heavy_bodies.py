"""Bodies that would hold the event loop or take much memory: refused unparsed, or parsed elsewhere."""

import asyncio
import json
import os
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.access import byte_budget
from paceline_gateway.http_api import routes
from paceline_gateway.http_api.body import parsing
from paceline_gateway.http_api.body.json_counter import JsonCounter
from tests.gateway.fake_verifier import FakeVerifier, paused
from tests.gateway.http_client import CHAT, COMPLETIONS, body_for, error_of, events, http_over
from tests.services.eventually import eventually

TEXTS = st.text('"\\,[]{}: aé\n', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner)
)


def counts(value):
    """Containers, strings and commas."""
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str)), 0
    members = [*value, *value.values()] if isinstance(value, dict) else value
    return tuple(map(sum, zip((1, 0, max(0, len(value) - 1)), *map(counts, members), strict=True)))


@settings(derandomize=True, deadline=None, database=None)
@given(VALUES, st.integers(1, 40), st.booleans())
def test_the_counter_counts_what_a_parser_finds_wherever_the_chunks_end(value, step, escaped):
    content, counter = json.dumps(value, ensure_ascii=escaped).encode(), JsonCounter()
    for start in range(0, len(content), step):
        counter.add(content[start : start + step])
    assert (counter.containers, counter.strings, counter.commas) == counts(value)


@pytest.fixture
def no_parsing_here(monkeypatch):
    """Makes any parse in this process fail with a 500. The worker process is not affected."""
    monkeypatch.setattr(parsing, "from_json", None)


def repeated(item, times):
    return "[" + ",".join([item] * times) + "]"


FLOODS = {
    "messages": lambda: '{"messages":' + repeated('{"role":"user"}', 1_000_000) + "}",
    "parts": lambda: '{"messages":[{"role":"user","content":' + repeated("{}", 1_000_000) + "}]}",
    "metadata": lambda: '{"metadata":' + repeated("[]", 1_000_000) + "}",
    "unknown fields": lambda: "{" + ",".join(f'"{number}":0' for number in range(2_000_000)) + "}",
    "numbers": lambda: '{"metadata":' + repeated("0", 7_000_000) + "}",
    "stops": lambda: '{"stop":' + repeated('""', 2_000_000) + "}",
}


@pytest.mark.parametrize("flood", FLOODS)
async def test_millions_of_items_are_refused_before_they_are_parsed(flood, no_parsing_here, monkeypatch):
    monkeypatch.setattr(parsing, "to_process", None)
    async with http_over(FakeVerifier()) as stack:
        error = error_of(await stack.http.post(CHAT, content=FLOODS[flood]()), 400)
    assert error["message"].startswith("the body must hold at most")


async def test_heavy_bodies_are_parsed_in_another_process_to_the_same_effect(no_parsing_here, caplog):
    fake = FakeVerifier()
    text = '{"a": [1, "\\"]},' * 300_000
    ids = [list(range(start, start + 40_000)) for start in range(3)]
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    history = [
        {"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [call]}
    ] * 16384
    async with http_over(fake) as stack:
        options = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        first, *_, last = events(
            await stack.http.post(COMPLETIONS, json={"prompt": text, "odd": 1, **options})
        )
        assert (first["choices"][0]["token_ids"], last["usage"]["completion_tokens"]) == ([0], 3)
        assert fake.requests.pop().request.prompt == text
        assert "unknown request field 'odd'" in caplog.text

        assert len((await stack.http.post(COMPLETIONS, json={"prompt": ids})).json()["choices"]) == 3
        assert sorted(list(each.request.tokens.ids) for each in fake.requests) == ids

        assert (await stack.http.post(CHAT, json={"messages": history})).status_code == 200
        message = pb.ChatMessage(role="assistant", content="a", tool_calls=[{"id": "c", **call["function"]}])
        assert list(fake.requests[-1].request.chat.messages) == [message] * 16384

        padded = {"prompt": "ab", "metadata": [0] * 100_000}
        assert (await stack.http.post("/tokenize", json=padded)).json()["count"] == 2

        error = error_of(await stack.http.post(COMPLETIONS, json=padded | {"suffix": "x"}), 400)
        assert (error["param"], error["code"]) == ("suffix", "unsupported_parameter")


def kill_this_process(body):
    os.kill(os.getpid(), signal.SIGKILL)


async def test_a_killed_parser_gives_a_503_and_the_next_body_gets_another(
    no_parsing_here, monkeypatch, caplog
):
    padded = {"prompt": "ab", "metadata": [0] * 100_000}
    monkeypatch.setattr(routes, "for_answering", kill_this_process)
    async with http_over(FakeVerifier()) as stack:
        response = await stack.http.post(COMPLETIONS, json=padded)
        assert (await stack.http.post("/tokenize", json=padded)).json()["count"] == 2
    assert "parses large bodies has ended" in error_of(response, 503)["message"]
    assert response.headers["retry-after"] == "1"
    assert "Traceback" not in caplog.text


async def test_options_with_many_items_are_not_copied_for_many_prompts():
    async with http_over(FakeVerifier()) as stack:
        body = {"prompt": ["a"] * 2048, "stop_token_ids": [1] * 513}
        error = error_of(await stack.http.post(COMPLETIONS, json=body), 400)
    assert error["param"] == "prompt"
    assert "at most 1,048,576" in error["message"]


async def test_only_the_running_prompts_of_a_list_have_a_task_and_their_options_are_charged(monkeypatch):
    monkeypatch.setattr(byte_budget, "_UNCHARGED_BYTES", 1000)
    monkeypatch.setattr(byte_budget, "TENANT_REQUEST_BYTES", 100_000)
    fake, body = paused(), {"prompt": ["a"] * 2048, "guided_regex": "a" * 1000}
    async with http_over(fake) as stack:
        first = asyncio.create_task(stack.http.post(COMPLETIONS, json=body))
        await eventually(lambda: fake.open_calls == 64)
        assert len(asyncio.all_tasks()) < 1024
        assert "open requests" in error_of(await stack.http.post(COMPLETIONS, json=body), 429)["message"]
        first.cancel()
        await eventually(lambda: fake.open_calls == 0)
    assert {each.request.structured_output.regex for each in fake.requests} == {"a" * 1000}


async def test_a_teams_open_bodies_share_a_budget_that_no_other_team_feels(monkeypatch, tmp_path):
    monkeypatch.setattr(byte_budget, "_UNCHARGED_BYTES", 1000)
    monkeypatch.setattr(byte_budget, "TENANT_REQUEST_BYTES", 5000)
    (keys := tmp_path / "keys").write_text("first-key team=a\nsecond-key team=b\n")
    fake = paused()
    async with http_over(fake, api_key_file=keys) as stack:

        def post(key, size):
            body, headers = body_for(COMPLETIONS, prompt="a" * size), {"authorization": f"Bearer {key}"}
            return asyncio.create_task(stack.http.post(COMPLETIONS, json=body, headers=headers))

        admitted = [post("first-key", 5000)]
        await eventually(lambda: fake.open_calls == 1)
        refused = await post("first-key", 5000)
        assert error_of(refused, 429)["code"] == "rate_limit_exceeded"
        assert refused.headers["retry-after"] == "1"
        admitted += [post("first-key", 500), post("second-key", 5000)]
        await eventually(lambda: fake.open_calls == 3)
        fake.resume.set()
        assert [each.status_code for each in await asyncio.gather(*admitted)] == [200] * 3
        assert (await post("first-key", 5000)).status_code == 200
