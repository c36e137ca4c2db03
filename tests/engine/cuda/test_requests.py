"""Requests through a gateway, a verifier and a proposer, with both models on the CUDA backend."""

import json
from unittest.mock import patch

import pytest
import torch

from paceline_engine.backends.cuda.uploads import Uploads
from paceline_engine.batch import Span, StepOutput
from paceline_engine.cost import measure_cost
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.sampling.samples import SampleRequest
from paceline_engine.tree import ROOT, Tree
from tests.engine.running import load
from tests.stack import harness
from tests.tiny import greedy_reference, reference_model

pytestmark = pytest.mark.triton

PROMPT = list(range(40, 60))  # longer than a step may be
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 3, "presence_penalty": 0.5, "max_tokens": 8}


async def test_drafted_answers_are_those_of_transformers_and_of_the_cpu(tiny, on_cuda, monkeypatch):
    target, draft = tiny(), tiny(noise=0.01)
    constrained = {
        "max_tokens": 8,
        "structured_output": {"json_schema": json.dumps({"enum": ["one", "ten"]})},
    }
    async with harness.serve(target) as cpu:
        expected = [await cpu.generate(PROMPT, **options) for options in (SAMPLED, constrained)]

    settings = {"engine": harness.engine(**on_cuda), "draft_engine": on_cuda}
    async with harness.drafting(target, draft, **settings) as stack:
        monkeypatch.setattr(StepOutput, "host_logits", None)
        greedy = await stack.generate(PROMPT, max_tokens=10)
        others = [await stack.generate(PROMPT, **options) for options in (SAMPLED, constrained)]
        assert stack.verifier.service.api.loaded.loop.runner.backend.name == "cuda"

    assert greedy.tokens == greedy_reference(reference_model(target), PROMPT, 10)
    assert greedy.speculation.accepted_tokens >= 4
    assert [each.output for each in others] == [each.output for each in expected]


def test_a_step_makes_one_upload_and_reads_back_only_its_best_tokens(tiny, on_cuda):
    runner, tree = load(tiny(), **on_cuda), Tree((5, 6), (ROOT, ROOT), (0.5, 0.5))
    processors = LogitsProcessors(Penalties(frequency_penalty=1.0), (), ())
    spans = [Span([1, *tree.tokens], 9, [page], tree.parents, 3) for page in range(3)]
    requests = [SampleRequest(Sampling(1.0, top_k=5), processors, 10, tree.paths())] * 3
    downloads = []

    def download(tensor, cpu=torch.Tensor.cpu):
        downloads.append(tensor.numel())
        return cpu(tensor)

    with (
        patch.object(Uploads, "_send", autospec=True, side_effect=Uploads._send) as uploads,
        patch.object(torch.Tensor, "cpu", download),
    ):
        samples = runner.step(spans, requests, {1: 2})
        assert all(each.top(row) for each in samples for row in range(3))
    assert uploads.call_count == 1
    (numbers,) = downloads
    assert numbers <= 9 * 8


def test_the_cost_model_starts_with_a_time_for_each_bucket(tiny, on_cuda):
    cost = measure_cost(load(tiny(), **on_cuda))
    assert list(cost.buckets) == [2, 16]
    assert cost.seconds(3) == cost.seconds(16) != cost.seconds(2)
