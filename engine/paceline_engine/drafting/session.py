"""One sequence's state in a draft model. It is only a cache, which can be rebuilt from the tokens."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from paceline_engine.batch import Span
from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.drafting import growth
from paceline_engine.drafting.goals import Goal
from paceline_engine.drafting.growth import Node
from paceline_engine.drafting.ngram import NgramIndex, NgramMatcher
from paceline_engine.runner import Runner
from paceline_engine.sampling.processors import LogitsProcessors
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.sampling.samples import SampleRequest, Samples
from paceline_engine.tree import Distribution, Tree

# Drafting ahead needs the runners-up too: one of them is usually the target's correction.
_CHILDREN_KEPT = 4
_LOOKAHEAD_TOKENS = (0, 1, 2, 2, 3)  # worth a row each, by the length of the n-gram that matched


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    processors: LogitsProcessors
    prompt_length: int
    salt: str


class DraftSession:
    """Each step is `plan`, the forward pass, then `absorb`.

    The KV slots hold the context's window, and after it the tree's nodes that have been run.
    """

    def __init__(
        self, runner: Runner, allocator: CacheAllocator, options: Options, target_vocabulary: int
    ) -> None:
        self._runner = runner
        self._options = options
        self._grammar = options.processors.grammar
        self._target_vocabulary = target_vocabulary
        self.table = allocator.table(options.salt, options.prompt_length)
        self.goal: Goal | None = None
        self.length = 0  # of the context
        self._window: list[int] = []  # the end of the context that the draft reads
        self._matcher: NgramMatcher | None = None
        self._root = Node(0)
        self._run: list[Node] = []
        self._growing: list[Node] = []  # the nodes of the planned step

    @property
    def known_length(self) -> int:
        """How many tokens `advance` has been given."""
        return self.length

    @property
    def backlog(self) -> int:
        """The tokens of the window that have yet to be run."""
        return len(self._window) - self.table.cached

    @property
    def slots_needed(self) -> int:
        return len(self._window) + len(self._run)

    def advance(self, tokens: Sequence[int], goal: Goal) -> None:
        """Takes newly committed tokens, and keeps the part of the tree that lies under them."""
        self.goal = goal
        output = tokens[max(0, self._options.prompt_length - self.length) :]
        for token in output:
            self._options.processors.push(token)
        if self._grammar:
            self._grammar.push(output)
        # A token that only the target has cannot be embedded. Reading id 0 instead only worsens the guess.
        self._window += [token if 0 <= token < self._runner.vocabulary_size else 0 for token in tokens]
        self.length += len(tokens)
        self._move_root(tokens, reuse=goal.reuses_nodes)

        limit = self._runner.max_model_len
        if len(self._window) + min(goal.limits.max_depth, limit // 4) > limit:
            # Half at a time, so that the window is seldom prefilled again.
            self._restart(max(1, limit // 2))
        elif self._root.children is None and not self.backlog:
            self._forget()
        self.reuse_prefix()
        if 0 < goal.max_catch_up < self.backlog:
            self._restart(goal.max_catch_up)

    def reuse_prefix(self) -> None:
        if self.backlog:
            self.table.reuse(self._window)

    def plan(self, rows: int, width: int) -> Span | None:
        """The next step towards the goal, in at most `rows` rows, or None if the goal is reached.

        The caller has reserved `slots_needed`. `width` leaves cost no more to run than one.
        """
        assert self.goal
        start = self.table.cached
        if self.backlog > rows:
            return self._span(self._window[start : start + rows], [], outputs=0)
        trunk = self._window[start:]
        room = min(
            rows - len(trunk), self.table.reach - self.slots_needed, self.table.most_nodes - len(self._run)
        )
        deepest = self._runner.max_model_len - len(self._window)
        leaves, tip = self._leaves(trunk, width)
        leaves = [leaf for leaf in leaves if leaf.depth <= deepest][:room]
        if not (trunk or leaves):
            return None
        if tip not in leaves:
            tip = leaves[0] if leaves else self._root
        # One short of `width`: the last free row already costs a little, and a lookahead is mostly wrong.
        spare = min(min(room, width - 1 - len(trunk)) - len(leaves), deepest - tip.depth)
        self._growing = leaves + self._ngram_lookahead(tip, spare)
        self.table.reserve(self.slots_needed + len(self._growing))
        return self._span(trunk, self._growing, outputs=bool(trunk) + len(self._growing))

    def sample_request(self, span: Span) -> SampleRequest:
        assert self.goal
        return SampleRequest(
            self._options.sampling,
            self._options.processors,
            self.length,
            [node.path for node in self._sampled(span)],
            max(self.goal.limits.max_children, _CHILDREN_KEPT),
            self._target_vocabulary,
            optional_grammar=True,
        )

    def fetch_masks(self, request: SampleRequest) -> asyncio.Task[None] | None:
        """Asks for the step's masks, unless the grammar's worker is still busy with earlier ones."""
        if self._grammar and request.paths and not self._grammar.busy:
            return self._grammar.fetch(request.paths)
        return None

    def absorb(self, span: Span, samples: Samples) -> None:
        nodes = self._sampled(span)
        self.table.fill(self._window, span.trunk)
        for row, node in enumerate(nodes):
            if node is not self._root:
                self._run.append(node)
            if node is self._root or node.join():
                self._branch(node, samples, row)

    def proposal(self) -> tuple[Tree, list[Distribution]]:
        assert self.goal
        return self.goal.proposal(self._root)

    def close(self) -> None:
        self._forget()
        if self._grammar:
            self._grammar.close()

    def _leaves(self, trunk: Sequence[int], width: int) -> tuple[list[Node], Node]:
        """The nodes to run after `trunk`, parents first, and the one that is likeliest to be continued."""
        assert self.goal
        leaves = [] if trunk else self.goal.leaves(self._root, width)
        return leaves, leaves[0] if leaves else self._root

    def _branch(self, node: Node, samples: Samples, row: int) -> None:
        assert self.goal
        self.goal.branch(node, samples, row)

    def _span(self, trunk: list[int], nodes: list[Node], outputs: int) -> Span:
        table, parents = self.table, growth.parent_indices(self._run + nodes)
        start = table.cached + len(self._run)
        state = table.plan_step(start, table.cached + len(trunk), len(parents))
        return Span(
            trunk + [node.token for node in nodes],
            start,
            table.pages,
            parents,
            outputs,
            state,
            table.sliding_pages,
        )

    def _move_root(self, tokens: Sequence[int], *, reuse: bool) -> None:
        path: list[Node] = []
        for token in tokens:
            node = (path[-1] if path else self._root).child(token)
            if node is None or node.children is None:
                break
            path.append(node)
        if len(path) == len(tokens) and reuse:
            self._root = path[-1] if path else self._root
            self._root.parent = None
            below = set(growth.breadth_first(self._root))
        else:
            path = path[: len(tokens) - 1]  # the last token must be run, to give the new root its children
            self._root, below = Node(0), set()
        accepted = [index for index, node in enumerate(self._run) if node in path]
        kept = [index for index, node in enumerate(self._run) if node in below]
        self.table.commit(self._window, accepted, kept)
        self._run = [self._run[index] for index in kept]

    def _restart(self, window: int) -> None:
        self._window, self._matcher = self._window[-window:], None
        self._forget()

    def _forget(self) -> None:
        """Releases every page. The next step starts from the prefix cache, or from nothing."""
        self.table.release()
        self._root, self._run = Node(0), []

    def _sampled(self, span: Span) -> list[Node]:
        """The node of each of the span's rows of logits."""
        if not span.outputs:
            return []
        return [self._root, *self._growing] if self.backlog else self._growing

    def _ngram_lookahead(self, tip: Node, most: int) -> list[Node]:
        """Where the text repeats, a chain under `tip` of the tokens that followed last time.

        They run in spare rows. Each that the draft then guesses itself saves a step; the rest are ignored.
        """
        assert self.goal
        most = min(most, self.goal.limits.max_depth - 1 - tip.depth)
        if most <= 0 or not self.goal.reuses_nodes:
            return []
        self._matcher = self._matcher or NgramMatcher(self._window, NgramIndex(self._window))
        matched, tokens = self._matcher.continuation(self._window, most, tip.path)
        chain = [tip]
        for token in tokens[: _LOOKAHEAD_TOKENS[min(matched, len(_LOOKAHEAD_TOKENS) - 1)]]:
            chain.append(Node(token, parent=chain[-1]))
        return chain[1:]
