"""Targets and drafts that differ: in padding, context, tokenizer or special tokens."""

import grpc
import pytest
import torch

from paceline.internal.v1 import draft_pb2, draft_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_services.network.transport import open_channel
from paceline_services.protocol.drafts import PROTOCOL_VERSION
from tests.stack.gate import in_one_batch
from tests.stack.harness import drafting, engine, failure, fixed_drafting, metric, proposer
from tests.stack.models import endless, save_padded, swapped
from tests.stack.prompts import EOS, VOCABULARY, accepted, prompt_of, reference
from tests.tiny import byte_tokenizer, reference_model, save_tiny

PROMPT = prompt_of(13)


@pytest.mark.parametrize("side", ["target", "draft"])
async def test_a_padded_vocabulary_works_and_no_padding_id_is_emitted(tiny, tmp_path, side):
    padded = save_padded(tmp_path, tiny(), rows=27)
    assert reference_model(padded)(torch.tensor([PROMPT])).logits[0, -1].argmax() >= VOCABULARY
    pair = (padded, tiny()) if side == "target" else (tiny(), padded)
    async with drafting(*pair, speculative_width=1) as stack:
        greedy, sampled = await stack.generate(PROMPT), await stack.generate(PROMPT, temperature=2, seed=1)
        assert greedy.tokens == reference(tiny(), PROMPT)
        assert max(sampled.tokens) < VOCABULARY
        for answer in (greedy, sampled):
            assert answer.speculation.accepted_tokens == answer.speculation.drafted_tokens > 0


async def test_a_token_that_only_the_target_has_does_not_stop_drafting(tiny, tmp_path):
    larger = byte_tokenizer()
    larger.add_tokens(["<tool>"], special_tokens=True)
    target, prompt = save_tiny(tmp_path, tokenizer=larger), [*PROMPT, VOCABULARY]
    async with drafting(target, tiny()) as stack:
        answer = await stack.generate(prompt)
        assert answer.tokens == reference(target, prompt)
        assert answer.speculation.drafted_tokens
        assert stack.metric("spec_decode_replies_total", outcome="declined") == 0


@pytest.mark.parametrize("length", [55, 200])
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
async def test_drafting_continues_past_the_drafts_context(tiny, family, length):
    # With a window of 8, a Mistral that has dropped old context still agrees with the target.
    config = {"sliding_window": 8} if family == "mistral" else {}
    target, prompt = tiny(family, tokenizer=endless(), **config), prompt_of(length)
    async with fixed_drafting(
        target, tiny(family, max_position_embeddings=64, **config), speculative_width=1
    ) as stack:
        answer = await stack.generate(prompt, max_tokens=51)
    assert answer.tokens == reference(target, prompt, 51)
    stats = answer.speculation
    assert stats.rounds + stats.accepted_tokens >= 49  # every step but the first and perhaps the last
    assert family == "gpt2" or stats.accepted_tokens == 40


async def test_an_answer_ends_at_exactly_the_end_of_the_context(tiny):
    model = tiny("gpt2", tokenizer=endless(), max_position_embeddings=64)
    async with drafting(model, model, num_speculative_tokens=5) as stack:
        for length in range(56, 64):
            for max_tokens in (None, 100):
                answer = await stack.generate(prompt_of(length), max_tokens=max_tokens)
                assert answer.tokens == reference(model, prompt_of(length), 64 - length)
                assert answer.finish_reason == pb.FINISH_REASON_LENGTH
                assert bool(accepted([answer])) == (length < 62)


async def test_identical_prompts_with_trees_all_reach_the_sequence_limit(tiny):
    target, limit = tiny("opt", tokenizer=endless()), {"max_model_len": 128}
    async with fixed_drafting(
        target, tiny("opt", noise=0.01), engine=engine(**limit), draft_engine=limit
    ) as stack:
        prompt = prompt_of(70)
        answers = await in_one_batch(stack, [stack.generate(prompt, max_tokens=None) for _ in range(16)])
    assert [each.tokens for each in answers] == [reference(target, prompt, 58)] * 16
    assert all(each.speculation.drafted_tokens > 4 * each.speculation.rounds for each in answers)
    assert all(accepted([each]) for each in answers)


async def test_a_tokenizer_with_two_ids_swapped_is_refused_and_the_verifier_serves_on(tiny, caplog):
    draft = tiny(tokenizer=swapped())
    async with drafting(tiny(), draft, wait_for=pb.PROPOSER_STATE_REFUSED) as stack:
        answer = await stack.generate(PROMPT)
        (status,) = (await stack.status())[0].proposers
        assert metric(stack.proposer, "proposer_handshakes_total", result="refused")
        assert stack.metric("spec_decode_handshakes_total", result="refused")
    assert answer.tokens == reference(tiny(), PROMPT)
    assert answer.speculation.drafted_tokens == 0
    assert status.state == pb.PROPOSER_STATE_REFUSED
    for part in (tiny(), draft, "2 ids differ", "id 5 ", "id 9 "):
        assert part in status.detail
    assert f"(FAILED_PRECONDITION): {status.detail}" in caplog.text


async def test_of_a_pool_only_the_drafts_that_fit_are_used(tiny):
    unfit = tiny(tokenizer=swapped())
    async with drafting(tiny(), unfit, tiny()) as stack:
        (status,) = (await stack.status())[0].proposers
        assert list(status.drafts) == [tiny()]
        assert unfit in status.detail
        assert accepted([await stack.generate(PROMPT)])


async def test_another_eos_and_chat_template_are_accepted_and_the_targets_eos_rules(tiny, tmp_path):
    expected = reference(tiny(), PROMPT)
    assert EOS not in expected
    other = byte_tokenizer()
    other.chat_template = "{{ messages }}"
    draft = save_tiny(tmp_path / "draft", tokenizer=other, eos_token_id=expected[2])
    target = save_tiny(tmp_path / "target", eos_token_id=expected[8])
    async with drafting(target, draft) as stack:
        answer = await stack.generate(PROMPT)
    assert answer.tokens == expected[:9]
    assert answer.finish_reason == pb.FINISH_REASON_STOP
    assert accepted([answer])


@pytest.mark.parametrize(
    ("hello", "code", "reason"),
    [
        ({"protocol_version": 99}, grpc.StatusCode.FAILED_PRECONDITION, "draft protocol 99"),
        ({"drafts": ["other"]}, grpc.StatusCode.FAILED_PRECONDITION, "the verifier wants other"),
        ({"vocabulary_size": 0}, grpc.StatusCode.INVALID_ARGUMENT, "vocabulary_size"),
    ],
)
async def test_a_proposer_refuses_a_hello_that_it_cannot_serve(tiny, hello, code, reason):
    hello = {"protocol_version": PROTOCOL_VERSION, "vocabulary_size": VOCABULARY} | hello
    async with proposer(tiny()) as running, open_channel(running.address) as channel:
        call = draft_pb2_grpc.ProposerServiceStub(channel).Draft()
        await call.write(draft_pb2.DraftRequest(hello=hello))
        error = await failure(call.read())
    assert error.code() == code
    assert reason in error.details()
