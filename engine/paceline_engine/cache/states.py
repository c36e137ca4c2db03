"""Who holds which recurrent state, and where states are saved for the prefix cache.

A state covers committed tokens only. A step leaves its tree's inputs beside the state, and the next step
replays those that were accepted. So a rejected draft has nothing to undo.
"""

from collections.abc import Sequence

from paceline_engine.cache.pages import (
    NO_STATE,
    PAGE_SIZE,
    PageAllocator,
    PageTable,
    StateUse,
    prompt_boundary,
)
from paceline_engine.cache.specs import STATE_NODES

_SHORTEST_JUNCTION = 2  # in pages; a shared prefix without a state gets one if it is this long


class HybridTable(PageTable):
    """A sequence's pages and its state. A cached prefix is usable only up to where a state was saved.

    States are saved at page boundaries: near the end of the prompt; where the prompt leaves a cached prefix
    that had no state, since more prompts may branch there; and at the latest boundary, replacing the last.
    """

    most_nodes = STATE_NODES

    def __init__(self, pages: PageAllocator, states: PageAllocator, salt: str, prompt_length: int) -> None:
        super().__init__(pages, salt)
        self._states = states
        self._own = NO_STATE  # which steps write
        self._source = NO_STATE  # which the next step reads: its own, or after a prefix hit a saved one
        self._replay: list[int] = []  # committed tokens that the source lacks, as indices of its inputs
        self._nodes: Sequence[int] = ()  # likewise, the tree's nodes that have been run
        self._lasting = {prompt_boundary(prompt_length)}  # positions to save at
        self._latest: bytes | None = None  # the digest of the saved state that the next one replaces
        self._saves: list[tuple[int, int]] = []  # of the planned step
        self._planned_nodes: int | None = None

    def reuse(self, tokens: Sequence[int]) -> None:
        matches = self._matches(tokens)
        usable = max((count for count, each in enumerate(matches, 1) if each in self._states), default=0)
        if len(matches) - usable >= _SHORTEST_JUNCTION:
            self._lasting.add(self.cached + len(matches) * PAGE_SIZE)
        if usable:
            super().reuse(tokens[: self.cached + usable * PAGE_SIZE + 1])
            self._read_from(self._states.share(self._digests[-1]))

    def reserve(self, slots: int) -> bool:
        if not (self._own != NO_STATE or self._states.free) or not super().reserve(slots):
            return False
        if self._own == NO_STATE:
            self._own = self._states.allocate()
        return True

    def plan_step(self, start: int, trunk: int, nodes: int) -> StateUse:
        self._drop_saves()
        reached = self.cached - len(self._replay)
        for position in sorted({*self._lasting, trunk // PAGE_SIZE * PAGE_SIZE}):
            if reached < position <= trunk and self._states.shares_prefixes and self._states.free:
                self._saves.append((position, self._states.allocate()))
        self._planned_nodes = nodes
        kept = *self._replay, *self._nodes[: max(0, start - trunk)]
        return StateUse(self._source, self._own, kept, tuple(self._saves))

    def fill(self, tokens: Sequence[int], cached: int) -> None:
        assert self._planned_nodes is not None
        super().fill(tokens, cached)
        self._read_from(self._own)
        self._nodes, self._planned_nodes = range(self._planned_nodes), None
        for position, state in self._saves:
            digest = self._digests[position // PAGE_SIZE]
            if digest in self._states:
                continue
            self._states.publish(state, digest)
            if self._latest:
                self._states.evict(self._latest)
            self._latest = None if position in self._lasting else digest
        self._drop_saves()

    def commit(self, tokens: Sequence[int], path: Sequence[int] = (), keep: Sequence[int] = ()) -> None:
        super().commit(tokens, path, keep)
        self._replay += [self._nodes[node] for node in path]
        self._nodes = [self._nodes[node] for node in keep]

    def release(self) -> None:
        super().release()
        self._drop_saves()
        self._read_from(NO_STATE)
        if self._own != NO_STATE:
            self._states.release(self._own)
        self._own = NO_STATE

    def _read_from(self, state: int) -> None:
        if self._source not in (NO_STATE, self._own):
            self._states.release(self._source)
        self._source, self._replay, self._nodes = state, [], ()

    def _drop_saves(self) -> None:
        for _, state in self._saves:
            self._states.release(state)
        self._saves = []
