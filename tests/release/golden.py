"""The models and requests of golden.json. To record it from the release: python -m tests.release.golden"""

import asyncio
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from paceline.v1 import generation_pb2 as pb
from tests.release.checkout import build_kernels, extract, python_of
from tests.stack.harness import request
from tests.stack.models import editing
from tests.stack.processes import client_of, started
from tests.tiny import reference_model, save_tiny

FILE = Path(__file__).with_name("golden.json")
# The family, its weights' type, and --quantization. All but GPT-2 run on the fused path.
MODELS = {
    "llama": ("llama", torch.float32, "none"),
    "qwen2-bf16": ("qwen2", torch.bfloat16, "none"),
    "qwen3-fp16": ("qwen3", torch.float16, "none"),
    "mistral-int8": ("mistral", torch.bfloat16, "int8"),
    "gpt2": ("gpt2", torch.float32, "none"),
}
_PROMPT = [(7 * at * at + 3) % 250 for at in range(45)]
_SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 6}
REQUESTS = {
    "greedy": (_PROMPT, {}),
    "sampled": (_PROMPT, {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.02, "seed": 1}),
    "penalised": ("one two", {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logit_bias": {9: 2}}),
    "chat": (pb.Chat(messages=[{"role": "user", "content": "one two"}]), {"temperature": 1, "seed": 2}),
    "schema": ("one", {"structured_output": {"json_schema": json.dumps(_SCHEMA)}}),
}


def save_model(folder, name, **config):
    """RandomState gives the same numbers in every version and on every processor, unlike torch."""
    family, dtype, _ = MODELS[name]
    dice = np.random.RandomState(0)
    with editing(save_tiny(folder, family, **config)) as model:
        for key, parameter in sorted(model.named_parameters()):
            is_gain = parameter.ndim == 1 and key.endswith("weight")
            parameter.copy_(torch.from_numpy(dice.uniform(-0.3, 0.3, parameter.shape) + is_gain))
    reference_model(folder).to(dtype).save_pretrained(folder)
    return str(folder)


async def outputs(client):
    results = {}
    for name, (prompt, options) in REQUESTS.items():
        (choice,) = (
            await client.stub.Generate(request(prompt, logprobs=0, max_tokens=16, **options))
        ).choices
        results[name] = {
            "tokens": list(choice.token_ids),
            "logprobs": [each.logprob for each in choice.logprobs],
        }
    return results


async def outputs_of_release(release, folder, name):
    """`folder` has the model."""
    flags = f"--quantization={MODELS[name][2]}", "--threads=1", "--device=cpu"
    with started(
        folder, "up", str(folder), *flags, command=(*python_of(release), "-m", "paceline_cli")
    ) as up:
        up.wait_until(lambda: "Paceline is ready" in up.output)
        async with client_of(up) as client:
            return await outputs(client)


async def record():
    with TemporaryDirectory() as scratch:
        release, lines = build_kernels(extract(Path(scratch) / "release")), []
        for name in MODELS:
            save_model(folder := Path(scratch) / name, name)
            for case, result in (await outputs_of_release(release, folder, name)).items():
                result["logprobs"] = [round(each, 5) for each in result["logprobs"]]
                lines.append(f'  "{name} {case}": {json.dumps(result)}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    FILE.write_text(asyncio.run(record()))
