"""Which sequences run in the next step, and with how many of their known tokens."""

from collections import Counter, deque
from collections.abc import Iterable
from itertools import chain

from paceline_engine.cache.pages import PAGE_SIZE, pages_for
from paceline_verifier.core.fairness import Turns
from paceline_verifier.sequence import Sequence

_SCORED_ROWS = 4 * PAGE_SIZE  # of a prompt whose logprobs are wanted; each has a whole row of logits
# A prompt may overtake one that is this many times longer. If they start alike, little is computed twice.
_SHORTER = 4


class Scheduler:
    """Tenants get equal shares of the batch, the pages and each step's prefill, as far as they want them.

    Within a tenant it is first come, first served. A preempted sequence gives up its pages, and later
    computes again what the prefix cache has lost of them.
    """

    def __init__(self, max_sequences: int, max_tokens: int) -> None:
        self._max_sequences = min(max_sequences, max_tokens)
        self.max_tokens = max_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self.open_choices: Counter[str] = Counter()  # running and waiting, by tenant
        self._turns = Turns()

    def add(self, sequence: Sequence) -> None:
        """Requests moved from another verifier have waited once already, so they alternate with new ones."""
        self._turns.join(sequence.tenant, self.open_choices)
        self.open_choices[sequence.tenant] += 1
        place = len(self.waiting)
        if sequence.request.moved:
            ahead = (at for at, each in enumerate(self.waiting) if each.request.moved or each.started)
            place = max(ahead, default=-2) + 2
        self.waiting.insert(place, sequence)

    @property
    def crowded(self) -> bool:
        """Whether a request that came now would have to wait."""
        return len(self.running) + len(self.waiting) >= self._max_sequences

    @property
    def one_request(self) -> bool:
        leaders = (each.leader or each for each in chain(self.running, self.waiting))
        first = next(leaders, None)
        return all(each is first for each in leaders)

    def remove_finished(self) -> list[Sequence]:
        finished = [sequence for sequence in (*self.running, *self.waiting) if sequence.finish_reason]
        if finished:
            self.running = [sequence for sequence in self.running if not sequence.finish_reason]
            self.waiting = deque(sequence for sequence in self.waiting if not sequence.finish_reason)
            self.open_choices -= Counter(sequence.tenant for sequence in finished)
        for sequence in finished:
            sequence.table.release()
        return finished

    def decoding(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.decoding]

    def prefill_start(self) -> int:
        """The longest context that a prefill in progress follows."""
        return max((each.table.cached for each in self.running if each.uncached > 1), default=0)

    def scoring(self) -> bool:
        """Whether any prompt has yet to get its logprobs."""
        return any(sequence.scoring for sequence in (*self.running, *self.waiting))

    def prefill_backlog(self) -> int:
        """About how many rows of prefill the next step could have."""
        rows = sum(sequence.uncached for sequence in self.running if sequence.uncached > 1)
        if self.waiting and len(self.running) < self._max_sequences:
            first = self.waiting[0]
            rows += first.uncached if first.table.reach >= len(first.tokens) else 0
        return min(rows, self.max_tokens)

    def plan(self, prefill_tokens: int) -> dict[Sequence, int]:
        """Reserves pages for all known tokens. Decoding goes first; prefill gets at most `prefill_tokens`."""
        squeezed = self._keep_running()
        self._admit(passed_over=squeezed)
        plan = {sequence: 1 for sequence in self.running if sequence.uncached == 1}
        left = min(prefill_tokens, self.max_tokens - len(plan))
        reading = _by_tenant(each for each in self.running if each.uncached > 1 and not _awaits_leader(each))
        # Tenants with the least to prefill go first, so that the rest of their shares goes to the others.
        queues = sorted(reading.values(), key=lambda queue: sum(each.uncached for each in queue))
        for done, queue in enumerate(queues):
            left -= self._read_prompts(plan, queue, -(-left // (len(queues) - done)))
        self._turns.steps.update(
            {each.tenant for each, count in plan.items() if each.table.cached + count > each.preempted_at}
        )
        return plan

    def reserve_draft(self, sequence: Sequence, nodes: int) -> int:
        """Returns how many of the nodes got slots. It takes only free pages: a draft never preempts."""
        nodes = min(nodes, sequence.table.most_nodes, sequence.table.reach - len(sequence.tokens))
        sequence.table.reserve(len(sequence.tokens) + nodes)
        return nodes

    def preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.preempted_at = max(sequence.preempted_at, sequence.table.cached)
        sequence.table.release()
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _read_prompts(self, plan: dict[Sequence, int], reading: list[Sequence], rows: int) -> int:
        """Gives out up to `rows` among one tenant's sequences, and returns how many."""
        given = 0
        if reading[0].uncached > rows:
            # The oldest prompt keeps half of the rows. With the rest, much shorter ones get past it.
            short = [each for each in reading if _SHORTER * each.uncached <= reading[0].uncached]
            given = self._prefill(plan, short, rows // 2)
        return given + self._prefill(plan, reading, rows - given)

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

    def _keep_running(self) -> set[str]:
        """Finds a page for each new token. Returns the tenants that had to give some up."""
        squeezed = set()
        for sequence in list(self.running):
            while sequence.table.pages and not sequence.table.reserve(len(sequence.tokens)):
                running = _by_tenant(self.running)
                tenant = max(running, key=lambda each: len(running) > 1 and _pages(running[each]))
                self.preempt(running[tenant][-1])
                squeezed.add(tenant)
        return squeezed

    def _admit(self, passed_over: set[str]) -> None:
        """The tenant with the fewest running goes next. Each tenant's sequences start strictly in order."""
        if not self.waiting or (len(self.open_choices) == 1 and len(self.running) >= self._max_sequences):
            return
        queues = {tenant: deque(queue) for tenant, queue in _by_tenant(self.waiting).items()}
        running = Counter(each.tenant for each in self.running)
        blocked = False
        while tenants := [each for each, queue in queues.items() if queue and each not in passed_over]:
            tenant = min(tenants, key=lambda each: (running[each], self._turns.steps[each]))
            # Once a tenant is blocked, only tenants with nothing running may take what comes free.
            if (blocked and running[tenant]) or not self._make_room(queues[tenant][0], passed_over):
                passed_over.add(tenant)
                blocked = True
                continue
            self.waiting.remove(sequence := queues[tenant].popleft())
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.table.cached
            self.running.append(sequence)
            running[tenant] += 1

    def _make_room(self, sequence: Sequence, preempted: set[str]) -> bool:
        """Gets it a place and its pages, if it can. Adds the tenants that it preempts to `preempted`."""
        no_place = len(self.running) >= self._max_sequences
        if not no_place and _reserve(sequence):
            return True
        victims = self._victims(sequence, no_place=no_place) if len(self.open_choices) > 1 else []
        for victim in victims:
            self.preempt(victim)
            preempted.add(victim.tenant)
        return bool(victims) and _reserve(sequence)

    def _victims(self, sequence: Sequence, *, no_place: bool) -> list[Sequence]:
        """Other tenants' youngest sequences that make room for this one. Empty if that would be unfair."""
        others = _by_tenant(self.running)
        own = others.pop(sequence.tenant, [])
        victims: list[Sequence] = []

        def is_due(tenant: str) -> bool:
            return not own and self._turns.is_due(sequence.tenant, before=tenant)

        if no_place:
            yielding = [each for each, queue in others.items() if len(queue) > len(own) + 1 or is_due(each)]
            if not yielding:
                return []
            most = max(yielding, key=lambda each: (len(others[each]), self._turns.steps[each]))
            victims.append(others[most].pop())

        # A page is freed when the last of the sequences that share it lets go.
        holders = {tenant: Counter(_held(queue)) for tenant, queue in others.items()}
        needed = pages_for(len(sequence.tokens))
        share = _pages(own) + needed
        available = (
            sequence.table.reach // PAGE_SIZE + _pages(self.running) - _pages(chain(own, *others.values()))
        )
        while available < needed:
            yielding = [
                each
                for each, queue in others.items()
                if (len(queue) > 1 and len(holders[each]) > 2 * share) or (queue and is_due(each))
            ]
            if not yielding:
                return []
            most = max(yielding, key=lambda each: len(holders[each]))
            victims.append(others[most].pop())
            for page in victims[-1].table.pages:
                holders[most][page] -= 1
                if not holders[most][page]:
                    del holders[most][page]
                    available += 1
        return victims

    def _reuse_prefix(self, sequence: Sequence) -> None:
        before = sequence.table.cached
        sequence.reuse_prefix()
        if not sequence.produced and sequence.cached_tokens is not None:
            gained = sequence.table.cached - before
            sequence.cached_tokens = min(sequence.cached_tokens + gained, sequence.table.cached)


def _by_tenant(sequences: Iterable[Sequence]) -> dict[str, list[Sequence]]:
    groups: dict[str, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.tenant, []).append(sequence)
    return groups


def _held(sequences: Iterable[Sequence]) -> Iterable[int]:
    return chain.from_iterable(each.table.pages for each in sequences)


def _pages(sequences: Iterable[Sequence]) -> int:
    return len(set(_held(sequences)))


def _reserve(sequence: Sequence) -> bool:
    sequence.reuse_prefix()
    if not (reserved := sequence.table.reserve(len(sequence.tokens))):
        sequence.table.release()
    return reserved


def _awaits_leader(sequence: Sequence) -> bool:
    """A request's later choices wait for the first one's prefill, and then share its pages."""
    leader = sequence.leader
    prefilling = leader and leader.table.pages and not (leader.produced or leader.finish_reason)
    return bool(prefilling and sequence.uncached > PAGE_SIZE)
