"""Answers in OpenAI's shape, whole and in chunks."""

from paceline.v1 import generation_pb2 as pb
from tests.gateway.fake_verifier import STATS, FakeVerifier
from tests.gateway.http_client import CHAT, COMPLETIONS, body_for, events, http_over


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
