"""The calls into llguidance. Only workers import this."""

import json
import re
from collections.abc import Sequence
from itertools import takewhile

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from paceline_engine.grammar.protocol import GrammarError, State

# An object takes 4 Earley items per optional property, and llguidance's default is 2,000 items per row.
# Verbose errors would quote the model's output.
_LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=1_000_000, verbose_errors=False)
_MOST_FORCED = 256  # more than any draft is deep
# llguidance's messages for its internal limits. They suggest settings that a client cannot change.
_LIMIT_REACHED = re.compile(
    r"too many (items|states|expressions)|current row has|too big|schema too large|DNF too large|fuel"
    r"|TooComplex|too deeply nested|recursion limit|nest(ed|ing) (limit|paren)|stack level|panic",
    re.IGNORECASE,
)
_TOO_COMPLEX = "it has too many alternatives, repetitions or levels; simplify it"
_GBNF_RULE = re.compile(r'^(\w+: )%gbnf (".*")$', re.MULTILINE)


def compile_matcher(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    """`source` is in llguidance's Lark syntax, where a rule may also be `%gbnf` and a JSON string.

    A fault in GBNF raises GrammarError. Any other shows in the matcher's first state.
    """
    source = _GBNF_RULE.sub(lambda rule: f"{rule[1]}%lark {{\n{_from_gbnf(rule[2])}\n}}", source)
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(source), log_level=0, limits=_LIMITS)


def _from_gbnf(quoted: str) -> str:
    try:
        return gbnf_to_lark(json.loads(quoted)).replace("%llguidance {}", "")
    except RecursionError:
        raise GrammarError(_TOO_COMPLEX) from None
    except Exception as error:  # the converter has no error class
        raise GrammarError(f"it is not valid GBNF: {str(error)[:300]}") from None


def state_after(matcher: LLMatcher, tokenizer: LLTokenizer, path: Sequence[int] = ()) -> State:
    """The grammar's state after `path`. The matcher is rolled back to where it was."""
    taken = matcher.try_consume_tokens(list(path)) if path else 0
    exhausted = matcher.is_stopped() and not matcher.is_error()
    forced = [] if path or matcher.is_stopped() else matcher.compute_ff_tokens()[:_MOST_FORCED]
    mask, accepting = matcher.compute_bitmask(), matcher.is_accepting()
    if matcher.is_error():
        return State(exhausted=exhausted, error=_cause(matcher.get_error()))
    mask = mask if accepting else _spelled_out(mask, matcher, tokenizer)
    if taken:
        matcher.rollback(taken)
    forced = list(takewhile(lambda token: not tokenizer.is_special_token(token), forced))
    return State(mask, accepting, exhausted, forced)


def _spelled_out(mask: bytes, matcher: LLMatcher, tokenizer: LLTokenizer) -> bytes:
    """Replaces a special token in the mask with the first ordinary token of its spelling.

    If forced text spells a special token, llguidance allows only that token, and then refuses to consume it.
    """
    bits = int.from_bytes(mask, "little")
    first = (bits & -bits).bit_length() - 1
    if first < 0 or not tokenizer.is_special_token(first) or matcher.validate_tokens([first]):
        return mask
    bits ^= 1 << first
    for token in tokenizer.greedy_tokenize(tokenizer.decode_str([first]))[:1]:
        bits |= 1 << token
    return bits.to_bytes(len(mask), "little")


def _cause(error: str) -> str:
    """Rewrites an error for clients, without references to the Lark source, which they never see."""
    if error.startswith("NoExtension"):
        return "no text can match it"
    first, *others = error.split("\n")
    details = (line.removeprefix("error:") for line in others if line.startswith("error:"))
    cause = re.sub(r"^at \d+\(\d+\): ", "", first) + "".join(details)
    return _TOO_COMPLEX if _LIMIT_REACHED.search(cause) else cause
