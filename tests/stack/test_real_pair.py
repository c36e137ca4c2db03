"""`paceline up` with gpt2 and distilgpt2, as three processes."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from paceline.v1 import generation_pb2 as pb
from tests.stack.processes import client_of, paceline, started
from tests.stack.prompts import accepted, reference

pytestmark = pytest.mark.slow

TARGET, DRAFT = "openai-community/gpt2", "distilbert/distilgpt2"
OPENINGS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, in a village by the sea,",
    "1, 2, 3,",
]
PROMPTS = [
    lead + opening
    for lead in ("", "Note: ", "Chapter 2\n\n", "She wrote this down. ")
    for opening in OPENINGS
]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(TARGET)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    # A fixed budget, so that drafts are verified however busy the machine is.
    flags = [
        "--speculation-budget=fixed",
        "--num-speculative-tokens=5",
        "--max-draft-wait=60",
        "--device=cpu",
    ]
    with started(tmp_path_factory.mktemp("up"), "up", TARGET, "--draft", DRAFT, *flags) as process:
        process.wait_until(lambda: "Paceline is ready" in process.output)
        yield process


async def test_greedy_output_is_that_of_transformers_alone_and_in_a_batch(up, tokenizer):
    expected = [reference(TARGET, tokenizer.encode(prompt), 16) for prompt in PROMPTS]
    async with client_of(up) as client:
        for speculation in ({"drafts": [DRAFT]}, None, False):
            alone = await client.generate(PROMPTS[0], max_tokens=16, speculation=speculation)
            assert (alone.tokens, alone.text) == (expected[0], tokenizer.decode(expected[0]))
            batch = await client.together(PROMPTS, max_tokens=16, speculation=speculation)
            assert [each.tokens for each in batch] == expected
            assert bool(accepted([alone])) == bool(accepted(batch)) == (speculation is not False)


async def test_a_seeded_request_is_the_same_with_and_without_drafts(up):
    options = {"temperature": 0.8, "top_p": 0.9, "seed": 0}
    async with client_of(up) as client:
        answers = await client.together(OPENINGS, **options)
        plain = await client.together(OPENINGS, speculation=False, **options)
    assert [each.output for each in answers] == [each.output for each in plain]
    assert accepted(answers)


async def test_an_answer_ends_at_exactly_the_end_of_the_context(up, tokenizer):
    start = tokenizer.encode(" one two three four five six seven" * 146)[:1018]
    text = start + reference(TARGET, start, 6)
    async with client_of(up) as client:
        answers = [await client.generate(text[:length], max_tokens=50) for length in range(1018, 1024)]
    assert [each.tokens for each in answers] == [text[length:] for length in range(1018, 1024)]
    assert {each.finish_reason for each in answers} == {pb.FINISH_REASON_LENGTH}
    assert accepted(answers)


def test_generate_prints_the_targets_text(up, tokenizer):
    result = paceline("generate", PROMPTS[0], "--address", up.address, "--temperature=0", "--max-tokens=16")
    assert result.stdout.rstrip("\n") == tokenizer.decode(
        reference(TARGET, tokenizer.encode(PROMPTS[0]), 16)
    ).rstrip("\n")
    assert "of drafts accepted" in result.stderr


def test_status_and_health_show_a_ready_stack(up):
    status, health = (paceline(command, "--address", up.address) for command in ("status", "health"))
    assert "1 of 1 verifiers ready" in status.stdout
    assert f"ready, with {DRAFT}" in status.stdout
    assert (health.returncode, health.stdout) == (0, "SERVING\n")


def test_bench_compares_speculation_on_with_off(up):
    result = paceline("bench", "--address", up.address, "--num-prompts=2", "--max-tokens=12", "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["outputs_identical"]
    assert report["on"]["acceptance_rate"] > 0
    assert report["off"]["acceptance_rate"] is None


def test_grpcurl_lists_and_calls_the_gateway(up, tokenizer):
    program = shutil.which("grpcurl") or shutil.which(
        "grpcurl", path=Path(__file__).parents[2] / ".tools/grpcurl/bin"
    )
    if not program:
        pytest.skip("grpcurl is not installed")

    def grpcurl(*arguments):
        return subprocess.check_output([program, "-plaintext", *arguments], text=True, timeout=60)

    assert "paceline.v1.GenerationService" in grpcurl(up.address, "list").split()
    request = json.dumps({"prompt": PROMPTS[0], "sampling": {"temperature": 0, "max_tokens": 16}})
    answer = json.loads(grpcurl("-d", request, up.address, "paceline.v1.GenerationService/Generate"))
    expected = reference(TARGET, tokenizer.encode(PROMPTS[0]), 16)
    assert answer["choices"][0]["text"] == tokenizer.decode(expected)
