"""What both ends of the draft stream must agree on, beyond draft.proto."""

from collections.abc import Iterable

PROTOCOL_VERSION = 1
EMPTY_PREFIX_HASH = 0xCBF29CE484222325


def extend_hash(prefix_hash: int, tokens: Iterable[int]) -> int:
    for token in tokens:
        prefix_hash = (prefix_hash ^ token) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return prefix_hash
