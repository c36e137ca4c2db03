"""Tells the kernels of recurrent layers which tokens a span has, in what order, and where its states go.

A span's tokens are those that it keeps from its source's inputs, and then its rows. They are numbered from 0,
with the trunk first and the tree's nodes after it.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from paceline_engine.batch import Span
from paceline_engine.cache.pages import NO_STATE
from paceline_engine.cache.specs import STATE_NODES
from paceline_engine.tree import ROOT


class StateItem(NamedTuple):
    """One span. The kernels read these fields in this order."""

    tokens: int  # 0 for no work
    kept: int
    trunk: int
    first_row: int
    first_token: int  # among the tokens of all the step's spans
    source: int
    target: int
    # Where its lists begin in the step's tables. Each list ends where the next begins.
    indices: int  # of its kept tokens, in the source's inputs
    parents: int
    stops: int  # pairs: a number of tokens, and the state to store after them. The last is (trunk, target).
    visits: int  # its `tree_walk`
    end: int


def most_tokens(rows: int, spans: int) -> int:
    return rows + spans * STATE_NODES


def plan_states(spans: Sequence[Span], tables: list[int]) -> list[StateItem]:
    """Appends the spans' lists to `tables`."""
    items, row, token = [], 0, 0
    for span in spans:
        (source, target, kept, saves), nodes = span.state, len(span.parents)
        tokens = len(kept) + len(span.tokens)
        if max(len(kept), 0 if target == NO_STATE else nodes) > STATE_NODES:
            raise ValueError(f"a recurrent state holds the inputs of at most {STATE_NODES} nodes")
        if nodes > tokens or (kept and source == NO_STATE):
            raise ValueError("a span needs inputs that its source does not have")
        trunk = tokens - nodes
        counted = sorted((position - span.trunk + trunk, state) for position, state in saves)
        stops = chain(*(save for save in counted if 0 < save[0] <= trunk), (trunk, target))
        starts = [len(tables)]
        for part in kept, span.parents, stops, tree_walk(tuple(span.parents), max(0, len(kept) - trunk)):
            tables += part
            starts.append(len(tables))
        items.append(StateItem(tokens, len(kept), trunk, row, token, source, target, *starts))
        row, token = row + len(span.tokens), token + tokens
    return items


@lru_cache(1024)
def tree_walk(parents: tuple[int, ...], cached: int) -> tuple[int, ...]:
    """A walk over all the nodes but the first `cached`, for a kernel that holds two states.

    One is the trunk's, and the other follows the walk. A visit is three numbers: the node, whether the walk
    starts again from the trunk, and whether it descends to the node. It never descends to a leaf, so a path
    is walked again only where a tree has two branches of more than one node.
    """
    above: list[tuple[int, ...]] = []
    for parent in parents:
        above.append(() if parent == ROOT else (*above[parent], parent))
    visits: list[int] = []
    held: tuple[int, ...] = ()
    for path, leaf in sorted((above[node], node) for node in set(range(cached, len(parents))) - set(parents)):
        again = path[: len(held)] != held
        for index, node in enumerate((*path[0 if again else len(held) :], leaf)):
            visits += node, int(again and not index), int(node != leaf)
        held = path
    return tuple(visits)
