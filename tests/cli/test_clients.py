import asyncio
import json
import socket
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from paceline.v1 import generation_pb2 as pb
from paceline_cli.main import main
from tests.gateway.fake_verifier import FakeVerifier, gateway_over


async def paceline(fake, *arguments):
    async with gateway_over(fake) as stack:
        # A process of its own: gRPC does not take well to two event loops in one.
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, "-m", "paceline_cli", *arguments, "--address", stack.gateway.address],
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        stdout, stderr = await process.communicate()
    return SimpleNamespace(status=process.returncode, stdout=stdout.decode(), stderr=stderr.decode())


@pytest.mark.parametrize(
    ("template", "flags", "expected"),
    [(True, [], "chat"), (True, ["--raw"], "prompt"), (False, [], "prompt")],
)
async def test_generate_chats_with_a_model_that_has_a_template(template, flags, expected):
    fake = FakeVerifier(has_chat_template=template)
    result = await paceline(fake, "generate", "hi", *flags)
    assert result.stdout == "one two three\n"
    assert "3 tokens" in result.stderr
    assert "50% of drafts accepted" in result.stderr
    assert fake.requests[0].request.WhichOneof("input") == expected


async def test_generate_sends_only_the_options_that_are_given():
    fake = FakeVerifier()
    await paceline(fake, "generate", "hi", "--temperature=0", "--seed=0", "--stop=a", "--no-speculation")
    request = fake.requests[0].request
    assert request.sampling == pb.SamplingOptions(temperature=0, seed=0, stop=["a"])
    assert request.speculation == pb.SpeculationOptions(enabled=False)


async def test_model_text_cannot_control_the_terminal():
    result = await paceline(FakeVerifier(words=["\x1b", "]0;title\x07", "\r\n"]), "generate", "hi")
    assert result.stdout == "\\x1b]0;title\\x07\\r\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "hi", "--model", "other"], "the served models are: tiny"),
        (["generate", "hi", "--temperature", "-1"], "sampling.temperature must be"),
        (["generate", "hi", "--max-tokens", str(2**40)], "cannot be encoded"),
        (["bench", "--temperature", "nan", "--concurrency", "2"], "sampling.temperature must be"),
    ],
)
async def test_a_refused_request_shows_the_reason_and_no_traceback(arguments, message):
    result = await paceline(FakeVerifier(), *arguments)
    assert result.status != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", [["generate", "hi"], ["status"], ["health"], ["bench"]])
def test_without_a_server_a_client_says_how_to_start_one(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = CliRunner().invoke(main, [*command, "--address", f"127.0.0.1:{unused.getsockname()[1]}"])
    assert result.exit_code == 1
    assert "paceline up" in result.stderr


@pytest.mark.parametrize(("ready", "status", "word"), [(True, 0, "SERVING"), (False, 1, "NOT_SERVING")])
async def test_health_gives_an_exit_status(ready, status, word):
    result = await paceline(FakeVerifier(ready=ready), "health")
    assert (result.status, result.stdout) == (status, f"{word}\n")


async def test_status_shows_why_a_proposer_was_refused():
    refused = pb.ProposerStatus(
        address="pool:1", state=pb.PROPOSER_STATE_REFUSED, detail="2 ids differ: [b]\x1b"
    )
    fake = FakeVerifier(backend="fast kernels", proposers=[refused])
    text = (await paceline(fake, "status")).stdout
    for expected in ("1 of 1 verifiers ready", "fast kernels", "pool:1: refused", "2 ids differ: [b]\\x1b"):
        assert expected in text
    (verifier,) = json.loads((await paceline(fake, "status", "--json")).stdout)["verifiers"]
    assert verifier["proposers"][0]["state"] == "PROPOSER_STATE_REFUSED"


async def test_bench_reports_as_a_table_and_as_json():
    fake = FakeVerifier(weight_bytes=10**9, kv_bytes_used=10**8, resident_memory_bytes=2 * 10**9)
    table = (await paceline(fake, "bench")).stdout
    for expected in ("Decode", "Outputs: identical", "ABOVE the bound of 1.90 GB"):
        assert expected in table
    report = json.loads((await paceline(fake, "bench", "--json", "--concurrency=4")).stdout)
    assert (report["model"], report["num_prompts"], report["outputs_identical"]) == ("tiny", 8, True)
    assert (report["on"]["acceptance_rate"], report["off"]["acceptance_rate"]) == (0.5, None)
