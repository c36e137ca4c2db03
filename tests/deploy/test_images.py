"""The Dockerfile, without an engine to build it."""

import asyncio
import re

import httpx2
import pytest

from paceline_services.serving.server import serving
from paceline_services.settings import ServerSettings
from tests.deploy import dockerfile
from tests.deploy.programs import ROOT, background, run, wait_for
from tests.gateway.fake_verifier import FakeVerifier

pytestmark = pytest.mark.deploy


def pins(name):
    found = re.findall(r"^([\w.-]+)==(\S+)", (ROOT / name).read_text(), re.MULTILINE)
    return {package.lower().replace("_", "-"): version for package, version in found}


def test_hadolint_has_no_complaint():
    assert run("hadolint", "--failure-threshold=style", "Dockerfile") == ""


@pytest.mark.parametrize("stage", ["gateway", "model-cpu", "model-cuda"])
def test_an_image_runs_as_a_user_that_kubernetes_can_tell_is_not_root(stage):
    assert dockerfile.instructions_of(stage, "USER") == [("USER", "10001:10001")]


def test_the_cuda_image_is_the_cpu_image_with_the_compiler_that_triton_needs():
    cpu, cuda = (
        [each for each in dockerfile.instructions_of(stage) if each[0] != "COPY"]
        for stage in ("model-cpu", "model-cuda")
    )
    compiler, driver, _ = (each for each in cuda if each not in cpu)
    assert all(each in cuda for each in cpu)
    assert "gcc libc6-dev" in compiler[1]
    assert "LD_LIBRARY_PATH" in driver[1]


def test_the_gateway_gets_the_versions_that_the_tests_run_with():
    own, tested = pins("gateway/requirements.txt"), pins("constraints.txt")
    assert {name: tested.get(name) for name, version in own.items()} == own


async def test_the_gateways_stages_give_an_environment_that_serves_without_torch(tmp_path):
    builder = dockerfile.Builder(tmp_path)
    environment = builder.build("gateway") | {"PACELINE_HOST": "127.0.0.1"}
    installed = builder.root / "opt/paceline"
    (packages,) = installed.glob("lib/python*/site-packages")
    assert not {"numpy", "tokenizers", "torch", "transformers"} & {each.name for each in packages.iterdir()}
    assert list(packages.glob("paceline_engine/_native*.so"))  # the model images copy the same layer

    log, program = tmp_path / "gateway.log", installed / "bin/paceline"
    flags = ["--port=0", "--grpc-port=0", "--metrics-port=0", "--api-key=secret"]
    async with serving(FakeVerifier().attach, ServerSettings()) as verifier:
        # The verifier is no collector, but the gateway must start with the packages that tracing needs.
        flags += [f"--verifier={verifier.address}", f"--otlp-traces-endpoint=http://{verifier.address}"]
        with background(log, program, "gateway", *flags, env=environment, cwd=tmp_path) as gateway:

            def settled():  # it may find the verifier before it has announced its own ports
                awaited = ("gRPC on", "is ready with")
                return gateway.poll() is not None or all(each in log.read_text() for each in awaited)

            await asyncio.to_thread(wait_for, settled, log.read_text)
            assert gateway.poll() is None, log.read_text()
            url, address = (re.search(rf"{api} on ([^\s,]+)", log.read_text())[1] for api in ("HTTP", "gRPC"))
            async with httpx2.AsyncClient(base_url=url, trust_env=False) as client:
                body, headers = {"model": "tiny", "prompt": "zero"}, {"authorization": "Bearer secret"}
                answer = await client.post("/v1/completions", json=body, headers=headers)
                assert answer.json()["choices"][0]["text"] == "one two three"
                assert "<title>" in (await client.get("/")).text
            assert run(program, "health", f"--address={address}", env=environment) == "SERVING\n"
