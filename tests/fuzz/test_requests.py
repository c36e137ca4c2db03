"""A damaged request is admitted or refused. Nothing else may happen to it."""

import asyncio
import json
from contextlib import AsyncExitStack, ExitStack

import pytest
from starlette.requests import Request

from paceline.v1 import generation_pb2 as pb
from paceline_engine.grammar.masks import running_grammars
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_gateway.fleet.routing import prefix_key
from paceline_gateway.http_api.body.parsing import BodyReader
from paceline_gateway.http_api.errors import ApiError, in_openai_terms
from paceline_gateway.http_api.openai import bodies, translation
from paceline_gateway.verifier_request import prepare
from paceline_services.errors import RequestError
from paceline_services.protocol.validation import validate_generate, validate_tokenize
from paceline_verifier.api.resuming import admitted
from paceline_verifier.inputs.admission import Admission
from paceline_verifier.inputs.grammars.compiling import compile_grammar
from paceline_verifier.inputs.prompter import Prompter
from paceline_verifier.settings import VerifierSettings
from tests.fuzz.mutation import CASES, fuzz, mutate_message, mutated_json, mutated_text
from tests.stack.prompts import VOCABULARY

SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}, "b": {"type": "array", "items": {"type": "integer"}}},
    "$defs": {"a": {"type": "string", "pattern": "^a+$", "maxLength": 4}},
}
SAMPLING = {"max_tokens": 9, "temperature": 1, "top_k": 5, "seed": 1, "stop": ["x"], "n": 2, "min_tokens": 1}
CHAT = {
    "messages": [
        {"role": "user", "content": "one"},
        {"role": "assistant", "tool_calls": [{"id": "c", "name": "f", "arguments": '{"a": 1}'}]},
        {"role": "tool", "tool_call_id": "c", "content": "two"},
    ],
    "tools": [{"name": "f", "parameters": json.dumps(SCHEMA)}],
    "chat_template_kwargs": '{"thinking": false}',
}
MESSAGES = [
    {
        "prompt": "one",
        "sampling": SAMPLING | {"logit_bias": {1: 2}, "logprobs": 1},
        "prediction": {"content": "a"},
    },
    {"tokens": {"ids": [1, 2]}, "sampling": {"echo": True}, "speculation": {"drafts": ["lookup"]}},
    {"prompt": "", "structured_output": {"json_schema": json.dumps(SCHEMA)}},
    {"prompt": "", "structured_output": {"regex": "(a|b){2}[c-e]"}},
    {"prompt": "", "structured_output": {"choice": {"texts": ["a", "b"]}}},
    {"chat": CHAT},
    {"chat": CHAT | {"tool_choice": pb.TOOL_CHOICE_REQUIRED}},
]
CONVERSATION = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "one"}]},
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": {"a": 1}}}]},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": {"function": {"name": "f"}},
    "chat_template_kwargs": {"thinking": False},
}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
BODIES = [
    (bodies.CompletionBody, {"prompt": ["one", "two"], "logit_bias": {"1": 2}, "logprobs": 1, **SAMPLING}),
    (bodies.CompletionBody, {"prompt": [[1, 2]], "echo": True, "speculation": {"max_depth": 1}, **FORMAT}),
    (bodies.CompletionBody, {"prompt": "", "structured_outputs": {"choice": ["a"]}, "cache_salt": "s"}),
    (bodies.ChatBody, {**CONVERSATION, "prediction": {"content": "a"}, "logprobs": True, "top_logprobs": 1}),
    (bodies.TokenizeBody, CONVERSATION),
]


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def admit(tiny, run):
    """All that a gateway and a verifier do to a request before the model sees it."""
    settings = VerifierSettings(model=tiny())
    checkpoint = Checkpoint(tiny(), settings.engine)
    prompter = Prompter(checkpoint, settings)
    admission, exits = Admission(prompter, VOCABULARY, 2048, settings), AsyncExitStack()
    grammars = run(exits.enter_async_context(running_grammars(checkpoint.tokenizer, VOCABULARY)))

    def admit(request):
        if isinstance(request, pb.TokenizeRequest):
            validate_tokenize(request)
            assert admission.tokenize(request)
            return
        validate_generate(request)
        call = prepare(request, "id", "tiny", "team")
        prefix_key(call.request)
        with ExitStack() as cleanup:
            prompt = admission.prompt(call)
            compiling = compile_grammar(
                grammars, call, prompter.style, prompt.answer, cleanup, asyncio.to_thread
            )
            choices = admission.admit(call, prompt, (), run(compiling))
        terms = admitted(choices[0], "")
        assert 0 <= min(terms.prompt) <= max(terms.prompt) < VOCABULARY
        assert 0 <= terms.max_tokens <= 2048 - len(terms.prompt)

    yield admit
    run(exits.aclose())


def test_grpc_requests(admit):
    def attempt(dice):
        request = pb.GenerateStreamRequest(**dice.choice(MESSAGES))
        for _ in range(dice.randint(1, 3)):
            mutate_message(dice, request)
        try:
            admit(request)
        except RequestError as error:
            return error.status.name
        return "admitted"

    outcomes = fuzz(attempt)
    assert outcomes.keys() == {"admitted", "INVALID_ARGUMENT"}
    assert min(outcomes.values()) > CASES / 10


def test_http_bodies(admit, run):
    reader = BodyReader()

    def attempt(dice):
        kind, fields = dice.choice(BODIES)
        text = json.dumps(mutated_json(dice, fields))
        text = mutated_text(dice, text) if dice.random() < 0.3 else text

        async def receive():
            return {"type": "http.request", "body": text.encode()}

        try:
            request = Request({"type": "http", "headers": []}, receive)
            body = run(reader.translate(request, kind, lambda body: body))
            with in_openai_terms():
                if kind is bodies.TokenizeBody:
                    admit(translation.from_tokenize(body))
                elif kind is bodies.ChatBody:
                    admit(translation.from_chat(body).request)
                else:
                    for each in translation.from_completion(body):
                        admit(each.in_full())
        except ApiError as error:
            return error.status
        return 200

    outcomes = fuzz(attempt)
    assert outcomes.keys() == {200, 400}
    assert min(outcomes.values()) > CASES / 10
