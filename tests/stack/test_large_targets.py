"""The command lines with which other servers crash, as real processes and at a small size."""

import json
from contextlib import contextmanager

import openai
import pytest
from transformers import AutoTokenizer

from paceline.v1 import generation_pb2 as pb
from tests.engine.checkpoints import quantised_checkpoint
from tests.stack.harness import engine, serve
from tests.stack.models import endless, save_padded
from tests.stack.processes import client_of, paceline, started
from tests.stack.prompts import accepted, prompt_of, reference
from tests.tiny import CHAT_TEMPLATE, greedy_reference, reference_model

pytestmark = pytest.mark.slow

# With tiny models speculation never pays, so these tests insist on it.
INSIST = ("--speculation-budget=fixed", "--max-draft-wait=20")


@contextmanager
def served(folder, line):
    with started(folder, "serve", *line.split(), *INSIST) as up:
        up.wait_until(lambda: "Paceline is ready" in up.output)
        yield up
        assert up.interrupt() == 0
        assert up.survivors() == []
        assert "Traceback" not in up.output
        assert "ERROR" not in up.output


async def on_one_rank(model, prompts, engine_changes, **options):
    async with serve(model, engine=engine(**engine_changes)) as stack:
        return [answer.tokens for answer in await stack.together(prompts, speculation=False, **options)]


async def test_a_padded_target_in_fp4_with_its_unpadded_sibling(tiny, tmp_path):
    draft = tiny("qwen2", tokenizer=endless())
    target, prompts = save_padded(tmp_path / "target", draft, rows=128), [prompt_of(13), prompt_of(40)]
    line = f"--model {target} --speculative-model {draft} --num-speculative-tokens 5 -q fp4 --uvloop"
    with served(tmp_path, line) as up:
        async with client_of(up) as client:
            answers = await client.together(prompts, temperature=1, seed=0)
    assert "fp4 weights" in up.output
    expected = await on_one_rank(target, prompts, {"quantization": "fp4"}, temperature=1, seed=0)
    assert [answer.tokens for answer in answers] == expected
    assert max(map(max, expected)) < len(AutoTokenizer.from_pretrained(target))
    assert accepted(answers)


async def test_four_shards_write_past_the_end_of_the_drafts_context(tiny, tmp_path):
    window = {
        "tokenizer": endless(),
        "sliding_window": 8,
    }  # with it, a draft that drops old context stays right
    target, draft = (tiny("mistral", max_position_embeddings=size, **window) for size in (4096, 2048))
    prompt = prompt_of(2040)
    line = f"{target} --tensor-parallel-size 4 --speculative_model {draft} --num_speculative_tokens 5"
    with served(tmp_path, line) as up:
        async with client_of(up) as client:
            answer = await client.generate(prompt, max_tokens=50)
    assert answer.tokens == reference(target, prompt, 50)
    assert answer.speculation.accepted_tokens > 25


async def test_tensor_and_pipeline_parallel_together_with_fp8_weights(tiny, tmp_path):
    target, draft = (tiny(num_hidden_layers=4, noise=noise, tokenizer=endless()) for noise in (0, 0.003))
    config = json.dumps({"model": draft, "num_speculative_tokens": 4}, separators=(",", ":"))
    prompts = [prompt_of(length) for length in (1, 9, 33, 200)]
    with served(tmp_path, f"{target} -tp 2 -pp 2 --quantization fp8 --speculative-config {config}") as up:
        async with client_of(up) as client:
            greedy = await client.together(prompts)
            seeded = await client.together(prompts, temperature=1, seed=3)
            unseeded = await client.together([prompts[1]] * 4, temperature=1)
    assert "threads, -tp 2 -pp 2" in up.output
    for answers, options in ((greedy, {}), (seeded, {"temperature": 1, "seed": 3})):
        expected = await on_one_rank(target, prompts, {"quantization": "fp8"}, **options)
        assert [answer.tokens for answer in answers] == expected
        assert accepted(answers)
    assert len({tuple(answer.tokens) for answer in unseeded}) == 4


@pytest.mark.parametrize("method", ["gptq", "awq"])
async def test_a_quantised_mixtral_on_two_shards_answers_its_first_request(tmp_path, method):
    target = quantised_checkpoint(f"mixtral-{method}", tmp_path / "target", original_names=True)
    (template := tmp_path / "chat.jinja").write_text(CHAT_TEMPLATE)
    line = (
        f"{target} -q {method} --kv-cache-dtype fp8 -tp 2 --api-keys secret --chat-template {template} "
        f"--served-model-name gpt-4o --speculative-model {target} --num-speculative-tokens 3 --enforce-eager "
        "--activation-dtype float32"  # rounding to 8 bits would magnify the difference between -tp 2 and 1
    )
    ask = {"model": "gpt-4o", "temperature": 0.1, "seed": 0, "extra_body": {"return_token_ids": True}}
    with served(tmp_path, line) as up, openai.OpenAI(base_url=f"{up.url}/v1", api_key="secret") as client:
        first = client.completions.create(prompt="", max_tokens=4999, **ask)
        chat = client.chat.completions.create(
            messages=[{"role": "user", "content": "one"}], max_tokens=8, **ask
        )
    precision = {"kv_cache_dtype": "fp8", "activation_dtype": "float32"}
    (expected,) = await on_one_rank(target, [""], precision, temperature=0.1, seed=0, max_tokens=4999)
    assert first.choices[0].token_ids == expected
    assert first.speculation["accepted_tokens"]
    assert chat.usage.completion_tokens


def test_a_shape_that_does_not_divide_is_reported_once(tiny):
    result = paceline("verifier", tiny(), "-tp", "3", "--grpc-port=0", "--metrics-port=0")
    assert result.returncode == 1
    assert result.stderr.count("its 4 attention heads do not divide by -tp 3") == 1


async def test_a_real_mixture_of_experts_says_what_transformers_does():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    async with serve(name, engine=engine(threads=2, kv_cache_dtype="float32", max_model_len=256)) as stack:
        prompt = list(
            (await stack.stub.Tokenize(pb.TokenizeRequest(prompt="One, two, three. One, two,"))).token_ids
        )
        answer = await stack.generate(prompt, max_tokens=8)
    assert answer.tokens == greedy_reference(reference_model(name), prompt, 8)
