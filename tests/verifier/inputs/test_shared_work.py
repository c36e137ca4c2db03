"""What a request's choices share, and what leaves the verifier a slice at a time."""

import random

import pytest
from prometheus_client import CollectorRegistry

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_engine.drafting.growth import Limits
from paceline_engine.drafting.ngram import NgramIndex, NgramMatcher
from paceline_engine.sampling.logprobs import Logprob
from paceline_engine.sampling.processors import Penalties
from paceline_services.protocol.slices import SLICE_LOGPROBS
from paceline_verifier.api.response_stream import Responses
from paceline_verifier.metrics import VerifierMetrics
from paceline_verifier.outputs.text import start_of_partial
from paceline_verifier.speculation.remote.link import ProposerLink
from paceline_verifier.speculation.remote.opening import Opening
from paceline_verifier.speculation.remote.session import Session
from tests.gateway.joining import join_parts
from tests.verifier.sequences import sequence_of


@pytest.mark.parametrize("predicted", [False, True])
def test_a_shared_index_gives_the_guesses_that_a_choices_own_does(predicted):
    for seed in range(60):
        dice = random.Random(seed)
        tokens, prediction = (dice.choices(range(4), k=dice.choice([1, 2, 30, 400])) for _ in range(2))
        text, skip = (prediction, len(tokens)) if predicted else (tokens, 0)
        own, shared = NgramMatcher(text, skip=skip), NgramMatcher(text, NgramIndex(text), skip)
        for _ in range(20):
            assert shared.guess(tokens, 4) == own.guess(tokens, 4)
            tokens += dice.choices(range(5), k=dice.randint(1, 3))


def test_the_possible_start_of_a_stop_string_is_found_in_repetitive_text():
    dice = random.Random(0)
    for _ in range(5000):
        stop, text = (
            "".join(dice.choices(["a", "ab", "aaaa", "abab"], k=dice.randint(1, 9))) for _ in range(2)
        )
        endings = (at for at in range(len(text) + 1) if stop[:-1].startswith(text[at:]))
        assert start_of_partial(text, stop) == next(endings)


async def test_long_prompts_go_to_a_proposer_a_few_at_a_time_and_behind_the_open_sessions():
    metrics = VerifierMetrics(CollectorRegistry(), "target")
    link, prompt, limits = (
        ProposerLink("", None, 1.0, metrics),
        [300] * 70_000,
        Limits(max_depth=1, max_nodes=1, max_children=1),
    )
    steady = Session(link, "draft", sequence_of([1]), Opening([1], Penalties(), ()))
    steady.ask(limits)
    assert len(link._take_work().requests) == 1
    opening = Opening(prompt, Penalties(logit_bias={7: 1}), {9})
    sequences = [sequence_of(prompt) for _ in range(5)]
    sessions = [Session(link, "draft", each, opening) for each in sequences]
    for sequence, session in zip(sequences, sessions, strict=True):
        sequence.tokens.append(5)
        session.ask(limits)
    sequences[2].tokens.append(6)
    sessions[2].ask(limits)
    sessions[3].end()
    steady.ask(limits)
    first, second = link._take_work(), link._take_work()
    assert [each.session for each in first.requests] == [1, 2, 3]
    assert [(each.session, each.known_length) for each in second.requests] == [(4, 0), (4, 70_001), (6, 0)]
    assert [*first.closed_sessions, *second.closed_sessions] == []
    opened = second.requests[0]
    assert list(opened.tokens) == [*prompt, 5]
    assert (opened.open.draft, opened.open.penalties.logit_bias, opened.open.end_tokens) == (
        "draft",
        {7: 1},
        [9],
    )


async def messages_of(sequence, **call):
    """Ends the sequence, and returns its stream."""
    messages = []

    async def write(message):
        messages.append(message)

    responses = Responses([sequence], verifier_pb2.GenerateRequest(**call), lambda token: b"x")
    sequence.finish("length")
    await responses.send(write, verifier_pb2.Admitted(), queued=False)
    return messages


async def test_a_backlog_is_sent_in_slices_that_each_hold_the_text_of_their_tokens():
    sequence = sequence_of([1], max_tokens=100, logprobs=20, echo="echo")
    for token in range(100):
        sequence.output.push(token, "", Logprob(token, -1, (Logprob(0, -1),) * 20), last=token == 99)
    parts = [each.response for each in await messages_of(sequence)]
    deltas = [part.choices[0] for part in parts]
    assert max(len(each.logprobs) for each in deltas) * 21 <= SLICE_LOGPROBS
    assert all(len(each.text.removeprefix("echo")) == len(each.token_ids) for each in deltas)
    assert [each.finish_reason for each in deltas] == [0] * (len(deltas) - 1) + [pb.FINISH_REASON_LENGTH]
    (whole,) = join_parts(parts).choices
    assert (whole.text, list(whole.token_ids)) == ("echo" + "x" * 100, list(range(100)))


@pytest.mark.parametrize("apart", [False, True])
async def test_prompt_logprobs_come_in_slices_only_for_a_gateway_that_asks(apart):
    sequence = sequence_of(range(1000), max_tokens=0, prompt_logprobs=1)
    sequence.prompt_logprobs += [Logprob(token, -1, (Logprob(0, -1),)) for token in range(1, 1000)]
    sequence.started = True
    *slices, last = await messages_of(sequence, prompt_logprobs_apart=apart)
    assert len(slices) == (4 if apart else 0)
    entries = [entry for each in (*slices, last.response.choices[0]) for entry in each.prompt_logprobs]
    assert [entry.token_id for entry in entries] == list(range(1000))
