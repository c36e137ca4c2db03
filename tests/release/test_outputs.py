"""Today's tokens and logprobs against the release's."""

import json

import pytest
import torch

from tests.release.golden import FILE, MODELS, outputs, outputs_of_release, save_model
from tests.stack.harness import engine, serve


async def outputs_of_today(folder, name):
    """An fp32 model needs no flag."""
    _, dtype, quantization = MODELS[name]
    flags = engine(
        quantization=quantization, activation_dtype="auto" if dtype == torch.float32 else "float32"
    )
    async with serve(save_model(folder, name), engine=flags) as stack:
        return await outputs(stack)


@pytest.mark.parametrize("name", MODELS)
async def test_tokens_and_logprobs_are_those_recorded(tmp_path, name):
    """torch computes the rotary table, whose last bits may depend on the processor."""
    golden = json.loads(FILE.read_text())
    for case, result in (await outputs_of_today(tmp_path, name)).items():
        assert result["tokens"] == golden[f"{name} {case}"]["tokens"], case
        assert result["logprobs"] == pytest.approx(golden[f"{name} {case}"]["logprobs"], abs=2e-3), case


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", [name for name in MODELS if name != "gpt2"])
async def test_the_fused_path_gives_the_releases_bits(built_release, tmp_path, name):
    assert await outputs_of_today(tmp_path, name) == await outputs_of_release(built_release, tmp_path, name)
