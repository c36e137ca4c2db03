"""Which tokens a grammar allows next, by llguidance."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray
from tokenizers import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)  # a verbose error quotes the output
_GRAMMARS_KEPT = 32
_END = "<|end of grammar|>"


class GrammarError(Exception):
    """A grammar cannot be compiled or followed. The message gives the cause."""


class Grammar:
    """A place in a grammar. It knows no EOS token: who samples decides what may end an output."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer

    @property
    def exhausted(self) -> bool:
        """Whether the text is whole and nothing can follow it."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)

    def forced(self) -> list[int]:
        tokens = [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()
        return list(takewhile(lambda token: not self._tokenizer.is_special_token(token), tokens))

    def allowed(self, path: Sequence[int] = ()) -> tuple[NDArray[np.bool_], bool]:
        """After `path`: which tokens may come next, and whether the text may end. Raises GrammarError."""
        matcher = self._matcher
        taken = matcher.try_consume_tokens(list(path)) if path else 0
        bits, whole = matcher.compute_bitmask(), matcher.is_accepting()
        if matcher.is_error():
            raise GrammarError(matcher.get_error())
        if taken:
            matcher.rollback(taken)
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").view(np.bool_)
        if not whole and self._tokenizer.is_special_token(first := int(mask.argmax())):
            # Where forced text reads like a special token, llguidance offers only that, and then refuses it.
            spelled = self._tokenizer.greedy_tokenize(self._tokenizer.decode_str([first]))
            mask[first], mask[spelled[:1]] = False, True
        return mask, whole


class Grammars:
    """Compiles grammars for one tokenizer."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        """`size` is above every token id."""
        self._tokenizer: LLTokenizer | None = None
        self._problem = ""
        self._compiled = lru_cache(_GRAMMARS_KEPT)(self._compile)
        try:
            # llguidance needs an EOS token, and gets one that no model has.
            copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
            copy.no_padding()
            copy.no_truncation()
            copy.add_special_tokens([_END])
            self._tokenizer = LLTokenizer(copy.to_str(), n_vocab=size + 1, eos_token=copy.token_to_id(_END))
        except (AttributeError, ValueError) as error:
            self._problem = f"llguidance cannot read this model's tokenizer: {error}"

    def start(self, source: str) -> Grammar:
        """`source` is in llguidance's Lark syntax. Raises GrammarError."""
        if self._tokenizer is None:
            raise GrammarError(self._problem)
        return Grammar(self._compiled(self._tokenizer, source).deep_copy(), self._tokenizer)

    def token_bytes(self, token: int) -> bytes | None:
        return self._tokenizer.decode_bytes([token]) if self._tokenizer else None

    def _compile(self, tokenizer: LLTokenizer, source: str) -> LLMatcher:
        matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(source), log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # a grammar that matches nothing fails only here
        if matcher.is_error():
            raise GrammarError(_cause(matcher.get_error()))
        return matcher


def _cause(error: str) -> str:
    """Without the excerpts of the Lark source and the places in it, which the client has never seen."""
    if error.startswith("NoExtension"):
        return "no text can match it"
    first, *others = error.split("\n")
    details = (line.removeprefix("error:") for line in others if line.startswith("error:"))
    return re.sub(r"^at \d+\(\d+\): ", "", first) + "".join(details)
