"""Loads a model on a chosen backend, and compares what it gives with transformers."""

import numpy as np
import pytest
import torch

from paceline_engine import kernels
from paceline_engine.cache.pages import PAGE_SIZE, PageAllocator, PageTable
from paceline_engine.loading import loader
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.settings import EngineSettings
from paceline_engine.tree import ROOT

BACKENDS = ["fused", "packed", "reference"]
EXACT = {"activation_dtype": "float32", "kv_cache_dtype": "float32"}  # to compare with transformers in fp32


def small_settings(**options):
    return EngineSettings(**({"device": "cpu", "threads": 1, "max_num_seqs": 4} | options))


def settings_for(backend, **options):
    """None lets the loader choose. "fused" cannot be forced, so it means "auto", and `load` checks."""
    if backend in ("fused", "packed") and kernels.unavailable:
        pytest.skip(kernels.unavailable)
    return small_settings(backend="auto" if backend in (None, "fused") else backend, **options)


def load(name, backend=None, *, draft=False, head=None, **options):
    settings = settings_for(backend, **options)
    runner = loader.load_runner(Checkpoint(str(name), settings), settings, draft=draft, head=head)
    assert backend in (None, runner.backend.name)
    return runner


def cache_tensors(pool):
    return [tensor for layer in pool.layers for tensor in layer.values()]


def run(runner, spans, moves=None):
    return runner.run(spans, moves).host_logits()


def moves_of(pages, trunk, path):
    """What committing `path` queues, for a tree that follows `trunk` tokens in these pages of any pool."""
    allocator = PageAllocator(0)
    table = PageTable(allocator)
    table.pages, table.cached = list(pages), trunk
    table.commit([0] * PAGE_SIZE * len(pages), path)
    return allocator.moves | {~destination: ~source for destination, source in allocator.moves.items()}


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


@torch.inference_mode()
def reference_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def branch(tokens, parents, node):
    """The tokens from the root down to `node`."""
    return [] if node == ROOT else [*branch(tokens, parents, parents[node]), tokens[node]]


def assert_close(actual, expected, tolerance=1e-4):
    """The tolerance is a part of the largest expected value."""
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max(initial=0) <= tolerance * np.abs(expected).max(initial=0)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
