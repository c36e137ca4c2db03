import pytest

from paceline_engine.batch import Span
from tests.engine.loading.editing import TOKENS, refusal
from tests.engine.running import assert_close, load, reference_logits, run
from tests.tiny import reference_model, save_tiny

ORIGINAL, LONG = 20, 40
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": ORIGINAL,
    "short_factor": [1.1] * 8,
    "long_factor": [3.0] * 8,
}
SCALED = {
    "linear": {"rope_parameters": DYNAMIC | {"rope_type": "linear"}},
    "dynamic": {"rope_parameters": DYNAMIC},
    "dynamic-by-layer-type": {
        "family": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {"sliding_attention": dict(DYNAMIC), "full_attention": dict(DYNAMIC)},
    },
    "longrope": {
        "family": "phi3",
        "max_position_embeddings": LONG,
        "original_max_position_embeddings": ORIGINAL,
        "rope_parameters": LONGROPE,
    },
}


@pytest.fixture(scope="module", params=SCALED)
def scaled(request, tmp_path_factory):
    options = {"max_position_embeddings": ORIGINAL} | SCALED[request.param]
    return save_tiny(tmp_path_factory.mktemp("scaled"), **options)


def test_a_long_context_has_its_frequencies_from_the_first_token_on(scaled):
    runner, expected = load(scaled, max_model_len=LONG), reference_logits(reference_model(scaled), TOKENS)
    assert_close(run(runner, [Span(TOKENS[:5], 0, [0], outputs=5)])[0], expected[:5])
    assert_close(run(runner, [Span(TOKENS[5:], 5, [0, 1], outputs=35)])[0], expected[5:])


def test_by_default_the_context_and_its_frequencies_are_the_original_ones(scaled):
    runner, tokens = load(scaled), TOKENS[:ORIGINAL]
    assert runner.max_model_len == ORIGINAL
    logits = run(runner, [Span(tokens, 0, [0], outputs=ORIGINAL)])[0]
    assert_close(logits, reference_logits(reference_model(scaled), tokens))


def test_a_context_beyond_the_scaled_one_is_refused(scaled):
    assert f"more than its context of {LONG} tokens" in refusal(scaled, max_model_len=LONG + 1)


def test_phimoes_scale_does_not_depend_on_how_a_prompt_is_divided(tmp_path):
    rope = LONGROPE | {"short_mscale": 1.0, "long_mscale": 1.5}
    name = save_tiny(
        tmp_path, "phimoe", num_local_experts=2, max_position_embeddings=LONG, rope_parameters=rope
    )
    runner = load(name, max_model_len=LONG)
    whole = run(runner, [Span(TOKENS, 0, [0, 1], outputs=LONG)])[0]
    assert_close(run(runner, [Span(TOKENS[:5], 0, [0], outputs=5)])[0], whole[:5])
