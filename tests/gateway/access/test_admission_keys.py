"""API keys on both APIs."""

import logging
from functools import partial

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import generate_latest

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.app import Gateway
from paceline_gateway.http_api import routes
from paceline_gateway.settings import GatewaySettings
from paceline_services.errors import read_error
from paceline_services.network.transport import open_channel
from paceline_services.serving.server import Server
from paceline_services.settings import ServerSettings
from tests.gateway.fake_verifier import FakeVerifier, gateway_over, paused
from tests.gateway.grpc_client import HELLO, STREAM_HELLO, failure, read_all
from tests.gateway.http_client import COMPLETIONS, error_of, http_over
from tests.services.eventually import eventually


def bearer(key):
    return [("authorization", f"Bearer {key}")]


@pytest.fixture
def teams(tmp_path):
    path = tmp_path / "keys"
    path.write_text("sk-red team=red models=tiny concurrency=2\nsk-blue team=blue\n")
    return {"api_key_file": str(path)}


async def test_every_rpc_needs_a_key_and_health_needs_none():
    fake = FakeVerifier()
    async with gateway_over(fake, api_keys=("first", "second")) as stack:
        for method in pb.DESCRIPTOR.services_by_name["GenerationService"].methods:
            kind = getattr(pb, method.input_type.name)
            request = kind(prompt="x") if "prompt" in method.input_type.fields_by_name else kind()
            rpc = partial(getattr(stack.stub, method.name), request)
            finish = read_all if method.server_streaming else lambda call: call
            for wrong in (
                [],
                bearer(""),
                bearer("firs"),
                bearer("firsts"),
                [("authorization", "Basic first")],
            ):
                error = await failure(finish(rpc(metadata=wrong)))
                assert error.code() == grpc.StatusCode.UNAUTHENTICATED
            for right in (bearer("first"), [("authorization", "bearer  second")]):
                assert await finish(rpc(metadata=right))
        async with open_channel(stack.gateway.address) as channel:
            reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    assert len(fake.requests) == 4


async def test_every_route_needs_a_key_but_health_and_the_pages():
    async with http_over(FakeVerifier(), api_keys=("secret",)) as stack:
        described = routes.app.openapi()["paths"]
        for path, (method,) in described.items():
            if path != "/health":
                ask = partial(stack.http.request, method, path.format(model="tiny"), json={"prompt": "x"})
                for wrong in ([], bearer("wrong"), [("authorization", "Bearer é".encode())]):
                    response = await ask(headers=wrong)
                    if path.startswith("/v1/messages"):
                        assert (response.status_code, response.json()["type"]) == (401, "error")
                    else:
                        assert error_of(response, 401)["code"] == "invalid_api_key"
                    assert response.headers["www-authenticate"] == "Bearer"
                assert (await ask(headers=bearer("secret"))).status_code in (200, 400)
        for path in ("/health", "/", "/docs", "/openapi.json", "/static/api.js"):
            assert (await stack.http.get(path)).status_code == 200
        assert (await stack.http.get("/static/%2e%2e/v1/models")).status_code == 404


async def test_a_key_sees_and_uses_only_its_models(teams):
    async with http_over(FakeVerifier(), FakeVerifier("other"), **teams) as stack:
        red, stub = bearer("sk-red"), stack.stub
        assert (await stub.Generate(HELLO, metadata=red)).model == "tiny"
        assert [each.id for each in (await stub.ListModels(pb.ListModelsRequest(), metadata=red)).models] == [
            "tiny"
        ]
        assert len((await stub.GetStatus(pb.GetStatusRequest(), metadata=red)).verifiers) == 1
        for model in ("other", "unserved"):
            error = await failure(stub.Generate(pb.GenerateRequest(model=model, prompt="x"), metadata=red))
            assert error.code() == grpc.StatusCode.PERMISSION_DENIED
            error_of(await stack.http.get(f"/v1/models/{model}", headers=red), 403)
        assert len((await stack.http.get("/v1/models", headers=bearer("sk-blue"))).json()["data"]) == 2


async def test_a_key_at_its_limit_is_refused_on_both_apis_and_holds_up_no_other(teams):
    fake = paused()
    async with http_over(fake, **teams) as stack:
        red = bearer("sk-red")
        calls = [
            stack.stub.GenerateStream(STREAM_HELLO, metadata=key) for key in (red, red, bearer("sk-blue"))
        ]
        await eventually(lambda: fake.open_calls == 3)
        error = read_error(await failure(stack.stub.Generate(HELLO, metadata=red)))
        assert (error.status, error.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)
        response = await stack.http.post(COMPLETIONS, json={"prompt": "x"}, headers=red)
        assert "limit of 2 open requests" in error_of(response, 429)["message"]
        assert response.headers["retry-after"] == "1"

        calls[0].cancel()
        await eventually(lambda: fake.open_calls == 2)
        fake.resume.set()
        response = await stack.http.post(COMPLETIONS, json={"prompt": ["x"] * 5}, headers=red)
        assert len(response.json()["choices"]) == 5


async def test_teams_have_their_own_cache_salts_which_no_client_can_give(teams):
    fake = FakeVerifier()
    async with gateway_over(fake, **teams) as stack:

        async def salt(key, given=""):
            await stack.stub.Generate(pb.GenerateRequest(prompt="x", cache_salt=given), metadata=bearer(key))
            return fake.requests[-1].request.cache_salt

        red = await salt("sk-red")
        assert red == await salt("sk-red")
        assert len({"", red, await salt("sk-blue"), await salt("sk-blue", "red")}) == 4
        assert await salt("sk-red", "own") == "own"
        assert (await failure(salt("sk-blue", red))).code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_metrics_name_teams_and_neither_they_nor_logs_hold_a_clients_text(teams, caplog):
    caplog.set_level(logging.INFO, "paceline_gateway")
    async with http_over(FakeVerifier(), **teams) as stack:
        await stack.stub.Generate(pb.GenerateRequest(prompt="private"), metadata=bearer("sk-red"))
        await stack.http.post(COMPLETIONS, json={"prompt": "private"}, headers=bearer("sk-wrong"))
        await stack.http.post(
            COMPLETIONS, json={"prompt": "x", "model": "private"}, headers=bearer("sk-blue")
        )
        await stack.http.get("/private")
    page = generate_latest(stack.gateway.registry).decode()
    assert 'code="OK",method="Generate",model_name="tiny",team="red"} 1' in page
    assert 'code="UNAUTHENTICATED",method="/v1/completions",model_name="",team=""} 1' in page
    assert not [word for word in ("private", "sk-") if word in page + caplog.text]


@pytest.mark.parametrize(
    ("host", "keys", "warned"), [("0.0.0.0", (), True), ("0.0.0.0", ("k",), False), ("127.0.0.1", (), False)]
)
async def test_listening_beyond_loopback_without_a_key_is_warned_of(caplog, monkeypatch, host, keys, warned):
    async def open_nothing(*_):
        return 0

    monkeypatch.setattr(Server, "_open", open_nothing)
    server = Server(ServerSettings(host=host))
    Gateway(GatewaySettings(verifiers=(), api_keys=keys), server)
    await server.start()
    assert ("give --api-key" in caplog.text) == warned
