"""Drafts with another tokenizer, through the real services."""

from unittest.mock import patch

import grpc
import pytest

from paceline.internal.v1 import draft_pb2, draft_pb2_grpc
from paceline.v1 import generation_pb2 as pb
from paceline_proposer.app import Proposer
from paceline_proposer.settings import ProposerSettings
from paceline_services.network.transport import open_channel
from paceline_services.protocol.drafts import PROTOCOL_VERSION
from tests.services.eventually import eventually
from tests.stack.harness import SMALL_DRAFT, _started, drafting, engine, failure, fixed_drafting
from tests.stack.models import save_reciter, swapped
from tests.stack.prompts import reference
from tests.trained_tokenizers import TEXT, ids_of, trained

RECITED = " " + TEXT


def translating_proposer(draft):
    settings = ProposerSettings(models=(draft,), engine=engine(), translate_drafts=True)
    return _started(Proposer, settings, step_cost=SMALL_DRAFT)


def reciters(folder, *kinds):
    """They know only positions, so a draft is right only if it has read exactly its own tokens."""
    return [save_reciter(folder / kind, ids_of(kind, RECITED), trained(kind)) for kind in kinds]


def no_reply_failed(stack):
    outcomes = ("invalid", "declined", "unknown_session")
    return not any(stack.metric("spec_decode_replies_total", outcome=each) for each in outcomes)


@pytest.mark.parametrize(
    ("target", "draft", "settings"),
    [
        ("llama3", "gpt2", {"acceptance": "rejection"}),
        pytest.param("llama3", "gpt2", {}, marks=pytest.mark.slow),
        pytest.param("llama3", "bytes", {}, marks=pytest.mark.slow),
        pytest.param("bytes", "sentencepiece", {}, marks=pytest.mark.slow),
        pytest.param("metaspace", "llama3", {"speculate_ahead": "on"}, marks=pytest.mark.slow),
    ],
)
async def test_a_draft_that_knows_the_text_has_long_runs_accepted(tmp_path, target, draft, settings):
    tokens = ids_of(target, RECITED)
    async with drafting(*reciters(tmp_path, target, draft), translate_drafts=True, **settings) as stack:
        for temperature in (0, 0.5):
            answer = await stack.generate(tokens[:6], max_tokens=len(tokens) - 6, temperature=temperature)
            assert answer.tokens == tokens[6:]
            # A draft of four tokens gives at most five a round. One made ahead may be cut short.
            least = 0.5 if "speculate_ahead" in settings else 0.75
            assert answer.speculation.accepted_tokens >= least * len(answer.tokens)
        assert no_reply_failed(stack)
        (status,) = await stack.status()
        assert status.proposers[0].translated_drafts == status.proposers[0].drafts == [str(tmp_path / draft)]


@pytest.mark.parametrize(
    ("target", "draft", "family", "config"),
    [
        ("llama3", "sentencepiece", "llama", {}),
        pytest.param("metaspace", "gpt2", "gpt2", {"max_position_embeddings": 32}, marks=pytest.mark.slow),
    ],
)
async def test_the_output_is_that_of_plain_decoding(tiny, target, draft, family, config):
    model, prompt = tiny(tokenizer=trained(target)), ids_of(target, RECITED)[:30]
    other = tiny(family, tokenizer=trained(draft), **config)
    cases = [
        {"temperature": 0.9, "seed": 1, "top_p": 0.9},
        {"repetition_penalty": 1.3, "presence_penalty": 0.5, "logit_bias": {40: 3, 300: -5}, "min_tokens": 5},
    ]
    async with fixed_drafting(model, other, translate_drafts=True) as stack:
        assert (await stack.generate(prompt)).tokens == reference(model, prompt)
        for options in cases:
            answer = await stack.generate(prompt, **options)
            assert answer.output == (await stack.plain(prompt, **options)).output
            assert answer.speculation.drafted_tokens >= answer.speculation.rounds > 10
        assert no_reply_failed(stack)


