"""Which of a tokenizer's added tokens give a chat its structure, and which roles may write them."""

import re
import string
from collections.abc import Collection
from itertools import groupby
from typing import Any

from paceline_verifier.dialects.families.hermes import END_RESULT, RESULT
from paceline_verifier.dialects.registry import MARKERS
from paceline_verifier.inputs.chat.template import Literals

_SPACES = string.whitespace + "\N{LOWER ONE EIGHTH BLOCK}"  # sentencepiece's mark for a space
_BARRED = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].+>")  # as in <|im_start|>
_BRACKETED = re.compile(r"\W.*\w.*\W")
_HTML = re.compile(r"</?(?:[abipsu]|br|code|div|em|h[1-6]|img|li|[ou]l|pre|span|strong|su[bp]|table|t[dhr])>")
# What models write inside their own turn, such as [THINK], <arg_key> and <|tool_calls_section_begin|>.
_ANSWER_MARKUP = re.compile(r"think|tool.(?:call|sep)|\barg(?:s|_key|_value)\b|call_id", re.IGNORECASE)


class ControlTokens:
    def __init__(self, tokenizer: Any, literals: Literals) -> None:
        self.literals = literals
        named = {str(token) for token in tokenizer.special_tokens_map.values()}
        written = "\0".join(literals.all)
        self.spellings: dict[int, str] = {}
        for index, token in tokenizer.added_tokens_decoder.items():
            spelling = token.content.strip(_SPACES)
            if spelling and (token.special or token.content in named or _is_markup(spelling, written)):
                self.spellings[index] = spelling
        self.all = frozenset(self.spellings.values())
        self._pattern = re.compile(_any_of(sorted(self.all)) if self.all else "(?!)")
        answer = {each for each in self.all if each in MARKERS or _ANSWER_MARKUP.search(each)}
        instructions = answer | (self.all & {RESULT, END_RESULT})
        self._by_role = {"assistant": answer, "system": instructions, "developer": instructions}

    def find(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def allowed_to(self, role: str) -> Collection[str]:
        """The control tokens that this role may hold: reasoning and tool markup, not turn markers."""
        return self._by_role.get(role, ())


def _is_markup(token: str, written: str) -> bool:
    """Whether a token that is not marked special is still a control token. `written` is the template."""
    if token in (*MARKERS, RESULT, END_RESULT) or _BARRED.fullmatch(token):
        return True
    return bool(_BRACKETED.fullmatch(token)) and not _HTML.fullmatch(token) and token in written


def _any_of(words: list[str]) -> str:
    """A regex in the shape of a trie, which stays fast with thousands of words. They must be sorted."""
    if len(words) == 1:
        return re.escape(words[0])
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in groupby(words, lambda word: word[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})"  # an empty branch last, so that the longest word wins
