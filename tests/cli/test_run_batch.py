"""`paceline run-batch`, as a process."""

import asyncio
import json
import signal
import sys

import httpx2
import pytest
from click.testing import CliRunner

from paceline_cli.batch.files import open_output, read_batch
from paceline_cli.batch.sending import Progress, send_all
from paceline_cli.failures import Failure
from paceline_cli.main import main
from paceline_services.network.addresses import reserved_port
from tests.gateway.fake_verifier import FakeVerifier, gateway_over
from tests.services.eventually import eventually
from tests.tiny import byte_tokenizer, greedy_reference, reference_model


def line(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": {"prompt": name} | body})


class Batch:
    def __init__(self, folder):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"

    async def start(self, *flags):
        command = "-m", "paceline_cli", "run-batch", "-i", self.source, "-o", self.target, *flags
        return await asyncio.create_subprocess_exec(sys.executable, *command, stderr=asyncio.subprocess.PIPE)

    async def run(self, *flags):
        process = await self.start(*flags)
        _, said = await process.communicate()
        return process.returncode, said.decode()

    def records(self):
        return (
            [json.loads(each) for each in self.target.read_text().splitlines()]
            if self.target.exists()
            else []
        )


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


async def test_each_line_gets_an_answer_or_an_error_and_a_second_run_tries_only_the_errors(batch):
    lines = [
        line("a\u2028é"),
        "",
        "{oops",
        line("a\u2028é"),
        line("b", temperature=-1),
        line("c", "/v1/embeddings"),
        line("d", stream=True),
    ]
    batch.source.write_text("\r\n".join(lines), "utf-16")
    fake = FakeVerifier()
    async with gateway_over(fake, api_keys=("k",)) as stack:
        flags = "--url", f"{stack.url}/v1", "--api-key", "k", "--concurrency=1"
        status, said = await batch.run(*flags)
        good, *bad = batch.records()
        assert (status, said.splitlines()[-1]) == (0, "1 of 6 answered, 5 failed")
        assert (good["custom_id"], good["response"]["body"]["choices"][0]["text"]) == (
            "a\u2028é",
            "one two three",
        )
        assert [each["error"]["message"][:26] for each in bad] == [
            "line 3: it is not JSON: ke",
            "line 4: line 1 has the sam",
            "temperature must be a fini",
            "line 6: its method must be",
            "line 7: its body must be a",
        ]
        batch.source.write_text("\n".join([lines[0], line("b")]))
        assert (await batch.run(*flags))[1].endswith("2 of 2 answered (1 by an earlier run), 0 failed\n")
        assert (batch.records()[0], len(batch.records()), len(fake.requests)) == (good, 2, 2)

        batch.source.write_text(line("b", max_tokens=1))
        status, said = await batch.run(*flags)
    assert (status, "another request with the custom_id 'b'" in said, len(batch.records())) == (1, True, 2)


async def test_a_stray_byte_or_a_proxys_refusal_fails_only_its_own_line(batch):
    def reply(request):
        return (
            httpx2.Response(413, text="<html>")
            if b"long" in request.content
            else httpx2.Response(200, json={})
        )

    batch.source.write_bytes(f"\xe9\n{line('long')}\n{line('a')}".encode("latin-1"))
    async with httpx2.AsyncClient(
        base_url="http://proxy.test", transport=httpx2.MockTransport(reply)
    ) as client:
        with open_output(batch.target) as output:
            await send_all(client, read_batch(batch.source), output, Progress(3, 0), 1)
    errors = [each["error"] and each["error"]["message"][:20] for each in batch.records()]
    assert errors == ["line 1: it is not UT", "a proxy answered 413", None]


class StallsAtTheThird(FakeVerifier):
    async def Generate(self, request, context):
        self.pause_after = 1 if len(self.requests) == 2 else None
        await super().Generate(request, context)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_no_finished_answer_is_lost_or_asked_for_again_after_an_interruption(batch, number):
    batch.source.write_text("\n".join(map(line, "abcd")))
    fake = StallsAtTheThird()
    async with gateway_over(fake) as stack:
        process = await batch.start("--url", stack.url, "--concurrency=1")
        await eventually(lambda: len(fake.requests) == 3)
        process.send_signal(number)
        await process.communicate()
        assert (process.returncode != 0, len(batch.records())) == (True, 2)
        with batch.target.open("a") as file:
            file.write('{"id": "batch_req_0123", "cus')
        assert (await batch.run("--url", stack.url, "--concurrency=1"))[0] == 0
    assert [each["custom_id"] for each in batch.records()] == list("abcd")
    assert [each.request.prompt for each in fake.requests] == list("abccd")


async def test_a_proxys_refusal_fails_one_line_and_its_loss_of_the_gateway_stops_the_batch(batch):
    statuses = iter([413, 504, 502])
    proxy = httpx2.MockTransport(lambda _: httpx2.Response(next(statuses), html="<h1>Sorry</h1>"))
    batch.source.write_text("\n".join(map(line, "abcd")))
    async with httpx2.AsyncClient(base_url="http://proxy.invalid", transport=proxy) as client:
        with open_output(batch.target) as output, pytest.raises(Failure, match=r"cannot reach .* 502 Bad"):
            await send_all(client, read_batch(batch.source), output, Progress(4, 0), 1)
    assert [each["error"]["code"] for each in batch.records()] == ["proxy_error"] * 2


async def test_another_file_is_not_overwritten_and_a_missing_gateway_is_named(batch):
    batch.source.write_text(line("a"))
    with reserved_port() as port:
        status, said = await batch.run("--url", f"http://127.0.0.1:{port}")
        assert (status, f"cannot reach http://127.0.0.1:{port}" in said, batch.records()) == (1, True, [])
        batch.target = batch.source
        status, said = await batch.run("--url", f"http://127.0.0.1:{port}")
    assert (status, "is not the output of a batch" in said, batch.source.read_text()) == (1, True, line("a"))


@pytest.mark.slow
async def test_with_a_model_it_runs_a_stack_of_its_own(batch, tiny):
    batch.source.write_text(line("one two", model="tiny", temperature=0, max_tokens=6, return_token_ids=True))
    status, said = await batch.run("--model", tiny(), "--served-model-name", "tiny", "--device", "cpu")
    assert status == 0, said
    expected = greedy_reference(reference_model(tiny()), byte_tokenizer().encode("one two"), 6)
    assert batch.records()[0]["response"]["body"]["choices"][0]["token_ids"] == expected


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-to 600", "-to is not one of its flags"),
        ("--model m --ssl-certfile c", "leave --ssl-certfile out"),
        ("--url http://localhost:800o", "--url must be like"),
        ("--url http://localhost:80000", "--url must be like"),
    ],
)
def test_a_bad_flag_is_named_and_those_of_up_are_never_read_as_its_own(flags, cause):
    result = CliRunner().invoke(main, ["run-batch", "-i", "in", "-o", "out", *flags.split()])
    assert (result.exit_code, cause in result.stderr) == (2, True)
