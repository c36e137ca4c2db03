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
        if arguments[0] not in ("bench", "health"):
            command = [*arguments, "--address", stack.gateway.address]
            result = await asyncio.to_thread(CliRunner().invoke, main, command, catch_exceptions=False)
            return SimpleNamespace(status=result.exit_code, stdout=result.stdout, stderr=result.stderr)
        # These two run an event loop, and gRPC does not take well to two in one process.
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
        (["generate", "hi", "--system", "x"], "need the chat template"),
        (["bench", "--temperature", "nan", "--concurrency", "2"], "sampling.temperature must be"),
    ],
)
async def test_a_refused_request_shows_the_reason_and_no_traceback(arguments, message):
    result = await paceline(FakeVerifier(), *arguments)
    assert result.status != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", [["generate", "hi"], ["chat"], ["status"], ["health"], ["bench"]])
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


async def test_status_marks_translated_drafts_and_lists_the_sources_before_any_request():
    proposer = pb.ProposerStatus(state=pb.PROPOSER_STATE_READY, drafts=["a", "b"], translated_drafts=["b"])
    speculation = pb.SpeculationStatus(available_sources=["a", "b", "history"])
    text = (await paceline(FakeVerifier(proposers=[proposer], speculation=speculation), "status")).stdout
    assert "ready, with a, b (translated)\n  sources   a, b, history\n" in text


async def test_status_has_a_row_for_each_source_unless_the_verifier_is_too_old_to_say():
    used = {"rounds": 40, "acceptance_rate": 0.5, "tokens_per_round": 2.5, "estimated_speedup": 1.75}
    sources = [{"name": "small\x1b", **used}, {"name": "unasked", "estimated_speedup": 1.0}]
    fake = FakeVerifier(
        backend="kernels",
        speculation=pb.SpeculationStatus(total=used, sources=sources),
        recurrent_states_used=1,
        recurrent_states_total=9,
    )
    rows = [" ".join(line.split()) for line in (await paceline(fake, "status")).stdout.splitlines()]
    assert "1 of 9 recurrent states in use" in rows
    assert rows[-3:] == [
        "40 50% 2.50 1.75x small\\x1b",
        "0 - - 1.00x unasked",
        "40 50% 2.50 1.75x all together",
    ]
    (verifier,) = json.loads((await paceline(fake, "status", "--json")).stdout)["verifiers"]
    assert verifier["speculation"]["sources"][0]["estimated_speedup"] == 1.75
    assert "drafting" not in (await paceline(FakeVerifier(backend="kernels"), "status")).stdout


async def test_bench_reports_as_a_table_and_as_json():
    fake = FakeVerifier(weight_bytes=10**9, kv_bytes_used=10**8, resident_memory_bytes=2 * 10**9)
    table = (await paceline(fake, "bench")).stdout
    for expected in ("Decode", "Outputs: identical", "2.00 GB resident, with weights of 1.00 GB and 0.10 GB"):
        assert expected in table
    assert "bound" not in table
    report = json.loads((await paceline(fake, "bench", "--json", "--concurrency=4")).stdout)
    assert (report["model"], report["num_prompts"], report["outputs_identical"]) == ("tiny", 8, True)
    pays = report["decode_speedup"] >= 1.2  # by chance, as the fake takes no time
    assert [each["cause"] for each in report["advice"]] == ([] if pays else ["short_answers", "no_draft"])
    assert (report["on"]["acceptance_rate"], report["off"]["acceptance_rate"]) == (0.5, None)
    assert [(use["bound_bytes"], use["within_bound"]) for use in report["memory"]] == [(1_900_000_000, False)]


@pytest.mark.slow
async def test_bench_runs_a_file_and_writes_rows_json_and_a_plot(tmp_path):
    names = ["[/b] $\\x$ \x1b", "qa", "qa"]
    source, report, plot = (tmp_path / name for name in ("in.jsonl", "out.json", "out.svg"))
    source.write_text(
        "\n".join(json.dumps({"turns": [str(index)], "category": name}) for index, name in enumerate(names))
    )
    fake = FakeVerifier()
    result = await paceline(fake, "bench", f"--prompts={source}", f"--output-json={report}", f"--plot={plot}")
    assert [each.request.prompt for each in fake.requests[2::2]] == ["0", "1", "2"]
    assert "[3/3] qa" in result.stderr
    for shown in (result.stdout, result.stderr, plot.read_text()):
        assert "[/b] $\\x$ \\x1b" in shown
    rows = json.loads(report.read_text())["categories"]
    assert [(row["name"], row["prompts"]) for row in rows] == [(names[0], 1), ("qa", 2)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output-json=absent/out.json"], "cannot write absent/out.json: No such file"),
        (["--plot=out.doc"], "--plot must name"),
        (["--output-json=./in.txt"], "must name different files"),
        (["--prompts=absent.txt"], "absent.txt: No such file"),
        (["--output-json=out.json"], "in.txt, line 3: the prompt has 200 tokens"),
    ],
)
async def test_bench_refuses_before_it_runs_and_leaves_files_alone(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    text = "short\n\n" + "x" * 200
    (tmp_path / "in.txt").write_text(text)
    fake = FakeVerifier()
    async with gateway_over(fake) as stack:
        command = ["bench", "--address", stack.gateway.address, "--prompts=in.txt", *flags]
        result = await asyncio.to_thread(CliRunner().invoke, main, command)
    assert result.exit_code != 0
    assert message in result.stderr
    assert (fake.requests, [path.read_text() for path in tmp_path.iterdir()]) == ([], [text])
