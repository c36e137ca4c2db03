"""Remembers requests that may crash verifiers, so that one such request cannot take down the fleet."""

import hashlib
import time
from dataclasses import dataclass
from functools import cached_property

from paceline.v1 import generation_pb2 as pb

REMEMBERED_SECONDS = 600
_REMEMBERED_REQUESTS = 4096


@dataclass(frozen=True)
class Record:
    lost: frozenset[str] = frozenset()  # verifier instances lost while running the request
    others_were_ready: bool = False  # at the time of the latest loss
    expiry: float = 0.0


@dataclass(frozen=True)
class Content:
    """Identifies a request by a hash of its bytes, which is computed only while there are suspects."""

    request: pb.GenerateStreamRequest

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.request.SerializeToString(deterministic=True)).digest()


class Suspects:
    """Keyed by request content, not id, so that crashes caused by a client's own retries count too."""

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
