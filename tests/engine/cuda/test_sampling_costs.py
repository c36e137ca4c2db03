"""What sampling on the device launches, copies and compiles."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from paceline_engine.backends.cuda.kernels import logits as logit_kernels
from paceline_engine.backends.cuda.kernels import sampling, thresholds
from paceline_engine.backends.cuda.sampling import DeviceSampler
from paceline_engine.backends.cuda.uploads import Uploads
from paceline_engine.batch import StepOutput
from paceline_engine.sampling.sampler import Sampling
from tests.engine.cuda.compiling import check_compiles
from tests.engine.cuda.test_sampling import FILTERED, GREEDY, PENALTIES, SMALL, TREE, WARM, Masks, request_of

pytestmark = pytest.mark.triton

KERNELS = {
    "_penalise": logit_kernels._penalise,
    "_find_peaks": thresholds._find_peaks,
    "_add_weights": thresholds._add_weights,
    "_rank_chunks": sampling._rank_chunks,
    "_merge_chunks": sampling._merge_chunks,
}
ROUND_TRIP = {"uploads": 1, "launches": 2, "read-backs": 1}


class Costs(Counter):
    largest_read = 0  # in numbers

    def taken(self):
        counts = dict(self)
        self.clear()
        return counts


@pytest.fixture
def costs(monkeypatch):
    costs, send, read = Costs(), Uploads._send, torch.Tensor.cpu

    def reading(tensor):
        costs["read-backs"] += 1
        costs.largest_read = max(costs.largest_read, tensor.numel())
        return read(tensor)

    monkeypatch.setattr(Uploads, "_send", lambda uploads: (costs.update(["uploads"]), send(uploads)))
    monkeypatch.setattr(torch.Tensor, "cpu", reading)
    for kernel in KERNELS.values():
        monkeypatch.setattr(kernel, "pre_run_hooks", [lambda *_, **__: costs.update(["launches"])])
    return costs


def step(logits, requests, sampler=None):
    """Every span has all the rows."""
    rows = [range(len(logits))] * len(requests)
    sampler = sampler or DeviceSampler(logits.device, Uploads(logits.device))
    return sampler.prepare(requests, rows)(StepOutput(logits, rows))


@pytest.fixture
def logits(device):
    """Token 8 wins every row."""
    logits = torch.linspace(0, 1, SMALL, device=device).repeat(5, 1)
    logits[:, 8] = 50
    return logits


@pytest.mark.parametrize(
    ("how", "penalties", "launches"),
    [
        (GREEDY, None, 2),
        (WARM, None, 2),
        (Sampling(1, min_p=0.1), None, 3),
        (Sampling(1, top_p=0.9), None, 6),
        (FILTERED, replace(PENALTIES, min_tokens=9), 10),
    ],
    ids=["greedy", "temperature", "min-p", "top-p", "everything"],
)
def test_a_step_is_one_upload_and_one_small_read_back_whatever_the_batch(
    logits, costs, how, penalties, launches
):
    for spans, paths in (1, [()]), (2, TREE.paths()[:3]):
        requests = [request_of(how, paths, penalties, logprobs=2) for _ in range(spans)]
        for samples in step(logits, requests):
            for row in range(len(paths)):
                assert samples.logprob(row, samples.top(row)[0][0], 2).token == 8
        assert costs.taken() == ROUND_TRIP | {"launches": launches}
        assert costs.largest_read == spans * len(paths) * 2 * 8


def test_preparing_sends_nothing(device, costs):
    DeviceSampler(device, Uploads(device)).prepare([request_of(FILTERED, penalties=PENALTIES)], [range(1)])
    assert not costs


def test_a_prompt_is_scored_in_one_round_trip(logits, costs):
    (samples,) = step(logits, [request_of(paths=[])])
    assert not costs
    assert len(samples.prompt_logprobs(0, [1, 2, 3, 4, 5], 2)) == 5
    assert costs == ROUND_TRIP


def test_the_late_masks_of_all_drafts_take_one_round_trip(logits, costs):
    grammar, paths = Masks(), TREE.paths()[:3]
    spans = step(logits, [request_of(WARM, paths, grammar=grammar, optional_grammar=True) for _ in range(2)])
    costs.clear()
    grammar.known = {paths[1]: ([20], False), paths[2]: ([21], False)}
    assert [samples.top(row)[0][0] for samples in spans for row in range(3)] == [8, 20, 21] * 2
    assert costs == ROUND_TRIP


def test_a_late_mask_costs_the_target_a_round_trip_only_if_it_rules_out_the_winner(logits, costs):
    grammar, paths = Masks(), TREE.paths()[:2]
    (samples,) = step(logits, [request_of(WARM, paths, grammar=grammar, tokens_only=True)])
    costs.clear()
    grammar.known = {paths[0]: ([8, 20], False), paths[1]: ([20], False)}
    assert (samples.top(0)[0][0], costs.taken()) == (8, {})
    assert (samples.top(1)[0][0], costs.taken()) == (20, ROUND_TRIP)


def test_rejection_sampling_reads_back_only_a_few_numbers(logits, costs):
    (samples,) = step(logits, [request_of(WARM, TREE.paths())])
    costs.clear()
    assert all(samples.sparse_distribution(row, 4).tokens[0] == 8 for row in range(5))
    assert costs.taken() == ROUND_TRIP
    assert samples.split(1, [2, 8]).probabilities[1] > 0.99
    assert costs.taken() == {"uploads": 1, "read-backs": 1}
    assert costs.largest_read == 5 * 12


def sample_real_vocabularies():
    def variants():
        return sum(len(cache[0]) for kernel in KERNELS.values() for cache in kernel.device_caches.values())

    device = torch.device("cpu")  # a tensor on the meta device cannot be read back
    sampler = DeviceSampler(device, Uploads(device))
    for width, stride in (128256, 128256), (151665, 152064), (262144, 262144):
        logits = torch.empty(16, stride)[:, :width]
        sampler.warm_up(logits[:1])
        warm = variants()
        for how in GREEDY, Sampling(1, min_p=0.1), FILTERED:
            for rows, count in (1, 1), (3, 6), (16, 16):
                for penalties in None, PENALTIES:
                    step(logits[:rows], [request_of(how, [(1,)] * rows, penalties, count=count)], sampler)
        assert variants() == warm, "a step compiled what the warm-up had not"


def test_the_kernels_compile_without_spills_and_the_warm_up_compiles_them_all():
    assert check_compiles(sample_real_vocabularies) == KERNELS.keys()
