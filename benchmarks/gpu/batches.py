"""The steps that are counted and timed."""

from collections.abc import Sequence

from paceline_engine.batch import Span
from paceline_engine.cache.pages import Moves, pages_for
from paceline_engine.runner import Runner
from paceline_engine.sampling.processors import LogitsProcessors, Penalties
from paceline_engine.sampling.sampler import Sampling
from paceline_engine.sampling.samples import SampleRequest
from paceline_engine.tree import Tree

GREEDY, NUCLEUS = Sampling(), Sampling(temperature=1.0, top_p=0.9, key=1)


def tree(rows: int, context: int, first_page: int = 0) -> Span:
    """A token and a binary tree under it, with logits for every row."""
    parents = [node // 2 - 1 for node in range(rows - 1)]
    return Span(list(range(rows)), context, _pages(first_page, context + rows), parents, rows)


def prefill(rows: int, context: int) -> Span:
    return Span(list(range(rows)), context, _pages(0, context + rows))


def unlike_sequences(count: int) -> list[Span]:
    """With different contexts, and trees of different sizes."""
    spans: list[Span] = []
    for index in range(count):
        spans.append(tree(1 + index % 7, 5 + 37 * index, spans[-1].pages[-1] + 1 if spans else 0))
    return spans


def requests_for(spans: Sequence[Span], sampling: Sampling) -> list[SampleRequest]:
    """As the verifier makes them."""
    trees = (Tree(tuple(span.tokens[1 : span.outputs]), tuple(span.parents)) for span in spans)
    processors = LogitsProcessors(Penalties(), (), ())
    return [
        SampleRequest(sampling, processors, span.trunk, each.paths(), tokens_only=True)
        for span, each in zip(spans, trees, strict=True)
    ]


def full_step(runner: Runner, spans: Sequence[Span], sampling: Sampling = NUCLEUS) -> None:
    """With all that a step can have: a KV move, the layers, the head and the sampler."""
    moves: Moves = {0: 1}
    runner.step(spans, requests_for(spans, sampling), moves)


def _pages(first: int, slots: int) -> list[int]:
    return list(range(first, first + pages_for(slots)))
