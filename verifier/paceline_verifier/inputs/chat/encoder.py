"""Tokenizes a rendered chat so that only the template's control tokens get their ids."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer

from paceline_services.errors import invalid_argument
from paceline_verifier.inputs.chat.control_tokens import ControlTokens
from paceline_verifier.inputs.chat.masking import Rendered


@dataclass(frozen=True)
class _Segment:
    """The text between two of the template's control tokens."""

    tokens: slice
    text: str
    after: AddedToken | None  # None at the start of the chat


class ChatEncoder:
    """Tokenizes the whole chat, then re-encodes as plain text each segment with a typed control token."""

    def __init__(self, tokenizer: Any, controls: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        # Tokenizers that are written in Python give no offsets.
        self._plain = _PlainTokenizer(tokenizer, controls) if tokenizer.is_fast else None

    def encode(self, rendered: Rendered) -> list[int]:
        """Raises RequestError."""
        encoded = self._tokenizer(
            rendered.text, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        tokens: list[int] = encoded["input_ids"]
        if self._plain is None:
            if rendered.masked != rendered.text:
                problem = "hold a control token, which this model's tokenizer cannot read as text: remove it"
                raise invalid_argument("chat.messages", problem)
            return tokens
        segments = self._with_typed_tokens(rendered, tokens, encoded.encodings[0])
        del encoded  # it holds hundreds of bytes for each token
        if not segments:
            return tokens
        result, done = [], 0
        for segment, as_text in zip(segments, self._plain.encode(segments), strict=True):
            result += tokens[done : segment.tokens.start] + as_text
            done = segment.tokens.stop
        return result + tokens[done:]

    def _with_typed_tokens(self, rendered: Rendered, tokens: list[int], encoding: Any) -> list[_Segment]:
        spellings, text = self._controls.spellings, rendered.text
        segments = []
        first_token = first_character = 0
        after: AddedToken | None = None
        typed = False

        def close(end_token: int, end_character: int, before: AddedToken | None) -> None:
            part = text[first_character:end_character]
            # Offsets may leave out the spaces that a token swallows.
            part = part.lstrip() if after and after.rstrip else part
            part = part.rstrip() if before and before.lstrip else part
            segments.append(_Segment(slice(first_token, end_token), part, after))

        for at in (at for at, token in enumerate(tokens) if token in spellings):
            token, (start, end) = tokens[at], encoding.token_to_chars(at)
            # A look-alike that the tokenizer normalised into the token counts as typed too.
            if spellings[token] not in rendered.masked[start:end]:
                typed = True
                continue
            if typed:
                close(at, start, self._added[token])
            first_token, first_character, after, typed = at + 1, end, self._added[token], False
        if typed:
            close(len(tokens), len(text), None)
        return segments


class _PlainTokenizer:
    """The model's tokenizer without its control tokens. The two share one vocabulary in memory."""

    def __init__(self, tokenizer: Any, controls: ControlTokens) -> None:
        original = tokenizer.backend_tokenizer
        self._spellings = controls.spellings
        self._unknown: int | None = tokenizer.unk_token_id
        self._backend: Any = Tokenizer(original.model)
        self._backend.normalizer, self._backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = tokenizer.added_tokens_decoder
        ordinary = {index: token for index, token in added.items() if index not in controls.spellings}
        # Placeholders for the control token before a segment: sentencepiece's prefix space depends on it.
        self._leads = {normalized: f"<{secrets.token_hex(12)}>" for normalized in (False, True)}
        leads = [AddedToken(lead, normalized=normalized) for normalized, lead in self._leads.items()]
        self._backend.add_tokens([*ordinary.values(), *leads])
        self._original_ids = {self._backend.token_to_id(each.content): at for at, each in ordinary.items()}

    def encode(self, segments: list[_Segment]) -> Iterator[list[int]]:
        texts = [(self._leads[each.after.normalized] if each.after else "") + each.text for each in segments]
        for segment, text, encoding in zip(segments, texts, self._backend.encode_batch(texts), strict=True):
            yield list(self._tokens(text, encoding, first=1 if segment.after else 0))

    def _tokens(self, text: str, encoding: Any, first: int) -> Iterator[int]:
        model = self._backend.model
        for at, token in enumerate(encoding.ids[first:], first):
            if token in self._original_ids:
                yield self._original_ids[token]
            elif token in self._spellings and not self._is_unknown_text(token, text, encoding, at):
                # The base vocabulary has this control token too (as with </s>), so encode it by character.
                yield from (piece.id for each in model.id_to_token(token) for piece in model.tokenize(each))
            else:
                yield token

    def _is_unknown_text(self, token: int, text: str, encoding: Any, at: int) -> bool:
        """Whether it is <unk> for characters that the vocabulary lacks, and not because it was typed."""
        start, end = encoding.token_to_chars(at)
        return token == self._unknown and self._spellings[token] not in text[start:end]
