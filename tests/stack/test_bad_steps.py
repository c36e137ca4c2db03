"""Forward passes that hang or raise."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from paceline_services.transport import open_channel
from tests.services.eventually import eventually
from tests.stack.gate import holding
from tests.stack.harness import drafting, failure
from tests.stack.prompts import prompt_of, reference

PROMPT = prompt_of(13)


async def test_a_stalled_step_becomes_an_error_and_a_failed_health_check_until_it_ends(tiny):
    async with drafting(tiny(), tiny()) as stack, open_channel(stack.verifier.address) as channel:
        decoder, statuses = stack.verifier.service.api.loaded.decoder, health_pb2.HealthCheckResponse

        async def health():
            return (await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())).status

        decoder._step_timeout = 0.05  # only now, or a busy machine could stall the warm-up
        with holding(stack):
            error = await failure(stack.generate(PROMPT))
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            assert "--step-timeout" in error.details()
            assert await health() == statuses.NOT_SERVING
            assert (await stack.status())[0].detail == "a step has stalled"
            decoder._step_timeout = 60
        await eventually(lambda: stack.gateway.lifecycle.ready)
        assert await health() == statuses.SERVING
        assert (await stack.generate(PROMPT)).tokens == reference(tiny(), PROMPT)


async def test_a_failed_step_fails_its_requests_and_the_verifier_serves_on(tiny):
    async with drafting(tiny(), tiny()) as stack:
        with holding(stack, lambda spans: 1 / 0):
            assert (await failure(stack.generate(PROMPT))).code() == grpc.StatusCode.INTERNAL
        assert (await stack.generate(PROMPT)).tokens == reference(tiny(), PROMPT)
