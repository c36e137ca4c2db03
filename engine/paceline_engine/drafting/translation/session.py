"""A draft session that takes and proposes the target's tokens, and runs the draft on its own."""

import heapq
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.drafting import growth
from paceline_engine.drafting.goals import AheadGoal, Goal
from paceline_engine.drafting.growth import Node
from paceline_engine.drafting.session import DraftSession, Options
from paceline_engine.drafting.translation.byte_tokenizer import ending
from paceline_engine.drafting.translation.choosing import Chooser
from paceline_engine.drafting.translation.projection import Projection
from paceline_engine.drafting.translation.reader import Reader
from paceline_engine.runner import Runner
from paceline_engine.sampling.processors import LogitsProcessors
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.sampling.samples import Samples
from paceline_engine.tree import Distribution, Tree

_CANDIDATES = 16  # of each row of the draft's logits; healing and the target's noise choose among them
_TOKENS_BEFORE = 2  # of the target's, which decide how it would tokenize a guess
_LARGEST_BIAS = 1e6  # keeps scores finite at any temperature
_MOST_TWINS = 1024  # of the biased tokens; the others are biased only if the draft thinks of them


class TranslatedSession(DraftSession):
    """The draft's window has the context's settled tokens. The held ones are a chain at the top of its tree,
    so that when more text changes them, they are dropped like any wrong guess.
    """

    def __init__(
        self,
        runner: Runner,
        allocator: CacheAllocator,
        options: Options,
        target_vocabulary: int,
        reader: Reader,
        end_tokens: Collection[int],
    ) -> None:
        """`options` and the rest are in the target's ids.

        `reader` has read the prompt. The first `advance` starts with the prompt all the same.
        """
        self._reader = reader
        self._translator = translator = reader.translator
        self._guesses_below = target_vocabulary
        self._context = reader.context
        self._known = self._answered = 0
        self._held: list[int] = []
        self._asked: Goal | None = None
        self._projection: Projection | None = None

        given = options.processors
        self._prompt_length, self._unread = reader.length, reader.take_settled()
        if given.grammar:  # it must see the output from a token's start
            self._unread += self._context.flush()
        if translator.draft_bos is not None and self._unread[:1] != [translator.draft_bos]:
            self._unread.insert(0, translator.draft_bos)
        own_prompt = self._unread + self._context.held

        bias, own_bias = dict(given.penalties.logit_bias), {}
        for token in list(bias)[:_MOST_TWINS]:
            if (twin := translator.twin(token)) is not None:
                own_bias[twin] = bias.pop(token)
        own_ends = {translator.twin(token) for token in list(end_tokens)[:_MOST_TWINS]}
        processors = LogitsProcessors(
            replace(given.penalties, logit_bias=own_bias, min_tokens=0),
            own_prompt,
            [token for token in own_ends if token is not None],
            given.grammar,
        )
        bias = {token: max(-_LARGEST_BIAS, min(_LARGEST_BIAS, amount)) for token, amount in bias.items()}
        first_end = options.prompt_length + given.penalties.min_tokens
        self._chooser = Chooser(options.sampling, bias, frozenset(end_tokens), first_end)
        own = Options(Sampling(), processors, len(own_prompt), options.salt)
        super().__init__(runner, allocator, own, runner.vocabulary_size)

    @property
    def known_length(self) -> int:
        return self._known

    def advance(self, tokens: Sequence[int], goal: Goal) -> None:
        if goal.limits.branching:
            raise ValueError("a translated tree has no exact distribution for rejection sampling")
        self._reader.read(tokens[max(0, self._prompt_length - self._known) :])
        settled = self._unread + self._reader.take_settled()
        if not (self.length or settled):
            settled = [self._translator.draft_bos or 0]  # the context spells nothing, and a tree needs a root
        self._known += len(tokens)
        self._held = [token if token < self._runner.vocabulary_size else 0 for token in self._context.held]
        self._unread, self._asked, self._projection = [], goal, None
        self._prune(settled)

        steps = self._translator.steps_per_token
        depth = len(self._held) + math.ceil(steps * (goal.limits.max_depth + 1))
        skips = goal.max_catch_up < self._known - self._answered
        own = replace(
            goal,
            limits=replace(goal.limits, max_depth=depth, max_children=_CANDIDATES),
            max_catch_up=math.ceil(steps * goal.max_catch_up) if skips else 0,
        )
        super().advance(settled, own)

    def proposal(self) -> tuple[Tree, list[Distribution]]:
        assert self._asked
        self._answered = self._known
        projection = self._projected()
        return self._asked.proposal(projection.root) if projection else (Tree(), [])

    def _leaves(self, trunk: Sequence[int], width: int) -> tuple[list[Node], Node]:
        chain = self._chain()
        if trunk or len(chain) <= len(self._held):
            missing = chain[-1:] or [self._root]
            for token in self._held[max(0, len(chain) - 1) :]:
                missing.append(missing[-1].child(token) or Node(token, parent=missing[-1]))
            return missing[1:], missing[-1]
        goal, projection = self._asked, self._projected()
        assert goal
        assert projection
        if not isinstance(goal, AheadGoal):
            gains, least = projection.gains(projection.root), goal.limits.min_gain
        elif time.monotonic() < goal.deadline:
            gains, least = (
                growth.gains_ahead(projection.root, goal.verifying, goal.limits, projection.gains),
                0,
            )
        else:
            return [], self._root
        chosen = heapq.nlargest(width, gains, key=lambda entry: entry[0])
        pays = sum(gain for gain, _ in chosen) >= least
        leaves = list(dict.fromkeys(leaf for _, leaf in chosen)) if pays else []
        return leaves, leaves[0] if leaves else self._root

    def _branch(self, node: Node, samples: Samples, row: int) -> None:
        super()._branch(node, samples, row)
        path = list(node.path)
        if len(path) < len(self._held) and path == self._held[: len(path)]:
            _ensure_child(node, self._held[len(path)])

    def _prune(self, settled: Sequence[int]) -> None:
        """Forgets what was run beside the held tokens, unless the context may still turn out to go there."""
        pieces = self._translator.draft.pieces
        node: Node | None = self._root
        for token in settled:
            node = node and node.child(token)
        for place, token in enumerate(self._held):
            if node is None or node.children is None:
                return
            rest = b"".join(pieces[each] for each in self._held[place:])
            for rank, child in enumerate(node.children):
                if not (
                    child.children is None or child.token == token or pieces[child.token].startswith(rest)
                ):
                    node.children[rank] = Node(child.token, child.probability, node)
            node = _ensure_child(node, token)

    def _chain(self) -> list[Node]:
        """The root and the held tokens, as far as they have been run."""
        chain: list[Node] = []
        node: Node | None = self._root
        while node and node.children is not None:
            chain.append(node)
            node = node.child(self._held[len(chain) - 1]) if len(chain) <= len(self._held) else None
        return chain

    def _projected(self) -> Projection | None:
        """Up to date, or None until the draft has read the whole context."""
        assert self._asked
        if not self._projection:
            if len(chain := self._chain()) <= len(self._held):
                return None
            before = ending(self._reader.last_pieces, _TOKENS_BEFORE)
            self._projection = Projection(
                self._translator, self._chooser, self._asked.limits, before, self._known, self._guesses_below
            )
            self._projection.start(chain)
        self._projection.update()
        return self._projection


def _ensure_child(node: Node, token: int) -> Node:
    """For a token of the context, which the draft may not have thought of."""
    if child := node.child(token):
        return child
    siblings = node.children or []
    child = Node(token, min((each.probability for each in siblings), default=1.0) / 2, node)
    node.children = [*siblings, child]
    return child
