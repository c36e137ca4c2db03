"""Both rules are exact: on a toy vocabulary, every draw of the drafts and of the rule is enumerated."""

import functools
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from paceline_engine.drafting import rejection
from paceline_engine.drafting.calibration import Calibration
from paceline_engine.drafting.ngram import NgramIndex
from paceline_engine.drafting.rejection import shape_parents
from paceline_engine.sampling import samples
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.sampler import Sampling, UnusableLogits, distribution, top_tokens
from paceline_engine.tree import ROOT, Distribution, Tree
from paceline_verifier.core import acceptance
from paceline_verifier.speculation.draft import Draft, Guess, merge
from paceline_verifier.speculation.remote.drawn import DrawnSession
from paceline_verifier.speculation.remote.session import Session
from paceline_verifier.speculation.sources.lookup import Lookup
from tests.verifier.enumeration import outcomes
from tests.verifier.sequences import sequence_of

SIZE, LENGTH = 3, 3  # of the vocabulary, and of the answers compared
TARGET, DRAFT, OTHER_DRAFT = range(3)
HOW = Sampling(temperature=0.7)
EXACT, BIASED = 1e-12, 1e-3  # in total variation
CONTEXT = (1, 2, 0, 1)  # lookup guesses 2, 0


@functools.cache
def logits_of(model, path):
    return np.random.default_rng([model, len(path), *path]).normal(0, 0.6, SIZE).astype(np.float32)


@functools.cache
def chances_of(model, path, how=HOW):
    # The other draft's rows are sparse.
    return distribution(logits_of(model, path), Sampling(0.7, top_k=2) if model == OTHER_DRAFT else how)


def row_of(model, path):
    chances = chances_of(model, path)
    return Distribution(tuple(np.flatnonzero(chances).tolist()), tuple(chances[chances > 0].tolist()))


def samples_of(logits, paths, how, length):
    request = samples.SampleRequest(how, LogitsProcessors(Penalties(), (), ()), length, paths)
    return samples.HostSamples(logits, request)


def verified(tree, how=HOW, length=0):
    return samples_of(np.stack([logits_of(TARGET, path) for path in tree.paths()]), tree.paths(), how, length)


def distance(one_round, how=HOW):
    """Between the target's answers, and those that start with the round and go on plainly."""
    rounds = outcomes(lambda dice: tuple(token for token, _ in one_round(dice))[:LENGTH])
    assert math.isclose(sum(rounds.values()), 1)
    assert max(map(len, rounds)) > 1, "no draft was ever accepted"

    def plainly(answer, start):
        return math.prod(chances_of(TARGET, answer[:at], how)[answer[at]] for at in range(start, LENGTH))

    return (
        sum(
            abs(
                plainly(answer, 0)
                - sum(rounds[answer[:at]] * plainly(answer, at) for at in range(1, LENGTH + 1))
            )
            for answer in itertools.product(range(SIZE), repeat=LENGTH)
        )
        / 2
    )


def drawn(dice, model, branching):
    """What a session holds after a proposer's reply."""
    parents, paths = shape_parents(branching), {ROOT: ()}
    for node, parent in enumerate(parents):
        paths[node] = (*paths[parent], dice.pick(chances_of(model, paths[parent])))
    nodes = list(paths.values())[1:]
    probabilities = tuple(chances_of(model, path[:-1])[path[-1]] for path in nodes)
    tree = Tree(tuple(path[-1] for path in nodes), parents, probabilities)
    return SimpleNamespace(
        _draft=str(model), tree=tree, drawn_from=[row_of(model, path[:-1]) for path in nodes]
    )


def merged(dice, shapes, lookup, *, with_rows=True):
    source = Lookup(NgramIndex(), "lookup", sequence_of(CONTEXT, max_depth=2), Calibration())
    guesses = [source.propose()] if lookup else []
    for model, branching in enumerate(shapes, DRAFT):
        guesses.append(
            (DrawnSession if with_rows else Session).guess(drawn(dice, model, branching), Calibration())
        )
    return merge(guesses, 2)


def reject(draft, dice, how=HOW):
    return rejection.accept(verified(draft.tree, how), draft.tree, draft.drawn_from, dice)


SOURCES = {
    "a chain": ([[1, 1]], False),
    "three draws": ([[3]], False),
    "two chains": ([[2, 1]], False),
    "a fork below the root": ([[1, 2]], False),
    "two drafts": ([[1, 1], [2]], False),
    "lookup": ([], True),
    "two drafts and lookup": ([[1, 1], [1]], True),
}


