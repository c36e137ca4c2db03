"""One round of drafting with a head: the steps that give a batch of trees' nodes their logits."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

import torch

from paceline_engine.batch import Span
from paceline_engine.cache.pages import PAGE_SIZE
from paceline_engine.drafting.growth import Node, parent_indices
from paceline_engine.head_runner import Context, HeadRunner
from paceline_engine.tree import MAX_TREE_NODES, ROOT

Nodes = Mapping[int, Sequence[Node]]  # by the index of their sequence's context


class Round(ABC):
    """Logits have a row for each node, in order. A node's parent must have had its own."""

    most_depth = MAX_TREE_NODES  # of a node that can be guessed
    most_run = PAGE_SIZE  # how many of a sequence's nodes can get logits, beside its root

    def __init__(self, runner: HeadRunner, contexts: Sequence[Context], vocabulary: int) -> None:
        self._runner, self._contexts, self._vocabulary = runner, contexts, vocabulary
        self._pages = [runner.pages(context, index) for index, context in enumerate(contexts)]
        self._states: dict[Node | None, torch.Tensor] = {}  # what each node passes to its children

    @abstractmethod
    def start(self, roots: Sequence[Node]) -> torch.Tensor:
        """Also fills the contexts' slots."""

    @abstractmethod
    def grow(self, nodes: Nodes) -> torch.Tensor: ...

    def _step(self, spans: Sequence[Span], states: torch.Tensor, nodes: Sequence[Node]) -> torch.Tensor:
        states, outputs = self._runner.run(spans, states)
        self._states.update(zip(nodes, states, strict=True))
        return self._runner.logits(outputs, self._vocabulary)

    def _step_under_parents(self, spans: Sequence[Span], nodes: Nodes) -> torch.Tensor:
        flat = [*chain.from_iterable(nodes.values())]
        return self._step(spans, torch.stack([self._states[node.parent] for node in flat]), flat)


class Autoregressive(Round):
    """A node continues the context, with its parent's output in place of the target's hidden states."""

    def start(self, roots: Sequence[Node]) -> torch.Tensor:
        self._run: list[list[Node]] = [[] for _ in roots]
        spans = [Span(each.next_tokens, each.start, each.pages) for each in self._contexts]
        return self._step(spans, self._runner.read(self._contexts), roots)

    def grow(self, nodes: Nodes) -> torch.Tensor:
        spans = []
        for index, new in nodes.items():
            start = self._contexts[index].end + len(self._run[index])
            self._run[index] += new
            parents = parent_indices(self._run[index])
            spans.append(Span([node.token for node in new], start, self._pages[index], parents, len(new)))
        return self._step_under_parents(spans, nodes)


class FixedPosition(Round):
    """Every node sees the context alone. Its row takes the place of the context's last token."""

    def start(self, roots: Sequence[Node]) -> torch.Tensor:
        states = self._runner.store(self._contexts)
        last_rows = [end - 1 for end in accumulate(len(each.next_tokens) for each in self._contexts)]
        spans = [self._span(index, each.next_tokens[-1:]) for index, each in enumerate(self._contexts)]
        return self._step(spans, torch.stack([states[row] for row in last_rows]), roots)

    def grow(self, nodes: Nodes) -> torch.Tensor:
        spans = [self._span(index, [node.token for node in new]) for index, new in nodes.items()]
        return self._step_under_parents(spans, nodes)

    def _span(self, index: int, tokens: Sequence[int]) -> Span:
        # A tree needs a trunk. In a context of one token, seeing that token twice changes nothing.
        start = max(1, self._contexts[index].end - 1)
        return Span(tokens, start, self._pages[index], [ROOT] * len(tokens), len(tokens))


class Block(Round):
    """One pass gives the logits for every depth. All the nodes of one depth share them."""

    most_run = MAX_TREE_NODES

    def start(self, roots: Sequence[Node]) -> torch.Tensor:
        head, states = self._runner.head, self._runner.store(self._contexts)
        size, self.most_depth = head.block_size, head.block_size - 1
        masks = [head.mask_token] * (2 * size - 2)  # models/heads/dflash.py explains the span
        spans = [
            Span([each.next_tokens[-1], *masks], each.end, pages, [ROOT] * size, size - 1)
            for each, pages in zip(self._contexts, self._pages, strict=True)
        ]
        _, outputs = self._runner.run(spans, states.new_zeros(len(spans) * (2 * size - 1), head.state_size))
        self._logits = torch.unflatten(self._runner.logits(outputs, self._vocabulary), 0, (len(spans), -1))
        return self._logits[:, 0].contiguous()

    def grow(self, nodes: Nodes) -> torch.Tensor:
        return torch.stack([self._logits[index, node.depth] for index, new in nodes.items() for node in new])


def new_round(runner: HeadRunner, contexts: Sequence[Context], vocabulary: int) -> Round:
    """For at most `runner.most_sequences` contexts. `vocabulary` is one of its `vocabulary_sizes`."""
    styles: dict[str, type[Round]] = {
        "autoregressive": Autoregressive,
        "fixed_position": FixedPosition,
        "block": Block,
    }
    return styles[runner.head.style](runner, contexts, vocabulary)
