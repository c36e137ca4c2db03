"""Models with recurrent or latent layers, and other recent ones, against transformers."""

from dataclasses import replace

import pytest

from paceline_engine.batch import Span
from paceline_engine.cache.pages import StateUse
from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_engine.loading.skeleton import skeleton_of
from paceline_engine.parallel.config import ParallelConfig
from paceline_engine.parallel.sharding import cut
from tests.engine.hybrids.walks import TEXTS, assert_walks_as_transformers_does
from tests.engine.ranks import parallel
from tests.engine.running import assert_close, load, reference_logits, run, small_settings
from tests.hybrids import HYBRIDS, RECENT
from tests.published import save_published
from tests.tiny import reference_model, save_tiny


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models = {}

    def get(family):
        if family not in models:
            name, plain = save_published(tmp_path_factory.mktemp(family), family)
            models[family] = name, reference_model(plain)
        return models[family]

    return get


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("family", RECENT)
def test_every_row_has_the_logits_of_transformers_through_trees_commits_and_prefix_hits(
    saved, family, backend
):
    name, reference = saved(family)
    assert_walks_as_transformers_does(load(name, backend), reference)


@pytest.mark.parametrize(
    ("family", "tp_size", "pp_size"),
    [*((family, 2, 2) for family in RECENT), ("qwen3.5", 4, 1), ("nemotron-h", 4, 1), ("nemotron-h", 1, 5)],
)
@pytest.mark.slow
def test_ranks_share_heads_and_layers_even_if_a_stage_has_only_one_kind(saved, family, tp_size, pp_size):
    name, reference = saved(family)
    with parallel(name, tp_size, pp_size) as (runner, _):
        assert_walks_as_transformers_does(runner, reference)


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_tiny_models_show_a_state_that_is_one_token_wrong(saved, family):
    """Or the comparisons above would prove little."""
    name, reference = saved(family)
    runner, tokens = load(name), TEXTS[0][:21]
    wrong = 19 if family.startswith("lfm2") else 10
    run(runner, [Span(tokens[:20], 0, [0], state=StateUse(target=0))])
    run(runner, [Span([*tokens[:wrong], 7, *tokens[wrong + 1 : 20]], 0, [1], state=StateUse(target=1))])
    last, expected = Span(tokens[20:], 20, [0]), reference_logits(reference, tokens)[-1:]
    assert_close(run(runner, [replace(last, state=StateUse(source=0))])[0], expected)
    with pytest.raises(AssertionError):
        assert_close(run(runner, [replace(last, state=StateUse(source=1))])[0], expected, 1e-2)


def test_recurrent_heads_that_do_not_divide_among_the_ranks_are_refused(tmp_path):
    name = save_tiny(tmp_path, **HYBRIDS["qwen3.5"] | {"linear_num_value_heads": 6})
    skeleton = skeleton_of(Checkpoint(name, small_settings()), small_settings())
    with pytest.raises(ModelError, match="its 6 recurrent heads do not divide by -tp 4"):
        cut(skeleton, ParallelConfig(tp_size=4))
