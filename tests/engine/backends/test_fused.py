from itertools import pairwise

import numpy as np
import pytest

from paceline_engine.batch import Span
from paceline_engine.cache.pages import pages_for
from paceline_engine.tree import ROOT
from tests.engine.checkpoints import dequantised_model, quantised_checkpoint
from tests.engine.running import (
    EXACT,
    assert_close,
    assert_same_bits,
    branch,
    cache_tensors,
    load,
    moves_of,
    random_tokens,
    run,
)
from tests.engine.steps import expected_of_steps, run_steps
from tests.families import FAMILIES, GEMMA_4_WITH_EVERYTHING
from tests.tiny import save_tiny

MODELS = {
    "llama": {"head_dim": 48, "hidden_size": 136, "intermediate_size": 200},
    "short-window": {"family": "mistral", "sliding_window": 5, "num_key_value_heads": 1},
    "long-window": {
        "family": "qwen3",
        "use_sliding_window": True,
        "sliding_window": 45,
        "max_window_layers": 1,
    },
}


def decode_alone(runner, tokens, start=0):
    """A token a step, in the first pages."""
    spans = [Span([token], start + index, range(8)) for index, token in enumerate(tokens)]
    return np.concatenate([run(runner, [span])[0] for span in spans])


class Request:
    """A random trunk and tree, cut into random chunks, and the logits that plain decoding gives them."""

    def __init__(self, rng, runner, free_pages):
        trunk = rng.integers(256, size=rng.integers(1, 170)).tolist()
        nodes = rng.integers(256, size=rng.integers(0, 40)).tolist()
        reach = rng.choice([1, 3, 40])
        parents = [int(rng.integers(max(ROOT, node - reach), node)) for node in range(len(nodes))]
        rows = [decode_alone(runner, trunk)]
        rows += [decode_alone(runner, branch(nodes, parents, n), len(trunk))[-1:] for n in range(len(nodes))]
        self.expected = np.concatenate(rows)

        tokens = trunk + nodes
        pages = [free_pages.pop() for _ in range(pages_for(len(tokens)))]
        cuts = sorted({0, len(tokens), *rng.integers(len(tokens), size=rng.integers(6)).tolist()})
        self.spans = [
            Span(tokens[start:end], start, pages, parents[: max(0, end - len(trunk))], end - start)
            for start, end in pairwise(cuts)
        ]


def random_steps(rng, requests):
    waiting = [(request, list(request.spans)) for request in requests]
    while waiting := [entry for entry in waiting if entry[1]]:
        chosen = rng.permutation(len(waiting))[: rng.integers(1, len(waiting) + 1)]
        yield [(waiting[index][0], waiting[index][1].pop(0)) for index in chosen]


@pytest.mark.parametrize(
    ("kv", "quantization"), [("float32", "none"), ("float16", "none"), ("float16", "int8"), ("fp8", "int4")]
)
@pytest.mark.parametrize("kind", MODELS)
def test_logits_have_the_same_bits_in_any_batch_tree_chunking_thread_count_and_variant(
    tmp_path, native, kind, kv, quantization
):
    runner = load(save_tiny(tmp_path, **MODELS[kind]), "fused", kv_cache_dtype=kv, quantization=quantization)
    assert_same_bits_in_random_steps(native, runner, seeds=5)


@pytest.mark.parametrize(
    ("options", "quantization"),
    [(FAMILIES["qwen2-moe"], "int4"), (FAMILIES["gemma2"], "none"), (GEMMA_4_WITH_EVERYTHING, "int8")],
    ids=["qwen2-moe", "gemma2", "gemma4"],
)
def test_experts_and_gemmas_layers_keep_those_bits_too(tmp_path, native, options, quantization):
    runner = load(save_tiny(tmp_path, **options), "fused", quantization=quantization)
    assert_same_bits_in_random_steps(native, runner, seeds=2)


