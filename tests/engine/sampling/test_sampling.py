import numpy as np
import pytest
import torch
from scipy import stats
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from paceline_engine import kernels
from paceline_engine.sampling.sampler import (
    Sampling,
    distribution,
    sparse_distribution,
    top_tokens,
    top_tokens_by_sorting,
)

both_forms = pytest.mark.parametrize("form", [top_tokens, top_tokens_by_sorting])


def random_logits(size, seed=0):
    return np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)


def tokens_of(guesses):
    return [token for token, _ in guesses]


def assert_same_guesses(actual, expected):
    assert tokens_of(actual) == tokens_of(expected)
    assert dict(actual) == pytest.approx(dict(expected), rel=2e-4, abs=1e-30)


@pytest.mark.parametrize("size", [1, 2, 15, 16, 17, 257, 5003, 150_000])
def test_the_native_form_equals_the_sorting_form(variant, size):
    rng = np.random.default_rng(size)
    for case in range(12 if size > 10_000 else 150):
        logits = random_logits(size, case)
        if case % 3 == 0:
            logits = logits.round()  # ties, at the filters' edges too
        if case % 4 == 0:
            logits[rng.random(size) < 0.7] = -np.inf
        temperature = rng.choice([0, 1e-6, 0.1, 0.7, 1, 2, 1e6])
        top_k, top_p = rng.choice([0, 0, 1, 3, 50, size, 2**32]), rng.choice([1, 1, 0, 1e-9, 0.51, 0.93])
        how = Sampling(temperature, int(top_k), top_p, int(rng.integers(2**64, dtype=np.uint64)))
        arguments = logits, how, int(rng.integers(10**6)), int(rng.choice([1, 4, 8]))
        assert_same_guesses(top_tokens(*arguments), top_tokens_by_sorting(*arguments))


@pytest.mark.parametrize("temperature", [1e-5, 1e30, 1e300, np.inf])
def test_extreme_temperatures_give_the_same_tokens_in_both_forms(variant, temperature):
    logits, how = random_logits(300), Sampling(temperature, key=3)
    logits[::2] = -np.inf
    assert_same_guesses(top_tokens(logits, how, 0, 3), top_tokens_by_sorting(logits, how, 0, 3))
    assert distribution(logits, how).sum() == pytest.approx(1)


@both_forms
def test_any_number_of_tokens_can_be_asked_for(form):
    logits = random_logits(300)
    assert tokens_of(form(logits, Sampling(), 0, 100)) == np.argsort(-logits)[:100].tolist()


@both_forms
def test_greedy_prefers_the_lower_of_tied_tokens_and_omits_masked_ones(form):
    logits = np.array([1, -np.inf, 2, 2], dtype=np.float32)
    assert tokens_of(form(logits, Sampling(), 0, 4)) == [2, 3, 0]


@pytest.mark.parametrize("how", [Sampling(), Sampling(1.0, 5, 0.9)])
@pytest.mark.parametrize(("where", "value"), [(0, np.nan), (36, np.nan), (9, np.inf), (slice(None), -np.inf)])
def test_unusable_logits_give_no_token(variant, how, where, value):
    logits = random_logits(37)
    logits[where] = value
    assert top_tokens(logits, how, 0) == top_tokens_by_sorting(logits, how, 0) == []
    assert distribution(logits, how) is sparse_distribution(logits, how, 4) is None


def test_sampling_works_without_the_kernels(monkeypatch):
    arguments = random_logits(99), Sampling(0.8, key=1), 4, 3
    expected = top_tokens(*arguments)
    monkeypatch.setattr(kernels, "unavailable", "not built")
    monkeypatch.setattr(kernels, "native", None)
    assert_same_guesses(top_tokens(*arguments), expected)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (1, 1.0), (40, 1.0), (0, 0.9), (0, 1e-4), (20, 0.7)])
def test_filters_agree_with_transformers(top_k, top_p):
    for seed in range(10):
        logits = random_logits(1000, seed)
        scores = torch.tensor(logits).double()[None]
        for warper in TemperatureLogitsWarper(1.3), TopKLogitsWarper(top_k or 1000), TopPLogitsWarper(top_p):
            scores = warper(None, scores)
        np.testing.assert_allclose(distribution(logits, Sampling(1.3, top_k, top_p)), scores[0].softmax(0))


@pytest.mark.parametrize("varied", ["key", "position"])
@pytest.mark.parametrize("top_k", [8, 3])
def test_frequencies_match_the_softmax(varied, top_k):
    logits, draws = np.linspace(1, -1, 8, dtype=np.float32), 10_000
    places = [(index, 0) if varied == "key" else (0, index) for index in range(draws)]
    drawn = [top_tokens(logits, Sampling(0.7, top_k, key=key), position)[0][0] for key, position in places]

    def fit(temperature):
        weights = np.exp(logits[:top_k].astype(np.float64) / temperature)
        return stats.chisquare(np.bincount(drawn), weights / weights.sum() * draws).pvalue

    assert fit(0.7) > 0.001
    assert fit(0.9) < 0.001


@both_forms
def test_padding_the_vocabulary_changes_no_sample(form):
    logits, how = random_logits(1001), Sampling(1.5, 0, 0.95, key=9)
    padded = np.pad(logits, (0, 128), constant_values=-np.inf)
    for position in range(50):
        assert_same_guesses(form(padded, how, position, 3), form(logits, how, position, 3))


@pytest.mark.parametrize(("how", "kept"), [(Sampling(0.7), 8), (Sampling(0.7, top_k=3), 3)])
def test_a_sparse_distribution_is_the_dense_one_over_the_likeliest_tokens(how, kept):
    logits = random_logits(500)
    row, best = sparse_distribution(logits, how, 8), np.argsort(-logits)[:kept]
    dense = distribution(logits, how)[best]
    assert list(row.tokens) == best.tolist()
    assert row.weights == pytest.approx(dense / dense.sum(), rel=1e-6)
    assert list(row.weights) == np.float32(row.weights).tolist()
