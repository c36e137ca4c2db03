"""Decodes user-written text files, whatever encoding their editor chose."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark, and with any line ending made a newline."""
    return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n").replace("\r", "\n")
