from paceline import AsyncClient, Model
from paceline.v1 import generation_pb2 as pb
from paceline_cli.bench.comparison import Batch, build_requests, compare, compare_batches
from paceline_cli.bench.prompts import Prompt
from paceline_cli.client.timing import Timing, summarize, time_request
from tests.gateway.fake_verifier import FakeVerifier, gateway_over


def timing(tokens, first, total, rounds=0, drafted=0, accepted=0):
    return Timing(
        token_ids=tuple(tokens),
        decoded_tokens=len(tokens) - 1,
        first_token_seconds=first,
        total_seconds=total,
        reached_limit=False,
        rounds=rounds,
        drafted_tokens=drafted,
        accepted_tokens=accepted,
    )


def test_decode_speed_leaves_out_the_first_token_and_its_time():
    summary = summarize([timing(range(11), 5, 6, 2, 8, 4), timing(range(21), 1, 5), timing([0], 3, 4)])
    assert summary.decode_tokens_per_second == 30 / 5
    assert (summary.acceptance_rate, summary.tokens_per_round) == (0.5, 3)


def test_a_one_token_answer_has_no_ratios():
    summary = summarize([timing([0], 1, 1)])
    assert summary.decode_tokens_per_second is summary.acceptance_rate is summary.tokens_per_round is None


def test_a_comparison_gives_the_speed_up_and_names_the_outputs_that_differ():
    on = Batch(start=0, speculation=True, timings=[timing([1, 2], 1, 2), timing([3, 4], 1, 2)], seconds=2)
    off = Batch(start=0, speculation=False, timings=[timing([1, 2], 1, 3), timing([3, 5], 1, 3)], seconds=4)
    result = compare_batches([off, on], [])
    assert (result.decode_speedup, result.end_to_end_speedup) == (2, 1.5)
    assert (result.on_throughput_tokens_per_second, result.off_throughput_tokens_per_second) == (2, 1)
    assert (result.outputs_identical, result.differing) == (False, [1])


def test_each_category_is_summed_by_itself():
    on = Batch(start=0, speculation=True, timings=[timing([1, 2], 1, 2)] * 3, seconds=2)
    off = Batch(start=0, speculation=False, timings=[timing([1, 2], 1, end) for end in (3, 2, 5)], seconds=5)
    rows = compare_batches([off, on], [], ["code", "", "code"]).categories
    assert [(row.name, row.prompts, row.decode_speedup) for row in rows] == [("code", 2, 3), ("(none)", 1, 1)]
    assert compare_batches([off, on], [], [""] * 3).categories == []


async def test_a_timed_request_counts_the_tokens_after_its_first_message():
    async with gateway_over(FakeVerifier()) as stack:
        result = await time_request(stack.stub, pb.GenerateStreamRequest(prompt="x"))
    assert (result.token_ids, result.decoded_tokens, result.reached_limit) == ((0, 1, 2), 2, True)


async def test_modes_interleave_in_alternating_order_with_equal_seeds_after_a_warm_up():
    fake = FakeVerifier(weight_bytes=1000, kv_bytes_used=7, resident_memory_bytes=5)
    model = Model(id="tiny", max_model_len=128, has_chat_template=False)
    requests = build_requests(
        model, [Prompt(content="a"), Prompt(content="b")], max_tokens=3, temperature=0.7
    )
    async with (
        gateway_over(fake, FakeVerifier("other")) as stack,
        AsyncClient(stack.gateway.address) as client,
    ):
        result = await compare(client, requests)
    sent = [
        (each.request.prompt, each.request.sampling.seed, each.request.speculation.enabled)
        for each in fake.requests
    ]
    assert sent[2:] == [("a", 0, True), ("a", 0, False), ("b", 1, False), ("b", 1, True)]
    assert result.on.completion_tokens == 6
    assert [(use.bound_bytes, use.within_bound) for use in result.memory] == [(1200 + 7 + 600_000_000, True)]
