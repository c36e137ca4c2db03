"""One request's state on the proposer. It is only a cache: the verifier can rebuild it anywhere."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from paceline_engine.batch import Span
from paceline_engine.cache.pages import PageAllocator, PageTable
from paceline_engine.drafting import growth
from paceline_engine.drafting.growth import Limits, Node
from paceline_engine.grammar.protocol import GrammarError
from paceline_engine.runner import Runner
from paceline_engine.sampling.processors import LogitsProcessors
from paceline_engine.sampling.sampler import Sampling, sparse_distribution, top_tokens
from paceline_engine.tree import Distribution, Tree
from paceline_proposer.echo import Echo
from paceline_services.protocol.drafts import (
    EMPTY_PREFIX_HASH,
    MAX_DISTRIBUTION_TOKENS,
    MAX_TREE_NODES,
    extend_hash,
)

# Drafting ahead needs the runners-up too: one of them is usually the target's correction.
_CHILDREN_KEPT = 4


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    processors: LogitsProcessors
    prompt_length: int
    salt: str


@dataclass
class Goal:
    limits: Limits
    max_catch_up: int = 0
    verifying: Tree | None = None  # set when drafting ahead
    seconds: float = float("inf")
    started: float = field(default_factory=time.monotonic)
    compute_seconds: float = 0.0


class Session:
    """The KV slots hold the context's window, and then the tree's nodes that have been run, in that order."""

    def __init__(
        self, runner: Runner, allocator: PageAllocator, options: Options, target_vocabulary: int
    ) -> None:
        self._runner = runner
        self._options = options
        self._sampling = options.sampling
        self._grammar = options.processors.grammar
        self._vocabulary = min(target_vocabulary, runner.vocabulary_size)
        self._random = np.random.default_rng()
        self.table = PageTable(allocator, options.salt)
        self.length = 0
        self.prefix_hash = EMPTY_PREFIX_HASH
        self.goal: Goal | None = None
        self._window: list[int] = []  # the end of the context, as much as the draft can take
        self._echo = Echo()
        self._root = Node(0)
        self._run: list[Node] = []
        self._growing: list[Node] = []

    def advance(self, tokens: Sequence[int], goal: Goal) -> None:
        """Takes newly committed tokens, and keeps what the tree already knows about them."""
        self.goal = goal
        output = tokens[max(0, self._options.prompt_length - self.length) :]
        for token in output:
            self._options.processors.push(token)
        if self._grammar:
            self._grammar.push(output)
        self.length += len(tokens)
        self.prefix_hash = extend_hash(self.prefix_hash, tokens)
        trunk = len(self._window)
        # A token that only the target has cannot be embedded; a stand-in only makes the guess poorer.
        self._window += [token if 0 <= token < self._runner.vocabulary_size else 0 for token in tokens]
        self._echo.extend(self._window[trunk:])

        path: list[Node] = []
        for token in tokens:
            node = (path[-1] if path else self._root).child(token)
            if node is None or node.children is None:
                break
            path.append(node)
        if len(path) == len(tokens) and not goal.limits.branching:
            self._root = path[-1] if path else self._root
            self._root.parent = None
            below = set(growth.breadth_first(self._root))
        else:
            # The last token must run (again) to give its children. Drawn trees are never reused.
            path = path[: len(tokens) - 1]
            self._root, below = Node(0), set()
        accepted = [index for index, node in enumerate(self._run) if node in path]
        kept = [index for index, node in enumerate(self._run) if node in below]
        self.table.commit(self._window, accepted, kept)
        self._run = [self._run[index] for index in kept]

        context = self._runner.max_model_len
        if len(self._window) + min(goal.limits.max_depth, context // 4) > context:
            # Half at a time, so that the window is prefilled again only once in a long while.
            self._restart(max(1, context // 2))
        elif self._root.children is None and not self.backlog:
            self.forget()
        self.reuse_prefix()
        if 0 < goal.max_catch_up < self.backlog:
            self._restart(goal.max_catch_up)

    def _restart(self, window: int) -> None:
        self._window = self._window[-window:]
        self.forget()

    def forget(self) -> None:
        """Gives back every page. The next request starts from the prefix cache, or from nothing."""
        self.table.release()
        self._root, self._run = Node(0), []

    def close(self) -> None:
        self.forget()
        if self._grammar:
            self._grammar.close()

    def reuse_prefix(self) -> None:
        if self.backlog:
            self.table.reuse(self._window)

    @property
    def backlog(self) -> int:
        return len(self._window) - self.table.cached

    @property
    def slots_needed(self) -> int:
        return len(self._window) + len(self._run)

    def plan(self, rows: int, width: int) -> Span | None:
        """The next step towards the goal, in at most `rows` rows, or None if the goal is reached.

        The caller has reserved `slots_needed`. `width` is how many leaves cost no more to grow than one.
        """
        start = self.table.cached
        if self.backlog > rows:
            return Span(self._window[start : start + rows], start, self.table.pages, outputs=0)
        trunk = self._window[start:]
        room = min(rows - len(trunk), self.table.reach - self.slots_needed, MAX_TREE_NODES - len(self._run))
        deepest = self._runner.max_model_len - len(self._window)
        leaves = [] if trunk else [leaf for leaf in self._leaves(width) if leaf.depth <= deepest][:room]
        if not (trunk or leaves):
            return None
        tip = leaves[0] if leaves else self._root
        # The last of the free rows is not quite free, and a hunch is mostly wrong.
        spare = min(min(room, width - 1 - len(trunk)) - len(leaves), deepest - tip.depth)
        self._growing = leaves + self._ngram_lookahead(tip, spare)
        self.table.reserve(self.slots_needed + len(self._growing))
        return Span(
            trunk + [node.token for node in self._growing],
            start + len(self._run),
            self.table.pages,
            growth.parent_indices(self._run + self._growing),
            outputs=bool(trunk) + len(self._growing),
        )

    def fetch_masks(self, span: Span) -> asyncio.Task[None] | None:
        """Asks for the masks that `absorb` will use, unless the grammar is still behind with earlier ones."""
        if not (self._grammar and span.outputs) or self._grammar.busy:
            return None
        nodes = [self._root, *self._growing] if self.backlog else self._growing
        return self._grammar.fetch(node.path for node in nodes)

    def absorb(self, span: Span, logits: NDArray[np.float32]) -> None:
        if self.backlog:
            self.table.fill(self._window, span.trunk)
            if not span.outputs:
                return
            self._branch(self._root, logits[0])
            logits = logits[1:]
        self._run += self._growing
        for node, row in zip(self._growing, logits, strict=True):
            if node.join():
                self._branch(node, row)

    def proposal(self) -> tuple[Tree, list[Distribution]]:
        """The tree that answers the goal, with the distributions that a drawn tree came from."""
        assert self.goal
        if self.goal.verifying is None and not self.goal.limits.branching:
            best = [ranked.node for ranked in growth.best_nodes(self._root, self.goal.limits)]
            # The first guess always goes, however poor: from it the verifier learns what the draft is worth.
            return growth.as_tree(best or (self._root.children or [])[:1]), []
        nodes = growth.breadth_first(self._root)[:MAX_TREE_NODES]
        return growth.as_tree(nodes), [node.drawn_from for node in (self._root, *nodes) if node.drawn_from]

    def _leaves(self, width: int) -> list[Node]:
        assert self.goal
        limits = self.goal.limits
        if limits.branching:
            leaves = [node for node in growth.breadth_first(self._root) if node.children is None]
            return [leaf for leaf in leaves if leaf.depth < len(limits.branching)]
        if self.goal.verifying is None:
            return growth.leaves_to_grow(self._root, limits, width)
        if time.monotonic() - self.goal.started >= self.goal.seconds:
            return []
        return growth.leaves_to_grow_ahead(self._root, self.goal.verifying, limits, width)

    def _ngram_lookahead(self, tip: Node, most: int) -> list[Node]:
        """A chain under `tip`, run before the draft has guessed it. What it does not guess is ignored."""
        assert self.goal
        most = min(most, self.goal.limits.max_depth - 1 - tip.depth)
        if most <= 0 or self.goal.limits.branching:
            return []
        chain = [tip]
        for token in self._echo.after(tip.path)[:most]:
            chain.append(Node(token, parent=chain[-1]))
        return chain[1:]

    def _branch(self, node: Node, logits: NDArray[np.float32]) -> None:
        assert self.goal
        logits, limits = logits[: self._vocabulary], self.goal.limits
        # Where the draft cannot follow the grammar, or the mask is late, it guesses freely.
        with suppress(GrammarError):
            logits = self._options.processors.apply(logits, node.path)
        if not limits.branching:
            count = max(limits.max_children, _CHILDREN_KEPT)
            guesses = top_tokens(logits, self._sampling, self.length + node.depth, count)
        elif row := sparse_distribution(logits, self._sampling, MAX_DISTRIBUTION_TOKENS):
            node.drawn_from = row
            weights = np.array(row.weights) / sum(row.weights)
            draws = self._random.choice(len(weights), limits.branching[node.depth], p=weights)
            guesses = [(row.tokens[draw], row.weights[draw]) for draw in draws]
        else:
            guesses = []
        node.children = [Node(token, probability, node) for token, probability in guesses]
