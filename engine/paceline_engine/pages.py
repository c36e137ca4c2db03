"""Who holds which KV page. Integers only; kv.py has the memory."""

import heapq

PAGE_SIZE = 32  # tokens; the native kernels are built for this


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


class PageAllocator:
    """Hands out the lowest free page, so that the pool's memory is touched only as far as it is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(range(total))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self.total - self.free

    def allocate(self) -> int:
        return heapq.heappop(self._free)

    def release(self, page: int) -> None:
        heapq.heappush(self._free, page)


class PageTable:
    """The pages of one sequence, which it alone gives back."""

    def __init__(self, allocator: PageAllocator) -> None:
        self._allocator = allocator
        self.pages: list[int] = []
        self.cached = 0  # how many of the sequence's tokens have their keys and values in the pages

    @property
    def reach(self) -> int:
        """How many slots the table could have, with every free page."""
        return (len(self.pages) + self._allocator.free) * PAGE_SIZE

    def reserve(self, slots: int) -> bool:
        """Grows to `slots`, or changes nothing and returns False."""
        if slots > self.reach:
            return False
        while len(self.pages) < pages_for(slots):
            self.pages.append(self._allocator.allocate())
        return True

    def keep(self, cached: int) -> None:
        """Records that the first `cached` slots are filled, and gives back the pages past them."""
        self.cached = cached
        while len(self.pages) > pages_for(cached):
            self._allocator.release(self.pages.pop())

    def release(self) -> None:
        self.keep(0)
