"""What a request may say, what it gets when it says too little, and how it is refused."""

import json
import math

import grpc
import pytest
import pytest_asyncio

from paceline.v1 import generation_pb2 as pb
from tests.stack.harness import failure, serve
from tests.stack.prompts import TOKENIZER, VOCABULARY, prompt_of, reference
from tests.tiny import byte_tokenizer, save_tiny

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT = pb.Chat(messages=[{"role": "user", "content": "one two"}])
INVALID = grpc.StatusCode.INVALID_ARGUMENT


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(tiny):
    async with serve(tiny(), served_model_name="tiny") as stack:
        yield stack


async def rendered(stack):
    return TOKENIZER.decode(list((await stack.stub.Tokenize(pb.TokenizeRequest(chat=CHAT))).token_ids))


@pytest.mark.parametrize(
    ("prompt", "options", "code", "parts"),
    [
        ("x", {"model": "other"}, grpc.StatusCode.NOT_FOUND, ["'other'", "tiny"]),
        ("x" * 512, {}, INVALID, ["prompt has 512 tokens", "at most 511"]),
        ([1] * 600, {}, INVALID, ["tokens has 600 tokens", "512"]),
        ("x", {"temperature": math.nan}, INVALID, ["sampling.temperature", "at least 0", "nan"]),
        ("x", {"temperature": -1}, INVALID, ["sampling.temperature", "at least 0"]),
        ([1, VOCABULARY], {}, INVALID, ["tokens.ids[1]", f"below the vocabulary size {VOCABULARY}"]),
        ([-1], {}, INVALID, ["tokens.ids[0]", "at least 0"]),
        ("x", {"speculation": {"drafts": ["medusa"]}}, INVALID, ["speculation.drafts", "'medusa'", "lookup"]),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_request_is_refused_with_its_field_and_limit(stack, prompt, options, code, parts):
    error = await failure(stack.generate(prompt, **options))
    assert error.code() == code
    assert [part for part in parts if part not in error.details()] == []


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-300},
        {"temperature": 1e300, "top_k": 1},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1, "top_k": 1, "seed": -(2**63)},
        {"top_k": 2**31 - 1},
    ],
    ids=str,
)
async def test_extreme_options_that_leave_one_token_give_the_greedy_answer(stack, tiny, options):
    assert (await stack.generate(prompt_of(5), **options)).tokens == reference(tiny(), prompt_of(5))


@pytest.mark.parametrize("prompt", ["", []])
async def test_an_empty_prompt_starts_from_bos(stack, tiny, prompt):
    answer = await stack.generate(prompt)
    assert (answer.tokens, answer.usage.prompt_tokens) == (reference(tiny(), [TOKENIZER.bos_token_id]), 1)


async def test_tokenize_gives_the_ids_that_generation_starts_from(stack, tiny):
    tokenized = await stack.stub.Tokenize(pb.TokenizeRequest(prompt="one two 삼"))
    assert (list(tokenized.token_ids), tokenized.max_model_len) == (TOKENIZER.encode("one two 삼"), 512)
    assert (await stack.generate("one two 삼")).tokens == reference(tiny(), tokenized.token_ids)


async def test_a_chat_is_rendered_with_the_models_template(stack, tiny):
    text = "<s>user: one two\n<s>assistant:"
    assert await rendered(stack) == text
    assert (await stack.generate(CHAT)).tokens == reference(tiny(), TOKENIZER.encode(text))


@pytest.mark.parametrize("form", ["inline", "file"])
async def test_a_given_chat_template_replaces_the_models(tiny, tmp_path, form):
    template = "{{ bos_token }}[{{ messages[0].content }}]"
    (tmp_path / "chat.jinja").write_text(template + "\n")
    async with serve(
        tiny(), chat_template=template if form == "inline" else str(tmp_path / "chat.jinja")
    ) as stack:
        assert await rendered(stack) == "<s>[one two]"


async def test_a_chat_that_the_template_refuses_gets_its_reason(tiny):
    async with serve(tiny(), chat_template="{{ raise_exception('roles must alternate') }}") as stack:
        error = await failure(stack.generate(CHAT))
    assert error.code() == INVALID
    assert "roles must alternate" in error.details()


async def test_a_chat_without_a_template_is_refused_with_the_remedy(tiny):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    async with serve(tiny(tokenizer=tokenizer)) as stack:
        error = await failure(stack.generate(CHAT))
        assert not (await stack.stub.ListModels(pb.ListModelsRequest())).models[0].has_chat_template
    assert error.code() == INVALID
    assert "--chat-template" in error.details()


@pytest.mark.parametrize(
    ("source", "meant"),
    [
        ("auto", {"temperature": 0.5, "top_k": 4}),
        ("none", {"temperature": 1}),
        ("file", {"temperature": 2, "top_p": 0.5}),
    ],
)
async def test_unset_options_come_from_the_generation_config(stack, tmp_path, source, meant):
    model = save_tiny(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.5, "top_k": 4}')
    (tmp_path / "given.json").write_text(json.dumps(meant))
    async with serve(
        model, generation_config=str(tmp_path / "given.json") if source == "file" else source
    ) as configured:
        answer = await configured.generate("x", temperature=None, seed=3)
        overridden = await configured.generate("x", temperature=1, top_k=0, top_p=1, seed=3)
    assert answer.tokens == (await stack.generate("x", seed=3, **meant)).tokens
    assert overridden.tokens == (await stack.generate("x", temperature=1, seed=3)).tokens
