"""The requests that verifiers were working on when they were lost."""

import hashlib
import time
from dataclasses import dataclass

from paceline.v1 import generation_pb2 as pb

REMEMBERED_SECONDS = 600
_REMEMBERED_REQUESTS = 4096


@dataclass(frozen=True)
class Record:
    lost: frozenset[str] = frozenset()  # the instances that it may have brought down
    left_others: bool = False  # whether other verifiers were serving when the latest was lost
    expiry: float = 0.0


class Suspects:
    """Known by their content, so that a client's own retries add up too. Verifiers are known by instance."""

    def __init__(self) -> None:
        self._records: dict[bytes, Record] = {}  # oldest first

    def blame(self, request: pb.GenerateStreamRequest, instance: str, *, left_others: bool) -> None:
        lost = self.record(request).lost | {instance}
        self._records.pop(digest := _digest(request), None)
        self._records[digest] = Record(lost, left_others, time.monotonic() + REMEMBERED_SECONDS)

    def clear(self, request: pb.GenerateStreamRequest) -> None:
        if self._records:
            self._records.pop(_digest(request), None)

    def record(self, request: pb.GenerateStreamRequest) -> Record:
        while self._records:
            digest, oldest = next(iter(self._records.items()))
            if oldest.expiry > time.monotonic() and len(self._records) <= _REMEMBERED_REQUESTS:
                return self._records.get(_digest(request), Record())
            del self._records[digest]
        return Record()


def _digest(request: pb.GenerateStreamRequest) -> bytes:
    return hashlib.sha256(request.SerializeToString(deterministic=True)).digest()
