"""The requests that verifiers were working on when they were lost."""

import hashlib
import time
from collections.abc import Collection

from paceline.v1 import generation_pb2 as pb

REMEMBERED_SECONDS = 600
_REMEMBERED_REQUESTS = 4096


class Suspects:
    """Known by their content, so that a client's own retries add up too. Verifiers are known by instance."""

    def __init__(self) -> None:
        self._records: dict[bytes, tuple[float, frozenset[str]]] = {}  # oldest first

    def blame(self, request: pb.GenerateStreamRequest, instance: str) -> None:
        lost = self.victims(request, ()) | {instance}
        self._records.pop(digest := _digest(request), None)
        self._records[digest] = time.monotonic() + REMEMBERED_SECONDS, lost

    def clear(self, request: pb.GenerateStreamRequest) -> None:
        if self._records:
            self._records.pop(_digest(request), None)

    def victims(self, request: pb.GenerateStreamRequest, serving: Collection[str]) -> frozenset[str]:
        """The instances that it may have brought down. One that is `serving` again was only out of reach."""
        while self._records:
            oldest, (expiry, _) = next(iter(self._records.items()))
            if expiry > time.monotonic() and len(self._records) <= _REMEMBERED_REQUESTS:
                _, lost = self._records.get(_digest(request), (0.0, frozenset[str]()))
                return lost.difference(serving)
            del self._records[oldest]
        return frozenset()


def _digest(request: pb.GenerateStreamRequest) -> bytes:
    return hashlib.sha256(request.SerializeToString(deterministic=True)).digest()
