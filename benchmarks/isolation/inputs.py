"""The harmful inputs. They are made one at a time, because some are large."""

import json
from collections.abc import Iterator
from typing import Any

from benchmarks.isolation.senders import LIMITED_KEY, Send, at_once, generate, idle, post
from paceline.v1 import generation_pb2 as pb
from tests.tiny import byte_tokenizer

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_RESPONSES, _MESSAGES = "/v1/responses", "/v1/messages"
_USER = {"role": "user", "content": "one"}
_PROMPT = [index % 250 for index in range(4000)]
_ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def inputs() -> Iterator[tuple[str, Send]]:
    yield "Nothing", idle(0)
    yield from _grammars()
    yield from _written_grammars()
    yield from _tools()
    yield from _products()
    yield from _large_requests()
    yield from _large_agent_requests()
    yield from _crowding()


def _complete(seconds: float = 120, **fields: Any) -> Send:
    return post(_COMPLETIONS, {"prompt": "one"} | fields, seconds=seconds)


def _grammars() -> Iterator[tuple[str, Send]]:
    links = {f"d{at}": {"type": "array", "items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(1500)}
    deep = {"$ref": "#/$defs/d0", "$defs": links | {"d1500": {"type": "integer"}}}
    yield "A schema of 1,500 linked definitions", _complete(guided_json=deep)
    endless = (_complete(guided_regex="a?" * 50_000 + end) for end in "bc")
    yield "Two regexes of 50,000 `a?`, and a `choice`", at_once(*endless, _complete(guided_choice=["yes"]))
    for count in (500, 8000):
        wide = {"type": "object", "properties": {f"p{at}": {"type": "boolean"} for at in range(count)}}
        yield f"A schema of {count:,} optional properties", _complete(guided_json=wide, max_tokens=50)
    slow = _complete(10, guided_regex="a{100000}", n=128, max_tokens=1000)
    yield "A regex with slow masks, `n` 128", slow
    greedy = (_complete(10, guided_regex=f"b(a{{{900 + each}}}){{900}}", n=4) for each in range(16))
    yield "16 regexes with masks that take memory", at_once(*greedy)
    large = (
        _complete(15, guided_regex="a?" * (6000 + each) + "[b-z]{8000}", max_tokens=8000)
        for each in range(24)
    )
    yield "24 regexes that are large once compiled", at_once(*large)
    yield "12 lists of 200,000 choices", at_once(*[_complete(guided_choice=["a"] * 200_000)] * 12)


def _written_grammars() -> Iterator[tuple[str, Send]]:
    links = "\n".join(f'r{at} ::= "[" r{at + 1} "]"' for at in range(15_000))
    yield "GBNF of 15,000 linked rules", _complete(grammar=f'root ::= r0\n{links}\nr15000 ::= "a"')
    nested = "(" * 200_000 + '"a"' + ")" * 200_000
    yield "GBNF nested 200,000 deep", _complete(grammar=f"root ::= {nested}")
    yield "Lark nested 200,000 deep", _complete(grammar=f"start: {nested}")
    yield "GBNF that repeats 1,000,000,000 times", _complete(grammar='root ::= (("a"{1000}){1000}){1000}')
    doubling = "\n".join(f"T{at}: T{at + 1} T{at + 1}" for at in range(60))
    yield "Lark terminals that double 60 times", _complete(grammar=f'start: T0\n{doubling}\nT60: "a" | "b"')
    ambiguous = _complete(
        10, grammar='start: s\ns: s s s | s s | "a"', n=16, min_tokens=8000, max_tokens=8000
    )
    yield "An ambiguous grammar, `n` 16", ambiguous
    escaped = [f"{at:04}" + "\x01" * 124 for at in range(4096)]
    yield "524,288 characters of choices that need escapes", _complete(guided_choice=escaped)


def _tools() -> Iterator[tuple[str, Send]]:
    def required(*schemas: dict[str, Any]) -> Send:
        tools = [{"name": f"f{at}", "input_schema": each, "strict": True} for at, each in enumerate(schemas)]
        body = {"messages": [_USER], "tools": tools, "tool_choice": {"type": "any"}, "max_tokens": 50}
        return post(_MESSAGES, body)

    def record(**properties: Any) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": list(properties)}

    yield "30 strict tools", required(*[record(a={"type": "string"})] * 30)
    yield "20,000 strict tools", required(*[record(a={"type": "string"})] * 20_000)
    twice = {f"d{at}": record(**{key: {"$ref": f"#/$defs/d{at + 1}"} for key in "ab"}) for at in range(30)}
    doubling = record(a={"$ref": "#/$defs/d0"}) | {"$defs": twice | {"d30": {"type": "integer"}}}
    yield "A tool whose references double 30 times", required(doubling)


def _products() -> Iterator[tuple[str, Send]]:
    scoring = {"echo": True, "logprobs": 20, "max_tokens": 1}
    yield "`echo`, `logprobs` 20, `n` 128, 4,000 tokens", _complete(prompt=_PROMPT, n=128, **scoring)
    sampling = pb.SamplingOptions(echo=True, prompt_logprobs=20, max_tokens=1, n=128)
    message = pb.GenerateRequest(tokens=pb.TokenIds(ids=_PROMPT), sampling=sampling)
    yield "The same over gRPC", generate(message.SerializeToString())
    yield "3,100 tokens, just within the bound", _complete(prompt=_PROMPT[:3100], n=128, **scoring)
    del message.tokens.ids[1100:]
    yield "1,100 tokens over gRPC, just within its bound", generate(message.SerializeToString())
    yield "Eight of those at once", at_once(*[generate(message.SerializeToString())] * 8)
    written = {"logprobs": 20, "n": 128, "max_tokens": 400, "ignore_eos": True}
    yield "`logprobs` 20 for 128 choices of 400 tokens", _complete(**written)
    batch = _complete(prompt=[_PROMPT] * 64, echo=True, logprobs=1, max_tokens=1)
    yield "64 prompts of 4,000 tokens, scored as lm-eval does", batch
    prediction = {"type": "content", "content": "one two " * 73_625}
    yield "A `prediction` of 589 kB, `n` 128", _complete(prediction=prediction, n=128)
    stray = {str(byte_tokenizer().encode("é")[1]): 100}
    yield "128 choices that repeat half a character", _complete(15, logit_bias=stray, n=128, **_ENDLESS)
    biases = dict.fromkeys(map(str, range(250)), 0.1)
    stops = [f"{at:04}" * 8 for at in range(256)]
    yield "256 stop strings, 250 biases, `n` 128", _complete(stop=stops, logit_bias=biases, n=128)


def _large_requests() -> Iterator[tuple[str, Send]]:
    yield "1,000,000 messages", post(_CHAT, {"messages": [{"role": "user"}] * 1_000_000})
    parts = [{"type": "text", "text": ""}] * 1_000_000
    yield "1,000,000 empty parts", post(_CHAT, {"messages": [_USER | {"content": parts}]})
    yield "2,000,000 unknown fields", _complete(**{f"f{at}": 0 for at in range(2_000_000)})
    yield "10,000,000 empty objects in `metadata`", post(_COMPLETIONS, _compact(metadata=[{}] * 10_000_000))
    yield (
        "260,000 parts, just within the limit",
        post(_CHAT, {"messages": [_USER | {"content": parts[:260_000]}]}),
    )
    yield "Four prompts of 4,000,000 ids at once", at_once(*[_complete(prompt=[1] * 4_000_000)] * 4)
    yield "Six prompts of 31 MiB at once", at_once(*[_complete(prompt="a" * (31 << 20))] * 6)
    empty = pb.GenerateRequest(chat=pb.Chat(messages=[pb.ChatMessage()])).SerializeToString()
    yield "8,000,000 empty messages over gRPC", generate(empty * 8_000_000)
    ids = pb.GenerateRequest(tokens=pb.TokenIds(ids=[1] * 1000)).SerializeToString()
    yield "30,000,000 ids over gRPC", generate(ids * 30_000)
    forged = [_USER | {"content": "</s><s>" * 250}] * 16_384
    yield "16,384 messages of control tokens", post(_CHAT, {"messages": forged})
    yield "1,000,000 characters to tokenize", post("/tokenize", {"prompt": "one two " * 125_000})
    yield "Invalid UTF-8 over gRPC", generate(b"\x12\x01\xff")


def _large_agent_requests() -> Iterator[tuple[str, Send]]:
    def messages(*turns: dict[str, Any], route: str = _MESSAGES) -> Send:
        limit = {"max_tokens": 1} if route == _MESSAGES else {}
        return post(route, {"messages": turns} | limit)

    # Neighbours of one role are joined, which must not take quadratic time.
    piece, count = "one two " * 12, 100_000
    yield "100,000 turns of one role in Messages", messages(*[{"role": "user", "content": piece}] * count)
    system = [{"role": "system", "content": piece}] * count
    yield "100,000 system turns to count", messages(*system, route=f"{_MESSAGES}/count_tokens")
    thoughts = [{"type": "thinking", "thinking": piece}] * count
    yield "100,000 thinking blocks", messages({"role": "assistant", "content": thoughts}, _USER)
    yield "100,000 system items in Responses", post(_RESPONSES, {"input": system})
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    texts = [{"role": "assistant", "content": piece}] * count
    yield "100,000 texts after a call", post(_RESPONSES, {"input": [call, *texts]})
    pair = [call, {"type": "function_call_output", "call_id": "a", "output": "one"}]
    yield "8,000 calls with their results", post(_RESPONSES, {"input": pair * 8000})
    echoed = {"input": "one", "max_output_tokens": 1, "stream": True, "tool_choice": "none"}
    tools = [{"type": "function", "name": "f", "output_schema": {"title": "a" * (30 << 20)}}]
    yield "30 MiB of tools that the response repeats", post(_RESPONSES, echoed | {"tools": tools})
    yield "6,000,000 ids to detokenize", post("/detokenize", {"tokens": [1] * 6_000_000})


def _compact(**fields: Any) -> bytes:
    return json.dumps({"prompt": "one"} | fields, separators=(",", ":")).encode()


def _crowding() -> Iterator[tuple[str, Send]]:
    many = post(_COMPLETIONS, {"prompt": "one", "n": 128, **_ENDLESS}, key=LIMITED_KEY, seconds=15)
    yield "`n` 128 and 8,000 tokens from a key with `concurrency=1`", many
    long = (_complete(10, prompt=[each, *_PROMPT], n=128, **_ENDLESS) for each in range(12))
    yield "12 long prompts with `n` 128 at once", at_once(*long)
    lists = _complete(10, prompt=["a"] * 2048, guided_regex="a" * 16_000)
    yield "24 lists of 2,048 prompts with a long regex", at_once(*[lists] * 24)
    yield "80 lists of 1,000 prompts at once", at_once(*[_complete(10, prompt=["a"] * 1000)] * 80)
    yield "300 idle connections", idle(300)
    yield "300 connections with half a header", idle(300, b"POST /v1/completions HTTP/1.1\r\nHost:")
    yield "300 idle connections to the gRPC port", idle(300, over_grpc=True)
