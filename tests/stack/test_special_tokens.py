"""Special tokens in prompts, stops and text; sentencepiece's first space; and clients' own grammars."""

import re

import grpc
import pytest
from tokenizers import processors

from paceline import AsyncClient, PacelineError
from paceline.internal.v1.verifier_pb2 import GenerateRequest
from paceline.internal.v1.verifier_pb2_grpc import VerifierServiceStub
from paceline.v1 import generation_pb2 as pb
from paceline_services.network.transport import open_channel
from tests.stack.harness import serve
from tests.stack.models import save_reciter
from tests.tiny import byte_tokenizer
from tests.verifier.chat_models import sentencepiece

QUESTION = [{"role": "user", "content": "?"}]
TEMPLATE = "{{ messages[-1].content }}"


async def test_special_tokens_can_stop_be_shown_and_be_added(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<file_sep>"], special_tokens=True)
    text = tokenizer.encode("<s>? ok<file_sep> junk</s>")
    bos = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", text[0])])
    tokenizer.backend_tokenizer.post_processor = bos
    async with (
        serve(save_reciter(tmp_path, text, tokenizer), chat_template=TEMPLATE) as stack,
        AsyncClient(stack.gateway.address) as client,
    ):
        for prompt in ("?", QUESTION):
            options = {"temperature": 0, "add_special_tokens": True}
            assert (await client.generate(prompt, **options)).text == " ok junk"
            (stopped,) = (await client.generate(prompt, stop="<file_sep>", **options)).choices
            assert (stopped.text, stopped.stop_string) == (" ok", "<file_sep>")
            assert (
                await client.generate(prompt, skip_special_tokens=False, **options)
            ).text == " ok<file_sep> junk"
            assert await client.tokenize(prompt, add_special_tokens=False) == text[1:2]
        assert [await client.tokenize(prompt) for prompt in ("?", QUESTION)] == [text[:2], text[1:2]]
        assert await client.detokenize(text) == "<s>? ok<file_sep> junk</s>"
        with pytest.raises(PacelineError, match="token_ids must have ids below"):
            await client.detokenize([len(tokenizer)])


async def test_the_space_that_sentencepiece_starts_with_is_not_part_of_an_answer(tmp_path):
    tokenizer = sentencepiece()
    text = [*tokenizer.encode("?"), *tokenizer.convert_tokens_to_ids(["▁one", "</s>"])]
    async with (
        serve(save_reciter(tmp_path, text, tokenizer), chat_template=TEMPLATE) as stack,
        AsyncClient(stack.gateway.address) as client,
    ):
        assert (await client.generate("?", temperature=0)).text == " one"
        assert (await client.generate(QUESTION, temperature=0)).text == "one"
        for prompt in ("?", QUESTION):
            for form in ({"choice": ["one", "No"]}, {"regex": "one|No"}):
                (choice,) = (await client.generate(prompt, temperature=0, **form)).choices
                assert (choice.text, choice.token_ids) == ("one", text[-2:-1])
        (spaced,) = (await client.generate("?", temperature=0, choice=[" one", " No"])).choices
        assert (spaced.text, spaced.token_ids) == (" one", text[-2:-1])


async def test_a_grammar_in_gbnf_or_lark_is_followed_or_refused_with_its_fault(tiny):
    async with serve(tiny()) as stack, AsyncClient(stack.gateway.address) as client:
        for grammar in (
            '# sums\nroot ::= digit ("+" digit){2}\ndigit ::= [0-9]',
            'start: DIGIT ("+" DIGIT){2}\nDIGIT: /[0-9]/',
        ):
            assert re.fullmatch(r"\d\+\d\+\d", (await client.generate("one", grammar=grammar)).text)
        for grammar, cause in (
            ('root ::= "a" (', "GBNF"),
            ("root ::= other", "other"),
            ("start: other", "other"),
        ):
            with pytest.raises(
                PacelineError, match=f"structured_output.grammar cannot be enforced: .*{cause}"
            ) as refused:
                await client.generate("one", grammar=grammar)
            assert refused.value.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "format": "path"},
        {"type": "object", "propertyNames": {"maxLength": 3}},
        {"type": "array", "uniqueItems": True},
        {"anyOf": [{"not": {}}, {"type": "string"}]},
        {"type": "string", "pattern": "(?=a)"},
    ],
)
async def test_an_ordinary_tool_schema_is_served_unless_the_tool_is_strict(tiny, schema):
    tool = {"name": "odd", "parameters": {"type": "object", "properties": {"a": schema}}}
    options = {"tool_choice": {"name": "odd"}, "max_tokens": 40, "stream_tool_calls": True}
    async with (
        serve(tiny(max_position_embeddings=1024)) as stack,
        AsyncClient(stack.gateway.address) as client,
    ):
        answer = await client.generate(QUESTION, tools=[{"name": "now"}, tool], **options)
        assert [call.name for call in answer.choices[0].tool_calls] == ["odd"]
        with pytest.raises(PacelineError, match=r"chat.tools\[1\].parameters of the strict tool odd cannot"):
            await client.generate(QUESTION, tools=[{"name": "now"}, tool | {"strict": True}])


async def test_a_verifiers_defaults_give_way_to_a_requests(tiny):
    settings = {
        "chat_template": "{{ a }}{{ b }}",
        "default_chat_template_kwargs": {"a": "x", "b": "y"},
        "override_generation_config": {"temperature": 0, "max_new_tokens": 5},
    }
    async with serve(tiny(), **settings) as stack, AsyncClient(stack.gateway.address) as client:
        assert (
            await client.detokenize(await client.tokenize(QUESTION, chat_template_kwargs={"b": "z"})) == "xz"
        )
        (answer,) = (await client.generate("one", max_tokens=9)).choices
        assert answer.token_ids == (await stack.generate("one", temperature=0, max_tokens=5)).tokens


async def test_a_constrained_prompt_gets_no_header_of_a_chats_message(tiny):
    async with serve(tiny(), tool_call_parser="openai") as stack:
        assert (await stack.generate("one", structured_output={"regex": "Yes"})).text == "Yes"


async def test_a_call_that_the_first_release_began_goes_on_as_bare_json(tiny):
    chat = pb.Chat(
        messages=QUESTION, tools=[{"name": "now"}], tool_choice=pb.TOOL_CHOICE_NAMED, tool_name="now"
    )
    async with (
        serve(tiny(), tool_call_parser="qwen3_coder") as stack,
        open_channel(stack.verifier.address) as channel,
    ):
        admitted = {
            "fingerprint": (await stack.status())[0].fingerprint,
            "prompt": [1],
            "max_tokens": 99,
            "top_p": 1,
            "repetition_penalty": 1,
        }
        resume = {"admitted": admitted, "choices": [{"token_ids": byte_tokenizer().encode('{"name')}]}
        stream = VerifierServiceStub(channel).Generate(GenerateRequest(request={"chat": chat}, resume=resume))
        calls = [
            call async for part in stream for choice in part.response.choices for call in choice.tool_calls
        ]
    assert [(call.name, call.arguments) for call in calls] == [("now", "{}")]
