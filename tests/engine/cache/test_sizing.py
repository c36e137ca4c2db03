from types import SimpleNamespace

import pytest
import torch

from paceline_engine.cache.pool import KVPool
from paceline_engine.cache.sizing import size_cache, size_pool
from paceline_engine.cache.specs import AttentionSpec, RecurrentSpec
from paceline_engine.devices import memory_budget
from paceline_engine.errors import ModelError
from paceline_engine.loading.context import context_length
from paceline_engine.settings import EngineSettings


@pytest.fixture
def pool(monkeypatch):
    """The pages, of 100 bytes each, and the context for a model whose own is 320 tokens."""

    def pool(free_bytes, device="cpu", **options):
        monkeypatch.setattr("paceline_engine.host_limits.free_memory", lambda: free_bytes)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_bytes, 2 * free_bytes))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
        settings = EngineSettings(**options)
        return size_pool(320, 100, memory_budget(torch.device(device), settings, 1), settings)

    return pool


@pytest.mark.parametrize(
    ("limit", "rope", "requested", "context"),
    [
        (4096, "default", None, 4096),
        (4096, "default", 100, 100),
        (None, "default", None, 2048),
        (None, "default", 9000, 9000),
        (4096, "dynamic", None, 4096),
        (4096, "longrope", None, 1024),
        (4096, "yarn", None, 8192),
    ],
)
def test_the_context_ends_where_the_models_positions_do(limit, rope, requested, context):
    rope = {"rope_type": rope, "factor": 8, "original_max_position_embeddings": 1024}
    config = SimpleNamespace(max_position_embeddings=limit, rope_parameters=rope)
    assert context_length(config, requested) == context


@pytest.mark.parametrize(
    ("options", "pages"),
    [
        ({}, 500),
        ({"kv_cache_share": 0.2}, 100),
        ({"kv_cache_memory_bytes": 1999}, 19),
        ({"max_num_seqs": 2}, 22),
        ({"device": "cuda", "max_num_seqs": 100, "kv_cache_share": 0.2}, 800),
    ],
)
def test_the_pool_takes_its_budget_but_no_more_than_sequences_can_use(pool, options, pages):
    assert pool(100_000, **options) == (pages, 320)


def test_an_unset_context_shrinks_to_the_budget_and_says_so(pool, caplog):
    assert pool(600) == (3, 96)
    assert "serving 96 tokens" in caplog.text


def test_a_context_that_was_asked_for_does_not_shrink(pool):
    with pytest.raises(ModelError, match=r"needs 1,000 bytes .* the budget is 300; lower --max-model-len"):
        pool(600, max_model_len=320)


@pytest.mark.parametrize(
    ("device", "budget", "flag"),
    [
        ("cpu", None, "--kv-cache-memory-bytes"),
        ("cuda", None, "--gpu-memory-utilization"),
        ("cuda", 50, "--kv-cache-memory-bytes"),
    ],
)
def test_a_pool_that_is_too_small_names_the_flag_that_limits_it(pool, device, budget, flag):
    with pytest.raises(ModelError, match=f"or raise {flag}$"):
        pool(50, device, kv_cache_memory_bytes=budget)


_FULL, _SLIDING = AttentionSpec(1, 16, 16, None), AttentionSpec(1, 16, 16, 64)  # 4,096 bytes a page each
_RECURRENT = RecurrentSpec(channels=1024, taps=9)  # 163,840 bytes a state


@pytest.mark.parametrize(
    ("specs", "megabytes", "options", "pages", "states", "sliding"),
    [
        ([_FULL, _RECURRENT], 100, {}, 4 * 129, 12, 0),
        ([_FULL, _RECURRENT], 2, {}, 248, 6, 0),
        ([_FULL, _RECURRENT], 0.9, {"max_model_len": 4096}, 139, 2, 0),
        ([_RECURRENT], 0.5, {}, 4 * 129, 3, 0),
        ([_FULL, _SLIDING], 100, {}, 4 * 129, 0, 12 * 3 + 17),
        ([_FULL, *[_SLIDING] * 5], 1.1, {}, 138, 0, 26),  # without sliding pages, a third of the context fits
        ([_FULL, AttentionSpec(1, 16, 16, 4000)], 100, {}, 4 * 129, 0, 0),
    ],
)
def test_states_and_sliding_pages_share_the_budget(specs, megabytes, options, pages, states, sliding):
    settings = EngineSettings(kv_cache_memory_bytes=int(megabytes * 1e6), max_num_seqs=4, **options)
    memory = memory_budget(torch.device("cpu"), settings, 1)
    found, side, context = size_cache(specs, torch.float32, 4096, memory, settings, lambda *own: list(own))
    assert (found, side.states, side.sliding_pages, context) == (pages, states, sliding, 4096)
    pool = KVPool(specs, found, torch.float32, torch.device("cpu"), {}, side)
    assert sum(each.nbytes for layer in pool.layers for each in layer.values()) <= megabytes * 1e6


def test_a_budget_without_room_for_two_states_is_refused():
    settings = EngineSettings(kv_cache_memory_bytes=300_000)
    memory = memory_budget(torch.device("cpu"), settings, 1)
    with pytest.raises(
        ModelError, match=r"524,288 bytes of KV cache beside 327,680 .*raise --kv-cache-memory-bytes"
    ):
        size_cache([_FULL, _RECURRENT], torch.float32, 4096, memory, settings, lambda *own: list(own))
