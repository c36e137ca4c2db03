"""What both ends of the draft stream must agree on, beyond draft.proto."""

from collections.abc import Collection, Iterable

PROTOCOL_VERSION = 1
EMPTY_PREFIX_HASH = 0xCBF29CE484222325

# Requests, metrics and the status tell sources apart by name, so no draft head may have one of these.
BUILT_IN_SOURCES = frozenset({"grammar", "history", "lookup", "mtp", "prediction"})
# A draft model may have the other names, as in the first release, while those sources are off.
USUAL_SOURCES = frozenset({"grammar", "lookup", "prediction"})


def name_clashes(drafts: Iterable[str], taken: Collection[str]) -> list[str]:
    """The reason to refuse each of these drafts that is named like one of the `taken` sources."""
    return [
        f"the draft {name!r} has the name of a built-in source; if it is a folder, call it ./{name}"
        for name in drafts
        if name in taken
    ]


def extend_hash(prefix_hash: int, tokens: Iterable[int]) -> int:
    for token in tokens:
        prefix_hash = (prefix_hash ^ token) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return prefix_hash
