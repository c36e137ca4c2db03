"""Takes sequences through random steps with real page tables, as a verifier and a proposer do."""

import numpy as np
import torch

from paceline_engine.batch import Span
from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.tree import ROOT, Tree
from tests.engine.running import assert_close, random_tokens, run

TEXTS = [random_tokens(64) + random_tokens(600, seed) for seed in (1, 2)]


class Walker:
    """One sequence, whose committed tokens are always a prefix of `text`."""

    def __init__(self, allocator, text, prompt_length, dice):
        self.text, self.tokens, self.dice = text, text[:prompt_length], dice
        self.table = allocator.table("", prompt_length)
        self.tree = Tree()  # the nodes that have been run
        self.steps = self.hits = 0

    def span(self):
        """The next step, and the tokens that lead to each of its rows."""
        table, dice = self.table, self.dice
        before = table.cached
        table.reuse(self.tokens)
        self.hits += table.cached > before
        first, known = table.cached, len(self.tokens)
        trunk = min(known, first + int(dice.integers(1, 70)))
        old = len(self.tree)
        if trunk == known:
            self._grow(min(int(dice.integers(first == trunk, 9)), table.most_nodes - old))
        assert table.reserve(known + len(self.tree))
        tokens, start = [*self.tokens[first:trunk], *self.tree.tokens[old:]], first + old
        state = table.plan_step(start, trunk, len(self.tree))
        contexts = [self.tokens[: end + 1] for end in range(first, trunk)]
        contexts += [[*self.tokens, *path] for path in self.tree.paths()[1 + old :]]
        return Span(
            tokens, start, table.pages, self.tree.parents, len(tokens), state, table.sliding_pages
        ), contexts

    def after(self, span):
        """Keeps the tree, loses its cache, or commits tokens: once or twice, within the tree or past it."""
        self.table.fill(self.tokens, span.trunk)
        choice = self.dice.random()
        self.steps += 1
        if self.steps % 9 == 0:
            self.table.release()
            self.tree = Tree()
        elif span.trunk == len(self.tokens) and (choice > 0.4 or len(self.tree) > 20):
            self._commit()
            if self.table.cached == len(self.tokens) and choice > 0.7:
                self._commit()

    def _commit(self):
        new = self.text[len(self.tokens) :][: self.dice.integers(1, 6)]
        path = self.tree.walk(new)
        below = [at - 1 for at, each in enumerate(self.tree.paths()) if list(each[:-1][: len(new)]) == new]
        self.tokens = self.tokens + new
        self.table.commit(self.tokens, path, below)
        self.tree = self.tree.after(new)

    def _grow(self, count):
        """Most nodes continue the text, so that long paths are accepted."""
        for _ in range(count):
            tree, rest = self.tree, self.text[len(self.tokens) :]
            right = tree.walk(rest)
            parent, token = int(self.dice.integers(ROOT, len(tree))), int(self.dice.integers(256))
            if self.dice.random() < 0.6:
                parent, token = (right or [ROOT])[-1], rest[len(right)]
            while tree.child(parent, token) is not None:
                token = (token + 1) % 256
            self.tree = Tree((*tree.tokens, token), (*tree.parents, parent), (*tree.probabilities, 1.0))


def walk(runner, texts, prompt_length, seed, steps):
    """Returns (tokens, logits) for each row that it ran, and the number of prefix hits."""
    dice, allocator = np.random.default_rng(seed), CacheAllocator(runner.pool)
    walkers, rows = [Walker(allocator, text, prompt_length, dice) for text in texts], []
    for _ in range(steps):
        chosen = [walkers[at] for at in dice.permutation(len(walkers))[: dice.integers(1, len(walkers) + 1)]]
        spans, contexts = zip(*(each.span() for each in chosen), strict=True)
        for walker, span, own, logits in zip(
            chosen, spans, contexts, run(runner, spans, allocator.moves), strict=True
        ):
            rows += zip(own, logits, strict=True)
            walker.after(span)
    for walker in walkers:
        walker.table.release()
    assert allocator.usage == 0
    return rows, sum(each.hits for each in walkers)


def assert_walks_as_transformers_does(runner, reference, prompt_length=80, steps=20, tolerance=1e-4):
    rows, hits = walk(runner, TEXTS, prompt_length, seed=3, steps=steps)
    assert hits
    # One pass gives the logits of all the contexts that a leaf starts with. Leaves are sampled, for speed.
    contexts = {tuple(tokens) for tokens, _ in rows}
    leaves = sorted(contexts - {each[:-1] for each in contexts}, key=lambda each: (-len(each), each))
    leaves = leaves[:: 1 + sum(map(len, leaves)) // 4000]
    padded = torch.tensor([[*each, *[0] * (len(leaves[0]) - len(each))] for each in leaves])
    with torch.inference_mode():
        logits = reference(padded, use_cache=False).logits.numpy()
    expected = {
        leaf[:end]: row
        for leaf, own in zip(leaves, logits, strict=True)
        for end, row in enumerate(own, 1)
        if end <= len(leaf)
    }
    pairs = [(row, expected[tuple(tokens)]) for tokens, row in rows if tuple(tokens) in expected]
    assert len(pairs) > 0.6 * len(rows)
    assert_close(*(np.stack(each) for each in zip(*pairs, strict=True)), tolerance)
