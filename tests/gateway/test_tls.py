"""TLS at the gateway, and mutual TLS behind it."""

import ssl
from functools import partial
from pathlib import Path

import grpc
import httpx2
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from paceline import AsyncClient, PacelineError
from paceline.internal.v1 import verifier_pb2, verifier_pb2_grpc
from paceline_gateway.app import Gateway
from paceline_gateway.settings import GatewaySettings
from paceline_services.network.tls import mutual_identity
from paceline_services.network.transport import open_channel
from paceline_services.serving.server import serving
from paceline_services.settings import ServerSettings
from tests.gateway.fake_verifier import FakeVerifier, gateway_over
from tests.gateway.grpc_client import failure
from tests.services.certificates import Authority

STATUS = verifier_pb2.GetStatusRequest()


async def test_both_apis_are_served_with_tls_and_only_with_it(tmp_path):
    authority = Authority(tmp_path)
    certfile, keyfile = authority.issue("127.0.0.1")
    async with gateway_over(FakeVerifier(), ssl_certfile=certfile, ssl_keyfile=keyfile) as stack:
        async with AsyncClient(stack.gateway.address, credentials=authority.trusting) as client:
            assert (await client.generate("x")).text == "one two three"
        async with AsyncClient(stack.gateway.address) as client:
            with pytest.raises(PacelineError, match="UNAVAILABLE"):
                await client.generate("x")
        trusting = ssl.create_default_context(cafile=authority.file)
        async with httpx2.AsyncClient(verify=trusting, trust_env=False) as http:
            assert stack.url.startswith("https://")
            assert (await http.post(f"{stack.url}/v1/completions", json={"prompt": "x"})).status_code == 200
            with pytest.raises(httpx2.TransportError):
                await http.get(stack.url.replace("https", "http"))


async def test_mutual_tls_admits_only_peers_of_the_authority_and_the_health_port_serves_only_health(tmp_path):
    ours, theirs = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs")
    stranger = mutual_identity(ServerSettings(**theirs.mutual("gateway") | {"mtls_ca_certs": ours.file}))
    async with serving(
        FakeVerifier().attach, ServerSettings(health_port=0, **ours.mutual("localhost"))
    ) as verifier:
        for credentials in (None, ours.trusting, stranger.for_channel()):
            async with open_channel(verifier.address, credentials, "localhost") as channel:
                error = await failure(verifier_pb2_grpc.VerifierServiceStub(channel).GetStatus(STATUS))
                assert error.code() == grpc.StatusCode.UNAVAILABLE

        # The certificate must have the name that the gateway was given, not the address behind it.
        for host, ready in (("localhost", True), ("127.0.0.1", False)):
            settings = GatewaySettings(verifiers=(f"{host}:{verifier.grpc_port}",))
            async with (
                serving(partial(Gateway, settings), ServerSettings(**ours.mutual("gateway"))) as gateway,
                AsyncClient(gateway.address) as client,
            ):
                while not (fleet := (await client.status()).verifiers):
                    pass
                assert fleet[0].ready == ready

        async with open_channel(f"127.0.0.1:{verifier.health_port}") as channel:
            for name, status in (("", "NOT_SERVING"), ("liveness", "SERVING")):
                reply = await health_pb2_grpc.HealthStub(channel).Check(
                    health_pb2.HealthCheckRequest(service=name)
                )
                assert reply.ServingStatus.Name(reply.status) == status
            error = await failure(verifier_pb2_grpc.VerifierServiceStub(channel).GetStatus(STATUS))
            assert error.code() == grpc.StatusCode.UNIMPLEMENTED


async def test_one_file_saved_on_windows_may_hold_the_certificate_and_its_key(tmp_path):
    authority = Authority(tmp_path)
    both = "".join(Path(path).read_text() for path in authority.issue("127.0.0.1"))  # noqa: ASYNC240
    (tmp_path / "both.pem").write_text(both, "utf-8-sig", newline="\r\n")
    async with (
        gateway_over(FakeVerifier(), ssl_certfile=str(tmp_path / "both.pem")) as stack,
        AsyncClient(stack.gateway.address, credentials=authority.trusting) as client,
    ):
        assert await client.list_models()
