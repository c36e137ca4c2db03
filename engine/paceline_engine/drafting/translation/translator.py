"""What all sessions of one target and one draft share: each one's tokens, as the other would spell them."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from paceline_engine.drafting.translation.byte_tokenizer import UNSPELLED, ByteTokenizer

# Control tokens that do the same job in different chat templates.
_TEXT_STARTS = ("<|begin_of_text|>", "<bos>", "<s>", "<|startoftext|>")
_TEXT_ENDS = ("<|end_of_text|>", "<|endoftext|>", "<eos>", "</s>")
_TURN_STARTS = ("<|im_start|>", "<|start_header_id|>", "<|start_of_role|>", "<start_of_turn>")
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")
_ROLE_ENDS = ("<|end_header_id|>", "<|end_of_role|>")

# For each job: its tokens, those that may stand in for them, and the text to use if there are none. Any other
# control token is spelled out, so a draft that lacks it can still copy it.
_Jobs = Sequence[tuple[Sequence[str], Sequence[str], str | None]]
_FOR_THE_DRAFT: _Jobs = (
    (_TEXT_STARTS, _TEXT_STARTS, ""),
    (_TEXT_ENDS, (*_TURN_ENDS, *_TEXT_ENDS), None),  # in a context, it ends a turn
    (_TURN_STARTS, _TURN_STARTS, None),
    (_TURN_ENDS, _TURN_ENDS, None),
    (_ROLE_ENDS, _ROLE_ENDS, "\n"),
)
_FOR_THE_TARGET: _Jobs = (((*_TURN_ENDS, *_TEXT_ENDS), (*_TURN_ENDS, *_TEXT_ENDS), None),)

_GUESSES_CACHED = 4096
_RATIO_MEMORY = 2000  # target tokens
_MOST_OBSERVED = 250  # target tokens that one reading counts as, so that no one prompt sets the ratio
_MOST_STEPS_PER_TOKEN = 8.0


class Translator:
    def __init__(self, target: ByteTokenizer, draft: ByteTokenizer, draft_bos: int | None = None) -> None:
        """`draft_bos` is the token that the draft's tokenizer puts before every text, if any."""
        self.target = target
        self.draft = draft
        self.draft_bos = draft_bos
        self._for_draft = _respelled(target, draft, _FOR_THE_DRAFT)
        self._for_target = _respelled(draft, target, _FOR_THE_TARGET)
        self._draft_tokens = self._target_tokens = 16.0  # read lately; a weak prior of one for one
        self._target_controls = {token.encode() for token in target.controls}
        self._control_length = cache(lambda token: len(draft.encode(self.for_draft(token))))
        self.may_go_on = lru_cache(_GUESSES_CACHED)(self._may_go_on)
        self.guess = lru_cache(_GUESSES_CACHED)(self._guess)

    @property
    def steps_per_token(self) -> float:
        """How many steps the draft takes to guess one of the target's tokens, by the text read lately."""
        return min(max(1.0, self._draft_tokens / self._target_tokens), _MOST_STEPS_PER_TOKEN)

    def observe(self, target_tokens: int, draft_tokens: int) -> None:
        weight = _MOST_OBSERVED / max(target_tokens, _MOST_OBSERVED)
        kept = _RATIO_MEMORY / (_RATIO_MEMORY + weight * target_tokens)
        self._target_tokens = kept * (self._target_tokens + weight * target_tokens)
        self._draft_tokens = kept * (self._draft_tokens + weight * draft_tokens)

    def markup_lengths(self, target_tokens: Sequence[int]) -> list[int]:
        """For each control token among these, how many tokens the draft reads in its place."""
        controls = (token for token in target_tokens if self.target_piece(token) in self._target_controls)
        return list(map(self._control_length, controls))

    def target_piece(self, token: int) -> bytes:
        return self.target.pieces[token] if token < len(self.target.pieces) else b""

    def for_draft(self, target_token: int) -> bytes:
        piece = self.target_piece(target_token)
        return self._for_draft.get(piece, piece)

    def for_target(self, draft_token: int) -> bytes:
        piece = self.draft.pieces[draft_token]
        return self._for_target.get(piece, piece)

    def twin(self, target_token: int) -> int | None:
        """The draft's one token for this one, if it has one."""
        tokens = self.draft.encode(self.for_draft(target_token))
        return tokens[0] if len(tokens) == 1 and tokens[0] != UNSPELLED else None

    def _may_go_on(self, target_token: int) -> bool:
        """Whether the target joins a line break or a digit to this token where the draft does not."""
        longer = (self.target_piece(target_token) + more for more in (b"\n", b"0"))
        return any(len(self.target.encode(text)) == 1 < len(self.draft.encode(text)) for text in longer)

    def _guess(self, before: bytes, text: bytes) -> tuple[tuple[int, ...], bool]:
        """The target's tokens for `text`, and whether its tokenizer would end a token after `before`."""
        tokens = self.target.encode_after(before, text) if text else []
        canonical = tokens is not None
        if tokens is None:
            tokens = self.target.encode_after(b"", text) or []
        return tuple(tokens[: tokens.index(UNSPELLED)] if UNSPELLED in tokens else tokens), canonical


def _respelled(writer: ByteTokenizer, reader: ByteTokenizer, jobs: _Jobs) -> Mapping[bytes, bytes]:
    """The writer's control tokens that the reader lacks, and what it reads in their place."""
    spellings = {}
    for tokens, stand_ins, text in jobs:
        spelling = next((each for each in stand_ins if each in reader.controls), text)
        for token in tokens:
            if spelling is not None and token in writer.controls and token not in reader.controls:
                spellings[token.encode()] = spelling.encode()
    return spellings
