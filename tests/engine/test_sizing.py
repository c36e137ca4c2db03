from types import SimpleNamespace

import pytest

from paceline_engine.errors import ModelError
from paceline_engine.settings import EngineSettings
from paceline_engine.sizing import context_length, size_pool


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
    ],
)
def test_the_pool_takes_its_budget_but_no_more_than_sequences_can_use(options, pages):
    assert size_pool(320, 100, 100_000, EngineSettings(**options)) == (pages, 320)


def test_an_unset_context_shrinks_to_the_budget_and_says_so(caplog):
    assert size_pool(320, 100, 600, EngineSettings()) == (3, 96)
    assert "serving 96 tokens" in caplog.text


def test_a_context_that_was_asked_for_does_not_shrink():
    with pytest.raises(ModelError, match=r"needs 1,000 bytes .* the budget is 300; lower --max-model-len"):
        size_pool(320, 100, 600, EngineSettings(max_model_len=320))