@pytest.mark.parametrize("how", [HOW, Sampling(1.3, top_k=2)], ids=["whole", "filtered"])
@pytest.mark.parametrize(("shapes", "lookup"), SOURCES.values(), ids=SOURCES)
def test_rejection_is_exact_wherever_the_tree_is_cut(shapes, lookup, how):
    for nodes in range(1, sum(len(shape_parents(shape)) for shape in shapes) + 2 * lookup + 1):

        def one_round(dice, nodes=nodes):
            return reject(merged(dice, shapes, lookup).first(nodes), dice, how)

        assert distance(one_round, how) < EXACT


@pytest.mark.parametrize(("shapes", "lookup"), SOURCES.values(), ids=SOURCES)
def test_coupling_is_exact_even_for_trees_ranked_merged_and_cut_by_their_tokens(monkeypatch, shapes, lookup):
    for nodes in (1, 2, 6):

        def one_round(dice, nodes=nodes):
            # The dice stand for the noise, which makes an exact and independent sample at each position.
            monkeypatch.setattr(
                samples, "top_tokens", lambda row, how, *_: [(dice.pick(distribution(row, how)), 1)]
            )
            draft = merged(dice, shapes, lookup, with_rows=False).first(nodes)
            return acceptance.coupled(verified(draft.tree, HOW, len(CONTEXT)), draft.tree)

        assert distance(one_round) < EXACT


def test_under_the_real_noise_every_possible_tree_gives_a_prefix_of_the_plain_answer():
    """So the draft may know the noise, or be anything else."""
    whole = Tree(tuple(range(SIZE)) * (1 + SIZE), shape_parents([SIZE, SIZE]), (1.0,) * (SIZE + SIZE**2))
    trees = {
        whole.select(itertools.compress(range(len(whole)), mask))
        for mask in itertools.product([0, 1], repeat=len(whole))
    }
    assert len(trees) == (1 + 2**SIZE) ** SIZE
    for how in (Sampling(), *(Sampling(0.7, key=key) for key in range(12))):
        plain = ()
        for position in range(5, 5 + LENGTH):
            plain += (top_tokens(logits_of(TARGET, plain), how, position)[0][0],)
        for tree in trees:
            path = tree.walk(plain)
            choices = acceptance.coupled(verified(tree, how, 5), tree)
            assert list(choices) == list(zip(plain, [*path, None], strict=False))


def children(tokens):
    """Trials under the root, in this order, each said to be drawn from the draft's distribution."""
    count = len(tokens)
    return Draft(
        Tree(tuple(tokens), (ROOT,) * count, (0.5,) * count), drawn_from=(row_of(DRAFT, ()),) * count
    )


def draws(dice, count):
    return [dice.pick(chances_of(DRAFT, ())) for _ in range(count)]


def top_k_children_tested_against_the_softmax(dice):
    return reject(children(np.argsort(-chances_of(DRAFT, ()))[:2].tolist()), dice)


def draws_sorted_by_probability(dice):
    session = drawn(dice, DRAFT, [2])
    return reject(
        merge([Guess("draft", session.tree, session.tree.probabilities, session.drawn_from)], 2), dice
    )


def drawn_without_replacement(dice):
    (first,) = draws(dice, 1)
    rest = chances_of(DRAFT, ()) * (np.arange(SIZE) != first)
    return reject(children([first, dice.pick(rest / rest.sum())]), dice)


def duplicate_draws_merged(dice):
    return reject(children(list(dict.fromkeys(draws(dice, 2)))), dice)


def the_drafts_noise_reused_for_the_residual(dice):
    """One uniform number picks from both distributions, by their cumulative sums."""
    (token,) = draws(dice, 1)
    low, high = np.cumsum([0, *chances_of(DRAFT, ())])[token : token + 2]

    def pick(probabilities):
        return dice.pick(np.diff(np.clip(np.cumsum([0, *probabilities]), low, high)) / (high - low))

    return reject(children([token]), SimpleNamespace(flip=dice.flip, pick=pick))


def test_independent_draws_in_their_own_order_pass_the_check_that_the_variants_fail():
    assert distance(lambda dice: reject(children(draws(dice, 2)), dice)) < EXACT


@pytest.mark.parametrize(
    "variant",
    [
        top_k_children_tested_against_the_softmax,
        draws_sorted_by_probability,
        drawn_without_replacement,
        duplicate_draws_merged,
        the_drafts_noise_reused_for_the_residual,
    ],
)
def test_the_known_biased_variants_fail_the_same_check(variant):
    assert distance(variant) > BIASED


def test_logits_that_are_not_finite_give_no_token():
    unusable = samples_of(np.full((1, SIZE), np.nan, dtype=np.float32), [()], HOW, 0)
    for rule in (acceptance.coupled(unusable, Tree()), rejection.accept(unusable, Tree(), ())):
        with pytest.raises(UnusableLogits):
            next(rule)
