"""Which sequences run in the next step, and with how many of their known tokens."""

from collections import deque
from collections.abc import Collection

from paceline_engine.pages import PAGE_SIZE
from paceline_verifier.sequence import Sequence

_SCORED_ROWS = 4 * PAGE_SIZE  # of a prompt whose logprobs are wanted; each has a whole row of logits
_SHORTER = 4  # times; so little is computed twice if the two prompts start alike


class Scheduler:
    """First come, first served. When pages run out the youngest gives its own up, and later starts over."""

    def __init__(self, max_sequences: int, max_tokens: int) -> None:
        self._max_sequences = min(max_sequences, max_tokens)
        self.max_tokens = max_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """A request that has lost its verifier has waited once, so such go first, in turn with new ones."""
        place = len(self.waiting)
        if sequence.request.moved:
            ahead = (at for at, each in enumerate(self.waiting) if each.request.moved or each.started)
            place = max(ahead, default=-2) + 2
        self.waiting.insert(place, sequence)

    @property
    def crowded(self) -> bool:
        """Whether a request that came now would have to wait."""
        return len(self.running) + len(self.waiting) >= self._max_sequences

    def remove_finished(self) -> list[Sequence]:
        finished = [sequence for sequence in (*self.running, *self.waiting) if sequence.finish_reason]
        if finished:
            self.running = [sequence for sequence in self.running if not sequence.finish_reason]
            self.waiting = deque(sequence for sequence in self.waiting if not sequence.finish_reason)
        for sequence in finished:
            sequence.table.release()
        return finished

    def decoding(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.produced and sequence.uncached == 1]

    def unread(self) -> int:
        """About how many rows of prefill the next step could have."""
        rows = sum(sequence.uncached for sequence in self.running if sequence.uncached > 1)
        if self.waiting and len(self.running) < self._max_sequences:
            first = self.waiting[0]
            rows += first.uncached if first.table.reach >= len(first.tokens) else 0
        return min(rows, self.max_tokens)

    def plan(self, prefill_tokens: int, resting: Collection[Sequence] = ()) -> dict[Sequence, int]:
        """Reserves pages for all known tokens. Decoding goes first; prefill gets at most `prefill_tokens`."""
        if not self._keep_running():
            self._admit()
        plan = {
            sequence: 1 for sequence in self.running if sequence.uncached == 1 and sequence not in resting
        }
        left = min(prefill_tokens, self.max_tokens - len(plan))
        reading = [each for each in self.running if each.uncached > 1 and not _awaits_leader(each)]
        if reading and reading[0].uncached > left:
            # The oldest prompt keeps half of the rows. With the rest, much shorter ones get past it.
            short = [each for each in reading if _SHORTER * each.uncached <= reading[0].uncached]
            left -= self._prefill(plan, short, left // 2)
        self._prefill(plan, reading, left)
        return plan

    def _prefill(self, plan: dict[Sequence, int], sequences: list[Sequence], rows: int) -> int:
        """Gives out up to `rows`, in order, and returns how many."""
        left = rows
        for sequence in sequences:
            if left > 0 and sequence not in plan:
                # Again here, because a sequence just ahead may have filled the same prefix meanwhile.
                self._reuse_prefix(sequence)
                plan[sequence] = min(sequence.uncached, left, _SCORED_ROWS if sequence.scoring else left)
                left -= plan[sequence]
        return rows - left

    def _keep_running(self) -> bool:
        """Finds a page for each new token. Returns whether that took a preemption."""
        before = self.preemptions
        for sequence in self.running:  # the list may lose its tail meanwhile
            while sequence in self.running and not sequence.table.reserve(len(sequence.tokens)):
                youngest = self.running.pop()
                youngest.table.release()
                self.waiting.appendleft(youngest)
                self.preemptions += 1
        return self.preemptions > before

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self._max_sequences:
            sequence = self.waiting[0]
            sequence.reuse_prefix()
            if not sequence.table.reserve(len(sequence.tokens)):
                sequence.table.release()
                return
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.table.cached
            self.running.append(self.waiting.popleft())

    def _reuse_prefix(self, sequence: Sequence) -> None:
        before = sequence.table.cached
        sequence.reuse_prefix()
        if not sequence.produced and sequence.cached_tokens is not None:
            gained = sequence.table.cached - before
            sequence.cached_tokens = min(sequence.cached_tokens + gained, sequence.table.cached)


def _awaits_leader(sequence: Sequence) -> bool:
    """A later choice gets the prompt's full pages from the first one, which is older and so is running."""
    leader = sequence.leader
    return bool(leader and not (leader.produced or leader.finish_reason) and sequence.uncached > PAGE_SIZE)
