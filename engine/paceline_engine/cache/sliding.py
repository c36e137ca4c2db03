"""The pages of sliding layers, which a sequence gives up as they fall behind its window."""

from collections.abc import Sequence

from paceline_engine.cache.pages import PAGE_SIZE, PageAllocator, PageTable, pages_for, prompt_boundary


class SlidingTable(PageTable):
    """A cached prefix is usable only up to where the sliding pages of a whole window are cached too.

    A page behind the window stays cached, but is the first to be evicted. The exceptions are the windows at
    which a later request is likely to resume: at the end of the prompt, and at the end of its cached prefix.
    """

    def __init__(
        self,
        pages: PageAllocator,
        sliding: PageAllocator,
        salt: str,
        prompt_length: int,
        window: int,
        ahead: int,
    ) -> None:
        """A step never reaches more than `ahead` slots past the cached tokens."""
        super().__init__(pages, salt)
        self._sliding, self._window = sliding, window
        # A long prompt gets these at admission. Taken as needed, two could evict each other for ever.
        self._most_pages = pages_for(window) + pages_for(ahead) + 2
        self._first = 0  # the entries of `sliding_pages` before this are placeholders
        self._lasting = set(self._window_at(prompt_boundary(prompt_length)))

    @property
    def reach(self) -> int:
        sliding = len(self.sliding_pages) + self._sliding.free
        enough = sliding >= self._first + self._most_pages
        return super().reach if enough else min(super().reach, sliding * PAGE_SIZE)

    def reuse(self, tokens: Sequence[int]) -> None:
        matches, held = self._matches(tokens), self.cached // PAGE_SIZE
        self._lasting.update(self._window_at(self.cached + len(matches) * PAGE_SIZE) if matches else ())
        end, missing = held, -1
        for index, digest in enumerate(matches, held):
            missing = missing if digest in self._sliding else index
            end = index + 1 if missing < self._window_at((index + 1) * PAGE_SIZE).start else end
        if end == held:
            return
        super().reuse(tokens[: end * PAGE_SIZE + 1])
        reserved = self.sliding_pages[held:]  # not yet written, so they can serve further on
        del self.sliding_pages[held:]
        self._release_behind()
        self._first = self._window_at(self.cached).start
        self.sliding_pages += [0] * (self._first - held)
        self.sliding_pages += map(self._sliding.share, self._digests[1 + len(self.sliding_pages) :])
        self.sliding_pages += reserved
        self._trim(len(self.pages) * PAGE_SIZE)

    def reserve(self, slots: int) -> bool:
        if not super().reserve(slots):
            return False
        while len(self.sliding_pages) < min(pages_for(slots), self._first + self._most_pages):
            self.sliding_pages.append(self._sliding.allocate())
        return True

    def _publish(self, tokens: Sequence[int], cached: int) -> None:
        published = len(self._digests) - 1
        super()._publish(tokens, cached)
        for page, digest in zip(self.sliding_pages[published:], self._digests[published + 1 :], strict=False):
            self._sliding.publish(page, digest)
        self._release_behind()

    def _queue_move(self, destination: int, source: int) -> None:
        super()._queue_move(destination, source)
        self._allocator.queue_move(*(~self._slot(self.sliding_pages, each) for each in (destination, source)))

    def _trim(self, slots: int) -> None:
        super()._trim(slots)
        for page in reversed(self.sliding_pages[max(self._first, pages_for(slots)) :]):
            self._sliding.release(page)
        del self.sliding_pages[pages_for(slots) :]
        self._first = min(self._first, pages_for(slots))

    def _release_behind(self) -> None:
        while self._first < min(self._window_at(self.cached).start, len(self.sliding_pages)):
            self._sliding.release(self.sliding_pages[self._first], cold=self._first not in self._lasting)
            self.sliding_pages[self._first] = 0
            self._first += 1

    def _window_at(self, position: int) -> range:
        """The indices of the full pages that the token at this position attends to."""
        return range(max(0, position + 1 - self._window) // PAGE_SIZE, position // PAGE_SIZE)
