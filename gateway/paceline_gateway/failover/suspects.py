"""The requests that verifiers were working on when they were lost."""

import hashlib
import time
from dataclasses import dataclass
from functools import cached_property

from paceline.v1 import generation_pb2 as pb

REMEMBERED_SECONDS = 600
_REMEMBERED_REQUESTS = 4096


@dataclass(frozen=True)
class Record:
    lost: frozenset[str] = frozenset()  # the instances that it may have brought down
    others_were_ready: bool = False  # whether other verifiers were serving when the latest was lost
    expiry: float = 0.0


@dataclass(frozen=True)
class Content:
    """A request, as suspects are told apart. It is hashed at most once, and only while there are any."""

    request: pb.GenerateStreamRequest

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.request.SerializeToString(deterministic=True)).digest()


class Suspects:
    """Known by their content, so that a client's own retries add up too. Verifiers are known by instance."""

    def __init__(self) -> None:
        self._records: dict[bytes, Record] = {}  # oldest first

    def blame(self, content: Content, instance: str, *, others_were_ready: bool) -> None:
        lost = self.record(content).lost | {instance}
        self._records.pop(content.digest, None)
        self._records[content.digest] = Record(lost, others_were_ready, time.monotonic() + REMEMBERED_SECONDS)

    def clear(self, content: Content) -> None:
        if self._records:
            self._records.pop(content.digest, None)

    def record(self, content: Content) -> Record:
        while self._records:
            digest, oldest = next(iter(self._records.items()))
            if oldest.expiry > time.monotonic() and len(self._records) <= _REMEMBERED_REQUESTS:
                return self._records.get(content.digest, Record())
            del self._records[digest]
        return Record()
