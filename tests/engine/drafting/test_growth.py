from dataclasses import replace

from paceline_engine.drafting.growth import (
    Limits,
    Node,
    as_tree,
    best_nodes,
    leaves_to_grow,
    leaves_to_grow_ahead,
    likely_outcomes,
)
from paceline_engine.tree import ROOT, Tree

LIMITS = Limits(max_depth=8, max_nodes=4, max_children=3, min_value=0.05, min_gain=0.05)


def branch(node, probabilities):
    """Children are named by their path: the second child of 1 is 12."""
    node.children = [Node(node.token * 10 + index, p, node) for index, p in enumerate(probabilities, 1)]
    return node


def grown(probabilities, limits=LIMITS):
    """The tree of a draft that is equally sure everywhere, and the number of steps that it took."""
    root, steps = branch(Node(0), probabilities), 1
    while leaves := leaves_to_grow(root, limits, width=3):
        for leaf in leaves:
            branch(leaf, probabilities)
        steps += 1
    return as_tree(ranked.node for ranked in best_nodes(root, limits)), steps


def test_a_sure_draft_grows_a_chain():
    assert grown([0.97, 0.01, 0.01])[0].tokens == (1, 11, 111, 1111)


def test_an_unsure_draft_grows_wide_and_stops_sooner():
    tree, steps = grown([0.35, 0.3, 0.25])
    assert (tree.tokens, tree.parents) == ((1, 2, 3, 11), (ROOT, ROOT, ROOT, 0))
    assert steps < grown([0.97, 0.01, 0.01])[1]


def test_a_width_of_one_gives_a_chain_however_unsure():
    assert grown([0.5, 0.45], replace(LIMITS, max_children=1, min_gain=0))[0].tokens == (1, 11, 111, 1111)


def test_growth_stops_at_the_depth_limit_and_where_a_step_would_not_pay():
    assert grown([0.97], replace(LIMITS, max_depth=2)) == (Tree((1, 11), (ROOT, 0), (0.97, 0.97)), 2)
    assert grown([0.5], replace(LIMITS, min_gain=0.4))[0].tokens == (1,)


def test_rows_past_the_cheap_ones_go_only_to_nodes_that_are_worth_them():
    limits = replace(LIMITS, max_nodes=8, cheap_nodes=2, marginal_value=0.6)
    assert len(grown([0.7], limits)[0]) == 2
    assert len(grown([0.97], limits)[0]) == 8


def test_the_likeliest_outcomes_are_the_tokens_just_outside_the_verified_tree():
    root = branch(Node(0), [0.6, 0.3])
    branch(root.children[0], [0.75, 0.1])
    verifying = Tree((1,), (ROOT,))
    outcomes = [(round(chance, 2), node.token) for chance, node in likely_outcomes(root, verifying, LIMITS)]
    assert outcomes == [(0.45, 11), (0.3, 2), (0.06, 12)]
    assert [leaf.token for leaf in leaves_to_grow_ahead(root, verifying, LIMITS, width=2)] == [11, 2]
