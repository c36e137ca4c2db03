"""Makes a translator for each pair of a verifier's target and a draft with another tokenizer."""

import hashlib
import threading
from typing import TYPE_CHECKING

from paceline_engine.drafting.translation.byte_tokenizer import ByteTokenizer
from paceline_engine.drafting.translation.translator import Translator
from paceline_engine.vocabulary import tokenizer_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TARGETS_KEPT = 4


class Translators:
    """A tokenizer can take seconds to read, so it is read when first needed, and verifiers share it."""

    def __init__(self, *, always: bool = False) -> None:
        self.always = always  # whether to translate for verifiers that do not ask for it
        self.draft_tokenizers: dict[str, PreTrainedTokenizerBase] = {}
        self._drafts: dict[str, ByteTokenizer] = {}
        self._targets: dict[bytes, ByteTokenizer] = {}  # by digest, the last used last
        self._lock = threading.Lock()

    def between(self, target: str, target_json: bytes, draft: str) -> Translator:
        """May run in any thread. Raises ModelError."""
        tokenizer, digest = self.draft_tokenizers[draft], hashlib.sha256(target_json).digest()
        with self._lock:
            if draft not in self._drafts:
                self._drafts[draft] = ByteTokenizer(draft, tokenizer_json(tokenizer))
            read = self._targets.pop(digest, None) or ByteTokenizer(
                target, target_json.decode(errors="replace")
            )
            self._targets = dict([*self._targets.items(), (digest, read)][-_TARGETS_KEPT:])
            bos = tokenizer.bos_token_id
            return Translator(read, self._drafts[draft], bos if tokenizer.encode("")[:1] == [bos] else None)
