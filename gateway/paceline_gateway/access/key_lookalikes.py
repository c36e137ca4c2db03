"""Detects headings, separators and comments in a key file, which would otherwise become guessable keys."""

import re

# Compared in lower case, without punctuation. `secret` and `my-key` are absent: people use them as keys.
_TITLE = re.compile(
    r"(?:(?:x|paceline|vllm|openai)?api|access|auth|bearer)?(?:key|token)s?(?:id|name|value|list|file|txt)?"
    r"|secrets|passwords|credentials|authorization|bearer|teams?|models|concurrency|column1"
)
_LABEL = re.compile(r"[\w./()*-]+:[*_]*")
_LIST_ITEM = re.compile(r"\d{1,3}[.)]|[-+*>%!]+sk-.*|[*>%]+[A-Za-z_-]+")
_COMMENT = re.compile(r"(?://|--|/\*|::|<!--|```|~~~).*|.*(?:\*/|-->)")
_MARKUP = re.compile(r"<.*>|\(.*\)|([`|*~]).*\1")
# The lengths of 16, 20, 32 and 64 bytes in base64.
_UNPADDED_BASE64_LENGTHS = (22, 27, 43, 86)


def mistaken_for_key(word: str) -> str | None:
    """Describes what a line's first word looks like, without quoting it. None if it may be a key."""
    if not (letters := re.sub("[^a-z0-9]", "", word.lower())):
        return "a rule, a bullet or a comment mark"
    if _TITLE.fullmatch(letters):
        return "a column title"
    if _LABEL.fullmatch(word):
        return "a label"
    if _COMMENT.fullmatch(word) and not _is_random_token(word):
        return "a comment"
    if _LIST_ITEM.fullmatch(word) or _MARKUP.fullmatch(word):
        return "a list item or markup"
    return None


def _is_random_token(word: str) -> bool:
    """Tells a random key from a comment: 1 base64 key in 4,096 starts with `//` (or `--` if URL-safe)."""
    if len(word) < 16 or not (re.search("[a-z]", word) and re.search("[A-Za-z0-9][A-Z]", word)):
        return False
    if re.fullmatch("[A-Za-z0-9+/]+={0,2}", word):
        # A key of a usual length that was commented out with `//` has none of these lengths.
        return len(word) % 4 == 0 or len(word) in _UNPADDED_BASE64_LENGTHS
    return bool(re.fullmatch(r"(?!--sk-)[\w-]+={0,2}", word))
