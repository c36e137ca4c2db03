"""Teams that share a verifier, from their keys to their tokens."""

import asyncio
import threading

import grpc
import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_verifier.core import committing
from paceline_verifier.inputs.grammars import compiling
from tests.services.eventually import eventually
from tests.stack.gate import holding, open_requests
from tests.stack.harness import (
    ADAPTIVE_POLICY,
    SMALL_DRAFT,
    TINY_PAGE_BYTES,
    engine,
    failure,
    gateway,
    proposer,
    request,
    verifier,
)
from tests.stack.prompts import prompt_of, reference

PROMPT = prompt_of(13)
LONG = {"max_tokens": 150, "ignore_eos": True, "temperature": 1, "seed": 1, "n": 12}


def as_user(key):
    return {"metadata": [("authorization", f"Bearer {key}")]}


@pytest.mark.parametrize(
    ("keys", "limits"),
    [
        ("k1 team=a concurrency=1\nk2 team=b", {"max_num_seqs": 4}),
        ("k1\nk2", {"max_num_seqs": 1}),
        ("k1 team=a\nk2 team=b", {"kv_cache_memory_bytes": 8 * TINY_PAGE_BYTES, "max_model_len": 256}),
    ],
)
async def test_a_short_request_passes_another_teams_many_choices_and_changes_none(
    tiny, tmp_path, keys, limits
):
    (tmp_path / "keys").write_text(keys)
    async with (
        verifier(tiny(), engine=engine(**limits), max_waiting_requests=0) as shared,
        gateway(shared, api_key_file=str(tmp_path / "keys")) as stack,
    ):
        alone = await stack.stub.Generate(request(PROMPT, **LONG), **as_user("k1"))
        scheduler, waited = shared.service.api.loaded.loop.scheduler, []
        plan = scheduler.plan

        def counting(*arguments):
            waited.append(len(scheduler.open_choices) == 2)
            return plan(*arguments)

        scheduler.plan = counting
        with holding(stack, lambda spans: len(waited) == 10) as gate:
            long = stack.stub.Generate(request(PROMPT, **LONG), **as_user("k1"))
            await gate.reached()
            short = stack.stub.Generate(request(PROMPT, max_tokens=1), **as_user("k2"))
            await eventually(lambda: open_requests(stack) == 13)
        assert (await short).choices[0].token_ids == reference(tiny(), PROMPT, 1)
        assert (await long).choices == alone.choices
    assert sum(waited) == 1


async def test_a_team_that_fills_the_queue_is_refused_and_another_is_not(tiny, tmp_path):
    (tmp_path / "keys").write_text("k1 team=a\nk2 team=a\nk3 team=b")
    async with (
        verifier(tiny(), engine=engine(max_num_seqs=1), max_waiting_requests=3) as shared,
        gateway(shared, api_key_file=str(tmp_path / "keys")) as stack,
    ):
        with holding(stack):
            calls = [stack.stub.Generate(request(PROMPT), **as_user("k1")) for _ in range(4)]
            await eventually(lambda: open_requests(stack) == 4)
            error = await failure(stack.stub.Generate(request(PROMPT), **as_user("k2")))
            calls += [stack.stub.Generate(request(PROMPT), **as_user("k3")) for _ in range(2)]
            await eventually(lambda: open_requests(stack) == 6)
        answers = await asyncio.gather(*calls)
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert {each.choices[0].finish_reason for each in answers} == {pb.FINISH_REASON_LENGTH}


async def test_a_teams_large_grammars_take_one_thread_and_leave_the_others_free(tiny, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("k1\nk2")
    gate, writing, grammar_of = threading.Event(), [], compiling.grammar_of

    def slowly(message, *others):
        if message.HasField("structured_output"):
            writing.append(True)
            gate.wait()
        return grammar_of(message, *others)

    monkeypatch.setattr(compiling, "grammar_of", slowly)
    large = request(PROMPT, structured_output={"choice": {"texts": ["yes"] * 4000}})
    async with verifier(tiny()) as shared, gateway(shared, api_key_file=str(tmp_path / "keys")) as stack:
        try:
            calls = [stack.stub.Generate(large, **as_user("k1")) for _ in range(3)]
            arriving = shared.service.api.loaded.places.arriving
            await eventually(lambda: writing and arriving.total() == 3)
            other = await stack.stub.Generate(request(PROMPT), **as_user("k2"))
            assert len(writing) == 1
        finally:
            gate.set()
        assert [each.choices[0].text for each in await asyncio.gather(*calls)] == ["yes"] * 3
    assert other.choices[0].token_ids == reference(tiny(), PROMPT)


async def test_late_masks_change_no_token_of_teams_that_preempt_each_other(tiny, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("k1\nk2\nk3")
    options = {"max_tokens": 100, "temperature": 1, "seed": 1, "n": 3}
    calls = {
        f"k{at}": request(prompt_of(25 * at), structured_output={"regex": "( one|[a-c]x){40}"}, **options)
        for at in (1, 2, 3)
    }
    limits = engine(kv_cache_memory_bytes=8 * TINY_PAGE_BYTES, max_model_len=256, max_num_seqs=4)
    async with (
        proposer(tiny(), step_cost=SMALL_DRAFT) as drafts,
        verifier(tiny(), drafts, engine=limits, **ADAPTIVE_POLICY) as shared,
        gateway(shared, api_key_file=str(tmp_path / "keys")) as stack,
    ):
        alone = [await stack.stub.Generate(call, **as_user(key)) for key, call in calls.items()]
        for name in ("_MASK_WAIT_ALONE", "_MASK_WAIT", "_MASK_WAIT_SHARE", "_MASK_WAIT_EACH"):
            monkeypatch.setattr(committing, name, 0)
        loop = shared.service.api.loaded.loop
        before = loop.scheduler.preemptions
        mixed = await asyncio.gather(
            *(stack.stub.Generate(call, **as_user(key)) for key, call in calls.items())
        )
        assert [each.choices for each in mixed] == [each.choices for each in alone]
        assert loop.scheduler.preemptions > before
        await eventually(lambda: not loop.allocator.used)
