"""A head that is wired wrongly only guesses badly, so each is compared with its reference implementation."""

import pytest

from tests.engine.ranks import parallel
from tests.engine.running import load
from tests.heads.cases import CASES, POSITIONS, build
from tests.heads.teacher_forcing import assert_same_logits, exact_head, head_logits


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("name", CASES)
def test_a_heads_logits_are_its_references_at_every_depth(name, backend, tmp_path, caplog):
    case = build(name, tmp_path)
    runner = load(case.target, backend, head=exact_head(case), max_num_seqs=8, max_model_len=64)

    assert_same_logits(head_logits(runner, case.tokens, POSITIONS), case.logits[:, POSITIONS])
    assert "not used" not in caplog.text


@pytest.mark.parametrize(
    ("name", "tp_size", "pp_size", "backend"),
    [
        ("mtp-qwen3.5", 2, 2, None),
        ("mtp-deepseek-v3", 2, 1, None),
        ("eagle3-specforge", 1, 3, None),  # no tap in the first stage
        ("dflash", 2, 2, "packed"),
        ("gemma4-assistant-centroids", 2, 2, None),
    ],
)
@pytest.mark.slow
def test_a_head_gets_the_same_hidden_states_from_several_ranks(name, tp_size, pp_size, backend, tmp_path):
    case = build(name, tmp_path)
    options = {"head": exact_head(case), "max_num_seqs": 8, "max_model_len": 64}

    with parallel(str(case.target), tp_size, pp_size, backend, **options) as (runner, _):
        logits = head_logits(runner, case.tokens, POSITIONS)

    assert_same_logits(logits, case.logits[:, POSITIONS])
