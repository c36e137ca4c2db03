"""Whether a proposer is worth waiting for. A state machine, with no socket and no clock of its own."""

import statistics
from collections import deque
from enum import Enum

_FULL_SECONDS = 1.0  # how long a proposer that declined a session gets no new ones
_STALE_SECONDS = 3.0  # a delay that was measured longer ago than this is measured again
_PROBE_SECONDS, _LONGEST_PROBE_PAUSE = 0.25, 8.0


class Standing(Enum):
    GOOD = "good"
    WARNED = "warned"  # after one fault, or after a probe that ended its time aside
    SET_ASIDE = "set aside"  # nobody waits for it, and it gets only probes


class LinkHealth:
    def __init__(self, now: float) -> None:
        self.standing = Standing.GOOD
        self.probe_pause = _PROBE_SECONDS
        self._overheads: deque[float] = deque([0.0], maxlen=5)
        self._measured_at = self._wanted_at = now
        self._missed_at = self._full_until = -float("inf")

    @property
    def responsive(self) -> bool:
        return self.standing is not Standing.SET_ASIDE

    @property
    def overhead(self) -> float:
        """Seconds that a reply takes beyond its own draft steps: network and queueing."""
        return statistics.median_low(self._overheads)

    @property
    def needs_probe(self) -> bool:
        """Also when its drafts are wanted but not requested, as its delay may be what rules them out."""
        return not self.responsive or self._wanted_at > self._measured_at + _STALE_SECONDS

    def takes_sessions(self, now: float) -> bool:
        return self.responsive and now >= self._full_until

    def wanted(self, now: float) -> None:
        self._wanted_at = now

    def answered(self, overhead: float, now: float, *, on_time: bool) -> None:
        self._overheads.append(overhead)
        self._measured_at = now
        if on_time:
            self.standing, self.probe_pause = Standing.GOOD, _PROBE_SECONDS

    def missed(self, asked_at: float, now: float) -> None:
        """Requests that were waiting together count as one fault."""
        if asked_at >= self._missed_at:
            self._missed_at = now
            self.faulted()

    def faulted(self) -> None:
        self.standing = Standing.WARNED if self.standing is Standing.GOOD else Standing.SET_ASIDE

    def declined(self, now: float) -> None:
        self._full_until = now + _FULL_SECONDS

    def probed(self, overhead: float | None, now: float) -> None:
        """`overhead` is None if the probe got no answer. Pauses double until a real request is on time."""
        self._measured_at = now
        if not self.responsive:
            self.probe_pause = min(2 * self.probe_pause, _LONGEST_PROBE_PAUSE)
        if overhead is not None:
            self._overheads.clear()
            self._overheads.append(overhead)
            if not self.responsive:
                self.standing = Standing.WARNED
