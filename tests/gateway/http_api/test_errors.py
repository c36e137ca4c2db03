"""An error's code comes from its structured reason, whatever its message says."""

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from paceline_services.errors import CONTEXT_LENGTH_EXCEEDED, invalid_argument
from tests.gateway.fake_verifier import FakeVerifier
from tests.gateway.http_client import COMPLETIONS, body_for, error_of, http_over


class LegacyVerifier(FakeVerifier):
    """Its field violations have no reason."""

    async def fail(self, context):
        violation = {"field": self.error.field, "description": self.error.message}
        status = status_pb2.Status(code=grpc.StatusCode.INVALID_ARGUMENT.value[0], message=self.error.message)
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
        await context.abort_with_status(rpc_status.to_status(status))


async def code_from(fake):
    async with http_over(fake) as stack:
        return error_of(await stack.http.post(COMPLETIONS, json=body_for(COMPLETIONS)), 400)["code"]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (invalid_argument("prompt", "is too long", CONTEXT_LENGTH_EXCEEDED), "context_length_exceeded"),
        (invalid_argument("prompt", "is wrong, whatever the context"), None),
    ],
)
async def test_the_reason_chooses_the_code(error, code):
    assert await code_from(FakeVerifier(error=error)) == code


@pytest.mark.parametrize(
    ("problem", "code"), [("cannot fit the context", "context_length_exceeded"), ("must not be empty", None)]
)
async def test_a_verifier_that_sends_no_reason_is_understood_by_its_message(problem, code):
    assert await code_from(LegacyVerifier(error=invalid_argument("prompt", problem))) == code
