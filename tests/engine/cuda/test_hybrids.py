"""Models with recurrent, latent or sliding layers: captured, replayed, and checked at load."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from paceline_engine.backends.cuda import graphs, self_check, step
from paceline_engine.backends.cuda.kernels import attention
from paceline_engine.batch import Span
from paceline_engine.cache.pages import NO_STATE, StateUse
from tests.engine.cuda.test_backend import without_python
from tests.engine.cuda.test_faults import DIFFERS, before, load_any, warnings_of
from tests.engine.hybrids.walks import TEXTS, walk
from tests.engine.ranks import parallel
from tests.engine.running import assert_close, load, run
from tests.hybrids import RECENT
from tests.tiny import save_tiny

pytestmark = pytest.mark.triton


def layers(family, *kinds, **options):
    return RECENT[family] | {"num_hidden_layers": len(kinds), "layer_types": list(kinds)} | options


# As few layers and heads as will do, because the interpreter is slow.
KINDS = {
    "delta": layers("qwen3.5", "linear_attention", "full_attention", linear_num_key_heads=1),
    "convolution": layers("lfm2", "conv", "full_attention"),
    "mamba": layers("granite4", "linear_attention", "full_attention"),
    "latent": RECENT["deepseek-v3"] | {"num_hidden_layers": 1},
    "sliding": {"family": "mistral", "sliding_window": 8, "num_hidden_layers": 1},
}
ROUTED = {
    "qwen3.5-moe": layers("qwen3.5-moe", "full_attention"),
    "lfm2-moe": layers("lfm2-moe", "full_attention", num_dense_layers=0),
    "granite4-moe": layers("granite4-moe", "full_attention"),
    "deepseek-v3-lite": RECENT["deepseek-v3-lite"] | {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "glm4-moe": RECENT["glm4-moe"] | {"num_hidden_layers": 1, "first_k_dense_replace": 0},
}


@pytest.fixture
def one_graph(on_cuda, monkeypatch):
    monkeypatch.setattr(graphs, "_BUCKETS", (16,))
    return on_cuda | {"max_num_seqs": 2}


@pytest.mark.parametrize("kind", KINDS)
def test_trees_commits_and_a_prefix_hit_replay_to_the_logits_of_the_reference(
    tmp_path, one_graph, monkeypatch, kind
):
    name = save_tiny(tmp_path, **KINDS[kind])
    runner, eager = load(name, **one_graph), []
    before(monkeypatch, runner._forward._model, "layers", lambda *given: eager.append(given[0]) or given)
    (rows, hits), (expected, _) = (
        walk(each, TEXTS[:1], 42, seed=3, steps=11) for each in (runner, load(name, "reference"))
    )
    assert hits
    assert all(len(each.tokens) > 16 for each in eager)
    assert bool(runner.pool.side.sliding_pages) == (kind == "sliding")
    assert_close(*(np.stack([logits for _, logits in each]) for each in (rows, expected)))


def two_steps(runner):
    first, second = StateUse(target=0), StateUse(0, 0)
    spans = Span([5, 6], 0, [0], outputs=2, state=first), Span([7], 2, [0], state=second)
    return np.concatenate([run(runner, [span])[0] for span in spans])


@pytest.mark.parametrize("family", ROUTED)
def test_routers_are_captured(tmp_path, on_cuda, monkeypatch, family):
    monkeypatch.setattr(self_check, "row_errors", lambda *arguments: {})
    name = save_tiny(tmp_path, **ROUTED[family])
    runner = without_python(load(name, **on_cuda | {"max_num_batched_tokens": 2}), monkeypatch)
    assert_close(two_steps(runner), two_steps(load(name, "reference")))


def test_a_stage_may_have_only_a_recurrent_layer_only_attention_or_neither(tmp_path, on_cuda):
    if 0 < torch.cuda.device_count() < 3:
        pytest.skip("needs a GPU for each rank")
    options = {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"}
    name = save_tiny(tmp_path, **RECENT["nemotron-h"] | options)
    # These ranks are threads, and torch lets a process capture on only one GPU.
    settings = on_cuda | {"max_num_batched_tokens": 2, "enforce_eager": torch.cuda.is_available()}
    with parallel(name, 1, 3, **settings) as (runner, shares):
        logits = two_steps(runner)
    assert {share.backend.name for share in shares.values()} == {"cuda"}
    assert_close(logits, two_steps(load(name, "reference")))


def in_states(patch, change):
    """Changes what the kernels are told that each span does with its states."""

    def changed(spans, tables):
        return [replace(span, state=change(span.state)) for span in spans], tables

    before(patch, step, "plan_states", changed)


def other_nodes_are_replayed(patch):
    in_states(patch, lambda use: use._replace(kept=range(len(use.kept))))


def a_state_is_saved_a_token_late(patch):
    in_states(patch, lambda use: use._replace(saves=[(at + 1, state) for at, state in use.saves]))


def the_target_is_read_for_the_source(patch):
    in_states(patch, lambda use: use if use.source == NO_STATE else use._replace(source=use.target))


def the_rotary_part_of_a_key_is_lost(patch):
    patch.setattr(attention, "key_parts", lambda spec: (spec.value_size, 0))


FAULTS = {
    other_nodes_are_replayed: ("delta", "a step that replays accepted nodes"),
    a_state_is_saved_a_token_late: ("convolution", "a step that resumes from a saved state"),
    the_target_is_read_for_the_source: ("mamba", "a step that resumes from a saved state"),
    the_rotary_part_of_a_key_is_lost: ("latent", "a tree"),
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_is_caught_at_load(tmp_path, one_graph, monkeypatch, caplog, fault):
    kind, where = FAULTS[fault]
    fault(monkeypatch)
    name = save_tiny(tmp_path, **KINDS[kind], dtype=torch.bfloat16)  # which has wider limits than fp32
    assert load_any(name, one_graph).backend.name == "reference"
    (warning,) = warnings_of(caplog)
    assert DIFFERS + where in warning
