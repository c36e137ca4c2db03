"""Forward passes that hang or raise."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from paceline_services.network.transport import open_channel
from tests.services.eventually import eventually
from tests.stack.gate import holding, in_one_batch
from tests.stack.harness import drafting, failure
from tests.stack.prompts import prompt_of, reference

PROMPT = prompt_of(13)


async def test_a_stalled_step_becomes_an_error_and_a_failed_health_check_until_it_ends(tiny):
    async with drafting(tiny(), tiny()) as stack, open_channel(stack.verifier.address) as channel:
        loop, statuses = stack.verifier.service.api.loaded.loop, health_pb2.HealthCheckResponse

        async def health(name=""):
            question = health_pb2.HealthCheckRequest(service=name)
            return (await health_pb2_grpc.HealthStub(channel).Check(question)).status

        loop._step_timeout = 0.05  # only now, or a busy machine could stall the warm-up
        with holding(stack):
            error = await failure(stack.generate(PROMPT))
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            assert "--step-timeout" in error.details()
            assert await health() == await health("liveness") == statuses.NOT_SERVING
            assert (await stack.status())[0].detail == "a step has stalled"
            loop._step_timeout = 60
        await eventually(lambda: stack.gateway.lifecycle.ready)
        assert await health() == await health("liveness") == statuses.SERVING
        assert (await stack.generate(PROMPT)).tokens == reference(tiny(), PROMPT)


async def test_a_failed_step_fails_its_requests_and_the_verifier_serves_on(tiny):
    async with drafting(tiny(), tiny()) as stack:
        with holding(stack, lambda spans: 1 / 0):
            assert (await failure(stack.generate(PROMPT))).code() == grpc.StatusCode.INTERNAL
        assert (await stack.generate(PROMPT)).tokens == reference(tiny(), PROMPT)


async def test_a_request_that_breaks_a_step_ends_alone(tiny):
    faulty, others = prompt_of(7), [prompt_of(9, seed) for seed in range(4)]
    async with drafting(tiny(), tiny()) as stack:
        with holding(stack, lambda spans: any(span.tokens == faulty for span in spans) and 1 / 0):
            *answers, error = await in_one_batch(
                stack, [*map(stack.generate, others), failure(stack.generate(faulty))]
            )
    assert error.code() == grpc.StatusCode.INTERNAL
    assert [each.tokens for each in answers] == [reference(tiny(), each) for each in others]
