"""A tokenizer as a map between tokens and bytes, for pieces cut from anywhere in a text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tokenizers import Tokenizer

from paceline_engine.errors import ModelError
from paceline_engine.vocabulary import MAX_VOCABULARY, SPACE_MARK, components, is_byte_level

UNSPELLED = -1  # stands for one byte that no token spells

_LONGEST_TOKEN = 512  # bytes; a longer token counts as empty, which bounds the text that ids can stand for
_LONGEST_FRAGMENT = 4  # bytes of a token that is matched among bytes that are not UTF-8
_NOT_UTF8 = re.compile("([\udc80-\udcff]+)")  # as the error handler "surrogateescape" decodes them
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

# Byte-level BPE writes a printable byte as that Latin-1 character, and the others from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_TO_LATIN1 = {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


class ByteTokenizer:
    """Unlike the tokenizer that it is made from, it adds no leading space and normalises nothing."""

    def __init__(self, name: str, tokenizer_json: str) -> None:
        """Raises ModelError."""
        try:
            description = json.loads(tokenizer_json or "{}")
            byte_level = is_byte_level(name, description)
            self._tokenizer = Tokenizer.from_str(json.dumps(_verbatim(description)))
        except ModelError:
            raise
        except BaseException as error:  # a panic in `tokenizers` is no Exception
            raise ModelError(f"the tokenizer of {name} cannot be read: {error!r:.200}") from error
        ids = self._tokenizer.get_vocab()
        if not 0 <= max(ids.values(), default=-1) < MAX_VOCABULARY:
            raise ModelError(f"the tokenizer of {name} must have 1 to {MAX_VOCABULARY:,} ids")
        added = self._tokenizer.get_added_tokens_decoder()
        self.controls = {token.content for token in added.values()}
        self.pieces = [b""] * (max(ids.values()) + 1)  # each id's bytes
        for token, index in ids.items():
            if byte_level:
                piece = token.encode() if index in added else _byte_level_piece(token)
            else:
                piece = _sentence_piece(token)
            self.pieces[index] = piece if len(piece) <= _LONGEST_TOKEN else b""
        model = description["model"]
        unknown = ids.get(model.get("unk_token"), model.get("unk_id"))
        self._unknown = unknown if isinstance(unknown, int) else None
        self._fragments = {
            piece: index for index, piece in enumerate(self.pieces) if 0 < len(piece) <= _LONGEST_FRAGMENT
        }

    def size(self, token: int) -> int:
        """In bytes."""
        return 1 if token == UNSPELLED else len(self.pieces[token])

    def encode(self, text: bytes) -> list[int]:
        """Tokens whose sizes add up to the text's, even if it starts or ends inside a character."""
        try:
            return self._encode_characters(text.decode(), text)
        except UnicodeDecodeError:
            tokens: list[int] = []
            for place, run in enumerate(_NOT_UTF8.split(text.decode(errors="surrogateescape"))):
                data = run.encode(errors="surrogateescape")
                tokens += self._encode_fragments(data) if place % 2 else self._encode_characters(run, data)
            return tokens

    def encode_after(self, before: bytes, text: bytes) -> list[int] | None:
        """The tokens of `text` amid a longer text, or None if one token would span `before` and `text`."""
        whole, tokens = before + text, None
        if whole.endswith((b"\n", b"\t")):
            # Many tokenizers keep a run of these whole only at a text's end. Here a word will likely follow.
            tokens = self.encode(whole + b"a")
            tokens = tokens[:-1] if self.size(tokens[-1]) == 1 else None
        tokens = tokens or self.encode(whole)
        count = covered = 0
        while covered < len(before):
            count, covered = count + 1, covered + self.size(tokens[count])
        return tokens[count:] if covered == len(before) else None

    def _encode_characters(self, text: str, data: bytes) -> list[int]:
        try:
            tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            tokens = []  # it has no token for unknown characters, or its pattern gave up
        if b"".join([self.pieces[token] for token in tokens]) == data:
            return tokens
        return list(self._aligned(tokens, data))

    def _aligned(self, tokens: Iterable[int], data: bytes) -> Iterator[int]:
        """Fills in what the tokenizer dropped, or gave as its unknown token."""
        at = 0
        for token in tokens:
            piece = self.pieces[token]
            if piece and token != self._unknown and (found := data.find(piece, at)) >= 0:
                yield from self._encode_fragments(data[at:found])
                yield token
                at = found + len(piece)
        yield from self._encode_fragments(data[at:])

    def _encode_fragments(self, data: bytes) -> Iterator[int]:
        """By the longest match."""
        at = 0
        while at < len(data):
            starts = (data[at : at + size] for size in range(_LONGEST_FRAGMENT, 0, -1))
            token = next((self._fragments[each] for each in starts if each in self._fragments), UNSPELLED)
            yield token
            at += self.size(token)


def starts_character(text: bytes, at: int) -> bool:
    return at >= len(text) or text[at] & 0xC0 != 0x80


def ending(pieces: Sequence[bytes], count: int) -> bytes:
    """The last `count` pieces, and up to three more if those would start inside a character."""
    for more in range(4):
        text = b"".join(pieces[-count - more :])
        if starts_character(text, 0):
            break
    return text


def _verbatim(description: dict[str, Any]) -> dict[str, Any]:
    """Edits a tokenizer.json so that its tokens spell exactly the text."""
    marks_spaces = any(each.get("content") == SPACE_MARK for each in components(description["normalizer"]))
    replacing = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
    for each in components(description["pre_tokenizer"]):
        if "add_prefix_space" in each:
            each["add_prefix_space"] = each["type"] == "Metaspace"  # whose scheme then decides
        if each["type"] == "Metaspace":
            each["prepend_scheme"] = "never"
    for token in description["added_tokens"]:
        token.update(lstrip=False, rstrip=False)
    if "dropout" in description["model"]:
        description["model"]["dropout"] = None
    unused = dict.fromkeys(("truncation", "padding", "post_processor", "decoder"))
    return description | unused | {"normalizer": replacing if marks_spaces else None}


def _byte_level_piece(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()


def _sentence_piece(token: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(byte[1]) if byte else token.replace(SPACE_MARK, " ").encode()
