"""Who holds which KV page, and which pages still hold a reusable prefix. pool.py has the memory."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from paceline_engine.tree import MAX_TREE_NODES

PAGE_SIZE = 32  # tokens; the native kernels are built for this

# KV copies that are yet to be made, as {destination: source}. A slot is page * PAGE_SIZE + offset.
# Slots of sliding pages are given as ~slot, which is negative.
Moves = dict[int, int]

NO_STATE = -1
# A chat's next turn repeats its prompt, except perhaps this many last tokens, such as an opening <think>.
_UNSTABLE_TOKENS = 8


class StateUse(NamedTuple):
    """What a span does with recurrent states. By default it starts from zeros, and stores nothing.

    Its trunk's tokens take the source's state to the target's, which may be the same one. The target also
    gets the inputs of all the tree's nodes.
    """

    source: int = NO_STATE
    target: int = NO_STATE
    # Indices of the source's inputs: the trunk's tokens that its state lacks, and then the cached nodes.
    kept: Sequence[int] = ()
    saves: Sequence[tuple[int, int]] = ()  # (a number of tokens, where to copy the state after that many)


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


def prompt_boundary(prompt_length: int) -> int:
    """The last page boundary that a chat's next turn is likely to share with this prompt."""
    return max(0, prompt_length - _UNSTABLE_TOKENS) // PAGE_SIZE * PAGE_SIZE


def _digest_after(digest: bytes, page: Sequence[int]) -> bytes:
    """Of a prefix, from that of the prefix without its last page."""
    return hashlib.sha256(digest + array("q", page).tobytes()).digest()


class PageAllocator:
    """Every page is empty, idle (nobody holds it, but it has a reusable prefix), or held by sequences."""

    def __init__(self, total: int, *, share_prefixes: bool = True) -> None:
        self.total = total
        self.shares_prefixes = share_prefixes
        # A heap: taking the lowest page touches the pool's memory only as far as it is needed.
        self._empty = list(range(total))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted first
        self._holders: dict[int, int] = {}
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        # For the next step, which applies them before it reads or writes any page. So a page may be
        # released, reallocated or shared while a move from it or to it is still queued.
        self.moves: Moves = {}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._page_of

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def allocate(self) -> int:
        if self._empty:
            page = heapq.heappop(self._empty)
        else:
            page = next(iter(self._idle))
            del self._idle[page], self._page_of[self._digest_of.pop(page)]
        self._holders[page] = 1
        return page

    def release(self, page: int, *, cold: bool = False) -> None:
        """A `cold` page is unlikely to be reused, so it is evicted before the others."""
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._digest_of:
            self._idle[page] = None
            self._idle.move_to_end(page, last=not cold)
        else:
            heapq.heappush(self._empty, page)

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a full page, which must not be written again, to sequences with the same prefix."""
        if self.shares_prefixes and digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def evict(self, digest: bytes) -> None:
        """Empties the page with this prefix, if it is idle."""
        if (page := self._page_of.get(digest, -1)) in self._idle:
            del self._idle[page], self._page_of[self._digest_of.pop(page)]
            heapq.heappush(self._empty, page)

    def share(self, digest: bytes) -> int:
        page = self._page_of[digest]
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def queue_move(self, destination: int, source: int) -> None:
        # All queued moves happen at once, so one that follows another reads the first one's source.
        self.moves[destination] = self.moves.get(source, source)


class PageTable:
    """The pages of one sequence, which only it releases. Tables with different salts share no prefix."""

    most_nodes = MAX_TREE_NODES

    def __init__(self, allocator: PageAllocator, salt: str = "") -> None:
        self._allocator = allocator
        # The hash of the salt, and then of the prefix up to the end of each full page.
        self._digests = [hashlib.sha256(salt.encode()).digest()]
        self.pages: list[int] = []
        self.sliding_pages: list[int] = []  # only if sliding layers have pages of their own
        self.cached = 0  # how many of the sequence's tokens have their keys and values in the pages

    @property
    def reach(self) -> int:
        """How many slots the table could have, with every free page."""
        return (len(self.pages) + self._allocator.free) * PAGE_SIZE

    def reuse(self, tokens: Sequence[int]) -> None:
        """Takes the next pages from the prefix cache. The last token is always left, for its logits."""
        for digest in self._matches(tokens):
            page, index = self._allocator.share(digest), self.cached // PAGE_SIZE
            if index < len(self.pages):
                self._allocator.release(self.pages[index])
            self.pages[index : index + 1] = [page]
            self._digests.append(digest)
            self.cached += PAGE_SIZE

    def reserve(self, slots: int) -> bool:
        """Grows to `slots`, or changes nothing and returns False."""
        if slots > self.reach:
            return False
        while len(self.pages) < pages_for(slots):
            self.pages.append(self._allocator.allocate())
        return True

    def plan_step(self, start: int, trunk: int, nodes: int) -> StateUse:
        """For the span that is about to run, after `reserve`. If it succeeds, `fill` must follow."""
        return StateUse()

    def commit(self, tokens: Sequence[int], path: Sequence[int] = (), keep: Sequence[int] = ()) -> None:
        """Ends a round whose tree lies in the slots after the cached tokens. Nodes are given in order.

        The nodes of `path` become cached tokens, and those of `keep` follow them as the next round's tree.
        Pages that neither `tokens`, the whole sequence, nor `keep` needs are released.
        """
        for place, node in enumerate((*path, *keep)):
            if node != place:
                self._queue_move(self.cached + place, self.cached + node)
        self._publish(tokens, self.cached + len(path))
        self._trim(len(tokens) + len(keep))

    def fill(self, tokens: Sequence[int], cached: int) -> None:
        """After a step: the first `cached` of `tokens` have been computed. Publishes their full pages."""
        self._publish(tokens, cached)

    def release(self) -> None:
        self._trim(0)
        self.cached = 0
        del self._digests[1:]

    def _matches(self, tokens: Sequence[int]) -> list[bytes]:
        """The digests of the next pages of `tokens`, as far as the prefix cache has them."""
        digests = self._digests[-1:]
        for start in (
            range(self.cached, len(tokens) - PAGE_SIZE, PAGE_SIZE) if self.cached % PAGE_SIZE == 0 else ()
        ):
            if (
                digest := _digest_after(digests[-1], tokens[start : start + PAGE_SIZE])
            ) not in self._allocator:
                break
            digests.append(digest)
        return digests[1:]

    def _queue_move(self, destination: int, source: int) -> None:
        self._allocator.queue_move(self._slot(self.pages, destination), self._slot(self.pages, source))

    def _publish(self, tokens: Sequence[int], cached: int) -> None:
        self.cached = cached
        for page in self.pages[len(self._digests) - 1 : cached // PAGE_SIZE]:
            self._digests.append(self._next_digest(tokens))
            self._allocator.publish(page, self._digests[-1])

    def _trim(self, slots: int) -> None:
        """Releases the pages past `slots`, last first, so that a prefix is evicted after its continuation."""
        while len(self.pages) > pages_for(slots):
            self._allocator.release(self.pages.pop())

    @staticmethod
    def _slot(pages: Sequence[int], index: int) -> int:
        return pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE

    def _next_digest(self, tokens: Sequence[int]) -> bytes:
        start = (len(self._digests) - 1) * PAGE_SIZE
        return _digest_after(self._digests[-1], tokens[start : start + PAGE_SIZE])
