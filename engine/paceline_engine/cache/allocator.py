"""The allocator for a model's whole pool, and the kind of table that its sequences need."""

from paceline_engine.cache.pages import PageAllocator, PageTable
from paceline_engine.cache.pool import KVPool
from paceline_engine.cache.sliding import SlidingTable
from paceline_engine.cache.states import HybridTable


class CacheAllocator(PageAllocator):
    """Recurrent states and sliding layers' pages are held, shared and evicted as other pages are."""

    def __init__(self, pool: KVPool, *, share_prefixes: bool = True) -> None:
        super().__init__(pool.pages, share_prefixes=share_prefixes)
        self._side = pool.side
        self.states = PageAllocator(pool.side.states, share_prefixes=share_prefixes)
        self.sliding = PageAllocator(pool.side.sliding_pages, share_prefixes=share_prefixes)

    @property
    def usage(self) -> float:
        """The part that sequences hold of whichever pool is fullest."""
        return max(each.used / each.total for each in (self, self.states, self.sliding) if each.total)

    def table(self, salt: str, prompt_length: int) -> PageTable:
        if self.states.total:
            return HybridTable(self, self.states, salt, prompt_length)
        if self.sliding.total:
            return SlidingTable(self, self.sliding, salt, prompt_length, self._side.window, self._side.ahead)
        return PageTable(self, salt)
