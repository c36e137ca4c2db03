import asyncio
import json

import pytest
from transformers import AutoTokenizer

from paceline import AsyncClient, Client, Model
from tests.stack.harness import drafting
from tests.tiny import greedy_reference, reference_model

MESSAGES = [{"role": "user", "content": "one two"}]
GREEDY = {"temperature": 0, "max_tokens": 12}


async def test_both_clients_give_the_models_own_answer_whole_and_streamed(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    expected = greedy_reference(reference_model(tiny()), ids, 12)

    def blocking(address):
        with Client(address) as client:
            facts = client.list_models(), client.tokenize(MESSAGES), client.status().verifiers[0].ready
            return facts, client.generate(ids, **GREEDY), list(client.stream(MESSAGES, **GREEDY))

    async with drafting(tiny(), tiny()) as stack, AsyncClient(stack.gateway.address) as client:
        facts = (
            await client.list_models(),
            await client.tokenize(MESSAGES),
            (await client.status()).verifiers[0].ready,
        )
        awaited = (
            facts,
            await client.generate(ids, **GREEDY),
            [each async for each in client.stream(MESSAGES, **GREEDY)],
        )
        for facts, whole, parts in (awaited, await asyncio.to_thread(blocking, stack.gateway.address)):
            assert facts == ([Model(id=tiny(), max_model_len=512, has_chat_template=True)], ids, True)
            assert (whole.choices[0].token_ids, whole.choices[0].finish_reason) == (expected, "length")
            assert whole.text == "".join(part.text for part in parts) == tokenizer.decode(expected)
            assert (parts[-1].usage.prompt_tokens, parts[-1].usage.completion_tokens) == (len(ids), 12)
            assert parts[-1].speculation.accepted_tokens > 0


async def test_choices_logprobs_spans_schemas_and_tools_come_back(tiny):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [1, 2]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    async with drafting(tiny(), tiny()) as stack, AsyncClient(stack.gateway.address) as client:
        answer = await client.generate(
            "one two", n=2, logprobs=2, prompt_logprobs=0, speculation={"return_spans": True}, **GREEDY
        )
        structured = await client.generate(MESSAGES, json_schema=schema, seed=0, request_id="mine")
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        called = await client.generate(MESSAGES, tools=tools, tool_choice={"function": {"name": "f"}}, seed=0)
    assert [choice.index for choice in answer.choices] == [0, 1]
    choice = answer.choices[1]
    assert [each.alternatives[0].token_id for each in choice.logprobs] == choice.token_ids
    assert choice.logprobs[0].logprob == pytest.approx(choice.logprobs[0].alternatives[0].logprob)
    assert choice.prompt_logprobs[0].logprob is None
    assert "".join(span.text for span in choice.spans) == choice.text
    assert tiny() in {span.source for span in choice.spans}
    assert (structured.id, json.loads(structured.text)["a"] in (1, 2)) == ("mine", True)
    (call,) = called.choices[0].tool_calls
    assert (call.name, json.loads(call.arguments)["a"] in (1, 2)) == ("f", True)
