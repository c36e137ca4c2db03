"""Text to tokens and back."""

from typing import Any

from paceline.v1 import generation_pb2 as pb
from paceline_engine.checkpoint import Checkpoint
from paceline_services.errors import invalid_argument
from paceline_verifier import chat
from paceline_verifier.defaults import read_defaults
from paceline_verifier.markup import MARKERS
from paceline_verifier.settings import VerifierSettings
from paceline_verifier.template import read_chat_template

Input = pb.GenerateStreamRequest | pb.TokenizeRequest


class Prompter:
    """It is made before the weights load, so that a bad flag fails early."""

    def __init__(self, checkpoint: Checkpoint, settings: VerifierSettings) -> None:
        self._tokenizer: Any = checkpoint.tokenizer
        self._template = read_chat_template(settings.chat_template) if settings.chat_template else None
        self.has_chat_template = bool(self._template or self._tokenizer.chat_template)
        self.defaults = read_defaults(checkpoint, settings.generation_config)
        self.longest_token = max(map(len, checkpoint.vocabulary.tokens))  # in characters, at most
        self._hidden_in_chat = {
            index
            for index, token in self._tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in MARKERS
        }

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False))

    def decode(self, tokens: list[int], *, special_tokens: bool = False) -> str:
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def decode_chat(self, tokens: list[int]) -> str:
        """Keeps the special tokens that mark reasoning and tool calls."""
        return self.decode([each for each in tokens if each not in self._hidden_in_chat], special_tokens=True)

    def prompt(self, message: Input, max_characters: int) -> list[int]:
        """A longer text is refused unread: tokenizing megabytes takes seconds."""
        field = message.WhichOneof("input") or "input"
        if isinstance(message, pb.GenerateStreamRequest) and field == "tokens":
            tokens = list(message.tokens.ids)
        else:
            text = self._render(message.chat) if field == "chat" else message.prompt
            if len(text) > max_characters:
                problem = f"has {len(text):,} characters; no more than {max_characters:,} can fit the context"
                raise invalid_argument(field, problem)
            tokens = self.encode(text, special_tokens=field != "chat")
        if tokens:
            return tokens
        if self.defaults.bos is None:
            raise invalid_argument(field, "must not be empty: this model has no BOS token")
        return [self.defaults.bos]

    def _render(self, conversation: pb.Chat) -> str:
        if not self.has_chat_template:
            raise invalid_argument(
                "chat",
                "needs a chat template, and this model has none: use prompt, or serve with --chat-template",
            )
        return chat.render(self._tokenizer, self._template, conversation)
