"""A tokenizer's id-to-token map, and whether a draft's agrees with a target's or can be translated."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

from paceline_engine.errors import ModelError

MAX_VOCABULARY = 1 << 22
MAX_TOKENIZER_BYTES = 64 << 20  # of a tokenizer.json, or of an id-to-token map, that is sent to a proposer
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece writes a space as this

_SHOWN = 5


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]  # by id; "" where no token has the id
    added: frozenset[int]  # special tokens, and others added after training the tokenizer

    @classmethod
    def of(cls, ids: Mapping[str, int], added: Iterable[int]) -> "Vocabulary":
        tokens = [""] * (max(ids.values()) + 1)
        for token in sorted(ids):  # sorted, so that the digest is stable if two tokens share an id
            tokens[ids[token]] = token
        return cls(tuple(tokens), frozenset(added))

    def usable_size(self, embedding_rows: int) -> int:
        """Ids from here on are padding rows without a token, or tokens without a row."""
        return min(len(self.tokens), embedding_rows)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self.tokens).encode()).digest()


def compare(target_name: str, target: Vocabulary, draft_name: str, draft: Vocabulary) -> list[str]:
    """Returns warnings if the draft can guess for the target, and raises ModelError if it cannot."""
    differing, renamed = [], []
    for index, (ours, theirs) in enumerate(zip_longest(target.tokens, draft.tokens, fillvalue="")):
        if ours == theirs:
            continue
        if (ours and index not in target.added) or (theirs and index not in draft.added):
            differing.append((index, ours, theirs))
        elif ours and theirs:
            renamed.append((index, ours, theirs))
    if differing:
        raise ModelError(
            f"the draft {draft_name} and the target {target_name} have different tokenizers: "
            f"{_describe(differing)}. Choose a draft that shares the target's tokenizer, "
            "or pass --translate-drafts"
        )
    if renamed:
        return [
            f"the draft {draft_name} names special tokens unlike the target {target_name}: "
            + _describe(renamed)
        ]
    return []


def check_translatable(name: str, tokenizer: object) -> None:
    """Raises ModelError if drafts cannot be translated to or from this transformers tokenizer."""
    text = tokenizer_json(tokenizer)
    is_byte_level(name, json.loads(text or "{}"))
    if len(text.encode()) > MAX_TOKENIZER_BYTES:
        raise ModelError(
            f"cannot translate drafts: the tokenizer of {name} is over {MAX_TOKENIZER_BYTES >> 20} MiB"
        )


def tokenizer_json(tokenizer: object) -> str:
    """A transformers tokenizer in the format of tokenizer.json; empty if it has no such form."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return str(backend.to_str()) if backend else ""


def is_byte_level(name: str, description: Mapping[str, Any]) -> bool:
    """Of a tokenizer.json: True for byte-level BPE, False for SentencePiece. Others raise ModelError."""
    parts = [each for key in ("normalizer", "pre_tokenizer") for each in components(description.get(key))]
    if any(each["type"] == "ByteLevel" for each in parts):
        return True
    if any(SPACE_MARK in (each.get("replacement"), each.get("content")) for each in parts):
        return False
    raise ModelError(
        f"cannot translate drafts: the tokenizer of {name} is not a byte-level BPE or SentencePiece "
        "tokenizer that the tokenizers library runs"
    )


def components(part: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A tokenizer.json's normalizer or pre-tokenizer, and those nested in it."""
    if part:
        yield part
        for each in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from components(each)


def _describe(differences: list[tuple[int, str, str]]) -> str:
    def show(token: str) -> str:
        return repr(token[:40]) if token else "missing"

    examples = "; ".join(
        f"id {index} is {show(ours)} in the target and {show(theirs)} in the draft"
        for index, ours, theirs in differences[:_SHOWN]
    )
    count = "1 id differs" if len(differences) == 1 else f"{len(differences):,} ids differ"
    return f"{count} ({examples}{'; ...' if len(differences) > _SHOWN else ''})"
