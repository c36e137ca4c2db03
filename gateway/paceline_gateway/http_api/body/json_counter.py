"""Counts the containers, strings and commas of a JSON body as it arrives, without parsing it."""

_OTHER_BYTES = bytes(range(256)).translate(None, b'"[{,')


class JsonCounter:
    """Ignores brackets and commas inside strings. For invalid JSON, counts hold up to the first error."""

    def __init__(self) -> None:
        self.size = 0
        self.containers = 0  # objects and lists
        self.commas = 0
        self._quotes = 0
        self._escaped = False  # whether the next byte follows a backslash

    @property
    def strings(self) -> int:
        """Keys are strings too."""
        return self._quotes // 2

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self._escaped:
            chunk = b"\\" + chunk
        chunk = chunk.replace(b"\\\\", b"")
        self._escaped = chunk.endswith(b"\\")
        # Each quote that is left opens or closes a string, so every other piece lies outside of strings.
        pieces = chunk.replace(b'\\"', b"").translate(None, _OTHER_BYTES).split(b'"')
        outside = b"".join(pieces[self._quotes % 2 :: 2])
        commas = outside.count(b",")
        self._quotes += len(pieces) - 1
        self.commas += commas
        self.containers += len(outside) - commas