@pytest.mark.parametrize("nodes", [0, 6])
def test_threads_that_share_one_kv_head_give_the_bits_of_one_thread(tmp_path, native, nodes):
    runner = load(save_tiny(tmp_path, head_dim=512, num_attention_heads=8, num_key_value_heads=1), "fused")
    run(runner, [Span(random_tokens(150), 0, range(5), outputs=0)])
    span = Span(random_tokens(1 + nodes), 150, range(5), (ROOT, ROOT, 0, 1, 1, 3)[:nodes], 1 + nodes)
    (alone,) = run(runner, [span])
    for threads in (2, 3, 7):
        native.set_threads(threads)
        assert_same_bits(run(runner, [span])[0], alone)


def assert_same_bits_in_random_steps(native, runner, seeds):
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        native.set_threads(1)
        free_pages = rng.permutation(runner.pool.pages).tolist()
        requests = [Request(rng, runner, free_pages) for _ in range(4)]
        for step in random_steps(rng, requests):
            native.set_threads(int(rng.integers(1, 6)))
            native.use_variant(rng.choice(native.variants()))
            for (request, span), logits in zip(step, run(runner, [span for _, span in step]), strict=True):
                assert_same_bits(logits, request.expected[span.start : span.end])


# A last-bit difference can round a key to the neighbouring fp16 value.
@pytest.mark.parametrize(("kv", "tolerance"), [("float32", 1e-4), ("float16", 5e-3)])
@pytest.mark.parametrize("kind", MODELS)
def test_logits_are_within_rounding_of_the_reference_backend(tmp_path, kind, kv, tolerance):
    name, rng = save_tiny(tmp_path, **MODELS[kind]), np.random.default_rng(7)
    fused, plain = (load(name, backend, kv_cache_dtype=kv) for backend in ("fused", "reference"))
    free_pages = rng.permutation(plain.pool.pages).tolist()
    for step in random_steps(rng, [Request(rng, fused, free_pages) for _ in range(4)]):
        for (request, span), logits in zip(step, run(plain, [span for _, span in step]), strict=True):
            assert_close(logits, request.expected[span.start : span.end], tolerance)


@pytest.mark.parametrize("fixture", ["mixtral-awq", "mixtral-gptq", "qwen3-moe-compressed-fp8"])
def test_quantised_experts_are_fused(tmp_path, fixture):
    runner = load(quantised_checkpoint(fixture, tmp_path), "fused", **EXACT)
    expected = expected_of_steps(dequantised_model(fixture), runner.vocabulary_size)
    assert_close(run_steps(runner), expected, 1e-3)  # the integer kernels round activations to 16 bits


def test_an_accepted_branch_leaves_the_cache_that_plain_decoding_would(tmp_path):
    runner = load(save_tiny(tmp_path), "fused", kv_cache_dtype="float16")
    trunk, pages = random_tokens(30), [20, 10]
    run(runner, [Span([*trunk, 1, 2, 3, 4, 5], 0, pages, (ROOT, ROOT, 0, 1, 3))])
    (after,) = run(runner, [Span([6], 33, pages)], moves_of(pages, 30, [1, 3, 4]))
    assert_same_bits(after, decode_alone(runner, [*trunk, 2, 4, 5, 6])[-1:])


def test_a_step_that_fails_and_runs_again_applies_its_moves_once(tmp_path):
    runner, trunk, pages = load(save_tiny(tmp_path), "fused"), random_tokens(30), [20, 10]
    run(runner, [Span([*trunk, 1, 2, 3], 0, pages, (ROOT, ROOT, 1))])
    moves = moves_of(pages, 30, [1, 2])  # the first one's source is the second one's destination
    with pytest.raises(IndexError):
        runner.run([Span([10**6], 32, pages)], moves)
    (after,) = run(runner, [Span([6], 32, pages)], moves)
    assert_same_bits(after, decode_alone(runner, [*trunk, 2, 3, 6])[-1:])


def test_what_a_page_held_before_does_not_matter(tmp_path):
    runner, span = load(save_tiny(tmp_path), "fused"), Span(random_tokens(40), 0, [0, 1], outputs=40)
    (fresh,) = run(runner, [span])
    for tensor in cache_tensors(runner.pool):
        tensor[:2] = np.nan
    assert_same_bits(run(runner, [span])[0], fresh)