async def test_a_translated_draft_guesses_with_the_targets_noise(tiny):
    # Without a prompt that matters, flat logits and a few biased tokens, the noise alone decides.
    target, draft = (tiny(tokenizer=trained(kind), initializer_range=0.001) for kind in ("gpt2", "bytes"))
    bias = {trained("gpt2").convert_tokens_to_ids(digit): 30 for digit in "0123456789"}
    async with fixed_drafting(target, draft, translate_drafts=True, speculative_width=1) as stack:
        answer = await stack.generate("the light", temperature=4, seed=3, logit_bias=bias, max_tokens=60)
    assert len(set(answer.tokens)) > 6
    assert answer.speculation.accepted_tokens > 30  # about 6 by chance


async def test_a_translated_draft_guesses_within_the_grammar(tiny):
    target, draft = tiny(tokenizer=trained("llama3"), eos_token_id=0), tiny(tokenizer=trained("gpt2"))
    options = {"structured_output": {"regex": "( (the|The) keeper didn't stop){6}"}, "max_tokens": 25}
    async with fixed_drafting(target, draft, translate_drafts=True) as stack:
        answer = await stack.generate("the light", speculation={"drafts": [draft]}, **options)
        assert answer.output == (await stack.plain("the light", **options)).output
    assert answer.speculation.accepted_tokens >= 10


async def test_a_mismatch_is_refused_by_default_and_the_refusal_names_the_flag(tiny):
    target, draft = tiny(tokenizer=trained("llama3")), tiny(tokenizer=trained("gpt2"))
    async with drafting(target, draft, wait_for=pb.PROPOSER_STATE_REFUSED) as stack:
        (status,) = (await stack.status())[0].proposers
    assert "different tokenizers" in status.detail
    assert "--translate-drafts" in status.detail


async def test_a_tokenizer_that_cannot_be_translated_is_refused(tiny):
    draft = tiny(tokenizer=swapped())
    async with drafting(tiny(), draft, translate_drafts=True, wait_for=pb.PROPOSER_STATE_REFUSED) as stack:
        (status,) = (await stack.status())[0].proposers
    assert f"cannot translate drafts: the tokenizer of {draft}" in status.detail


@pytest.mark.slow
async def test_the_proposers_flag_is_enough_and_its_cost_counts_every_step_of_a_token(tmp_path):
    target, draft = reciters(tmp_path, "llama3", "bytes")
    tokens = ids_of("llama3", RECITED)
    async with translating_proposer(draft) as running, drafting(target, proposers=[running]) as stack:
        answer = await stack.generate(tokens[:40], max_tokens=12)
        assert answer.speculation.accepted_tokens >= 8
        link = stack.verifier.service.api.loaded.proposers.choose(draft)
        await eventually(lambda: link.costs[draft].floor > 2 * SMALL_DRAFT.floor)


async def test_an_older_verifier_and_an_oversized_tokenizer_are_refused_with_the_reason(tiny):
    async def handshake(channel, **fields):
        call = draft_pb2_grpc.ProposerServiceStub(channel).Draft()
        hello = draft_pb2.Hello(protocol_version=PROTOCOL_VERSION, vocabulary_size=1, **fields)
        await call.write(draft_pb2.DraftRequest(hello=hello))
        await call.read()
        await call.write(draft_pb2.DraftRequest(vocabulary={"tokens": ["other"], "last": True}))
        return call

    async with translating_proposer(tiny()) as running, open_channel(running.address) as channel:
        older = await failure((await handshake(channel)).read())
        call = await handshake(channel, sends_tokenizer=True)
        assert (await call.read()).HasField("tokenizer_wanted")
        with patch("paceline_proposer.handshake.MAX_TOKENIZER_BYTES", 1 << 20):
            await call.write(draft_pb2.DraftRequest(tokenizer={"data": bytes(2 << 20)}))
            oversized = await failure(call.read())
    assert older.code() == oversized.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert "upgrade the verifier" in older.details()
    assert "tokenizer is over 1 MiB" in oversized.details()
