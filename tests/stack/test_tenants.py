"""Teams that share a verifier, from their keys to their tokens."""

import asyncio

import grpc
import pytest

from paceline.v1 import generation_pb2 as pb
from tests.services.eventually import eventually
from tests.stack.gate import holding, open_requests
from tests.stack.harness import TINY_PAGE_BYTES, engine, failure, gateway, request, verifier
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
        scheduler, waited = shared.service.api.loaded.decoder.scheduler, []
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
