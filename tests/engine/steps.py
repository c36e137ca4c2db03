"""A few steps with everything in them: chunks, a batch, a tree, and an accepted branch."""

import numpy as np

from paceline_engine.batch import Span
from paceline_engine.tree import ROOT
from tests.engine.running import branch, moves_of, random_tokens, reference_logits

_LONG, _SHORT, _NODES = random_tokens(70), random_tokens(9, seed=2), random_tokens(5, seed=1)
_PARENTS, _ACCEPTED, _PAGES = (ROOT, ROOT, 0, 1, 3), [1, 3, 4], [7, 2, 5]


def run_steps(runner, after_each=lambda: None):
    def run(*spans, moves=None):
        logits = runner.run(spans, moves).host_logits()
        after_each()
        return logits

    run(Span(_LONG[:5], 0, _PAGES, outputs=0))
    logits = run(Span(_SHORT, 0, [1]), Span(_LONG[5:] + _NODES, 5, _PAGES, _PARENTS, outputs=70))
    logits += run(Span([42], 73, _PAGES), Span([43], 9, [1]), moves=moves_of(_PAGES, 70, _ACCEPTED))
    return np.concatenate(logits)


def expected_of_steps(reference, size):
    paths = [_LONG + branch(_NODES, _PARENTS, node) for node in range(len(_NODES))]
    rows = [reference_logits(reference, _SHORT)[-1:], reference_logits(reference, _LONG)[5:]]
    rows += [reference_logits(reference, path)[-1:] for path in (*paths, [*paths[-1], 42], [*_SHORT, 43])]
    return np.concatenate(rows)[:, :size]
