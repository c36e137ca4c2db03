"""Rounds of speculative decoding for one sequence, with the proposer's drafting and the verifier's step."""

import numpy as np

from benchmarks.gpu.batches import NUCLEUS
from benchmarks.gpu.sizes import TREE_ROWS
from paceline_engine.batch import Span
from paceline_engine.cache.allocator import CacheAllocator
from paceline_engine.cache.pages import PageTable
from paceline_engine.drafting.calibration import CLASSES, node_class
from paceline_engine.drafting.goals import Goal
from paceline_engine.drafting.growth import Limits
from paceline_engine.drafting.session import DraftSession, Options
from paceline_engine.runner import Runner
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.samples import SampleRequest
from paceline_engine.tree import ROOT, Tree

LEFT_OUT = (
    "gRPC, the hops between threads, the scheduler, the policy that sizes trees and detokenising, "
    "all of which add time; and drafting ahead, which hides some"
)
# Random weights make a draft unsure of everything. These chances give it trees as deep as a real draft's.
_CHANCES = [0.7 if index < node_class(0.0, first=False) else 0.1 for index in range(CLASSES)]
_DRAFT_WIDTH = 8


class Rounds:
    """Two that are made alike run the same steps. The context's KV is whatever the pools hold."""

    def __init__(self, target: Runner, draft: Runner, context: int, depth: int) -> None:
        self.draft_steps = self.rows = self.committed = 0
        self._target, self._draft = target, draft
        self._limits = Limits(max_depth=depth, max_nodes=TREE_ROWS - 1, max_children=3, calibration=_CHANCES)
        self._tokens: list[int] = np.random.default_rng(0).choice(target.vocabulary_size, context).tolist()
        self._processors = LogitsProcessors(Penalties(), (), ())
        self._pages, self._draft_pages = (CacheAllocator(each.pool) for each in (target, draft))
        self._table = PageTable(self._pages)
        options = Options(NUCLEUS, LogitsProcessors(Penalties(), (), ()), context, "")
        self._session = DraftSession(draft, self._draft_pages, options, target.vocabulary_size)
        self._session.advance(self._tokens, Goal(self._limits))
        for table in self._table, self._session.table:
            table.reserve(context)
            table.fill(self._tokens, context - 1)
        self._session.plan(TREE_ROWS, _DRAFT_WIDTH)  # builds the n-gram index, which a request does once

    def run(self, count: int) -> None:
        for _ in range(count):
            self._session.advance(self._verify(self._propose()), Goal(self._limits))

    def _propose(self) -> Tree:
        session = self._session
        while session.table.reserve(session.slots_needed) and (span := session.plan(TREE_ROWS, _DRAFT_WIDTH)):
            [samples] = self._draft.step([span], [session.sample_request(span)], self._draft_pages.moves)
            session.absorb(span, samples)
            self.draft_steps += 1
        return session.proposal()[0]

    def _verify(self, tree: Tree) -> list[int]:
        """Returns the tokens that it commits."""
        tokens, table, length = self._tokens, self._table, len(self._tokens)
        table.reserve(length + len(tree))
        span = Span([tokens[-1], *tree.tokens], length - 1, table.pages, tree.parents, 1 + len(tree))
        request = SampleRequest(NUCLEUS, self._processors, length, tree.paths(), tokens_only=True)
        [samples] = self._target.step([span], [request], self._pages.moves)
        table.fill(tokens, length)
        # The verifier's coupled acceptance, whose module needs psutil.
        path: list[int] = []
        node: int | None = ROOT
        while node is not None:
            tokens.append(samples.top(1 + node)[0][0])
            self._processors.push(tokens[-1])
            if (node := tree.child(node, tokens[-1])) is not None:
                path.append(node)
        table.commit(tokens, path)
        self.rows += span.outputs
        self.committed += len(tokens) - length
        return tokens[length:]
