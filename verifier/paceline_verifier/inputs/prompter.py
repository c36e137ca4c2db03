"""Text to tokens and back."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from paceline.v1 import generation_pb2 as pb
from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_services.errors import invalid_argument
from paceline_verifier.dialects.families.hermes import FALLBACK
from paceline_verifier.dialects.registry import REASONINGS
from paceline_verifier.inputs.chat.control_tokens import ControlTokens
from paceline_verifier.inputs.chat.conversation import Conversation, Renderer, read_chat
from paceline_verifier.inputs.chat.encoder import ChatEncoder
from paceline_verifier.inputs.chat.masking import Rendered, mask_typed_tokens
from paceline_verifier.inputs.chat.template import Literals, read_chat_template, read_processor_template
from paceline_verifier.inputs.defaults import read_defaults
from paceline_verifier.inputs.long_texts import SHORT_BYTES, TextLimit, run_by_size
from paceline_verifier.inputs.style import style_of
from paceline_verifier.settings import VerifierSettings

Input = pb.GenerateStreamRequest | pb.TokenizeRequest

_BYTES_PER_MESSAGE = 512  # so that a chat of many short messages counts as long work too


def is_long(message: Input) -> bool:
    """Whether it may have to wait for the thread that tokenizes long texts."""
    return message.ByteSize() + _BYTES_PER_MESSAGE * len(message.chat.messages) > SHORT_BYTES


class Prompter:
    """The tokenizer and chat template. Built before the weights load, so that a bad flag fails early."""

    def __init__(self, checkpoint: Checkpoint, settings: VerifierSettings) -> None:
        self._tokenizer: Any = checkpoint.tokenizer
        self._template = read_chat_template(settings.chat_template) if settings.chat_template else None
        if not self._template and not self._tokenizer.chat_template:
            self._template = read_processor_template(checkpoint.tokenizer_folder)
        self._renderer = Renderer(self._tokenizer, self._template)
        self._variables = settings.default_chat_template_kwargs
        if taken := self._variables.keys() & self._renderer.reserved:
            raise ModelError(f"--default-chat-template-kwargs must not set {min(taken)}")
        templates = self._template or self._tokenizer.chat_template or {}  # one, or several by name
        self.has_chat_template = bool(templates)
        literals = Literals.of([templates] if isinstance(templates, str) else templates.values())
        self._controls = ControlTokens(self._tokenizer, literals)
        self._chat_encoder = ChatEncoder(self._tokenizer, self._controls)
        self._trusts_messages = settings.trust_message_tokens
        self.defaults = read_defaults(
            checkpoint, settings.generation_config, settings.override_generation_config
        )
        self.longest_token = max(map(len, checkpoint.vocabulary.tokens))  # in characters, at most
        self.style = style_of(
            self._tokenizer, self._renderer.shown_dialect(), literals, settings.tool_call_parser
        )
        closers = {each.closer for each in (*REASONINGS, self.style.reasoning) if each}
        self.reasoning_ends = {closer: tuple(self._marker_ids(closer)) for closer in closers}
        added = self._tokenizer.added_tokens_decoder
        self._special = {token.content: index for index, token in added.items() if token.special}
        self._hidden_in_chat = set(self._special.values()) - set(self.style.marker_tokens.values())

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        encode = partial(self._tokenizer.encode, text, add_special_tokens=special_tokens, verbose=False)
        return list(run_by_size(len(text.encode()), encode))

    def decode(self, tokens: list[int], *, special_tokens: bool = False) -> str:
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def decoder(self, *, in_chat: bool, shown: Collection[int] | None) -> Callable[[list[int]], str]:
        """Leaves out special tokens, but for those `shown` and a chat's markers. None shows them all."""
        if shown is None:
            return partial(self.decode, special_tokens=True)
        if not (in_chat or shown):
            return self.decode
        hidden = self._hidden_in_chat if in_chat else set(self._special.values())
        skipped = hidden.difference(shown) if shown else hidden
        return lambda tokens: self.decode([x for x in tokens if x not in skipped], special_tokens=True)

    def special_tokens_in(self, texts: Sequence[str]) -> frozenset[int]:
        spelled = self._controls.find("\0".join(texts))
        return frozenset(self._special[each] for each in spelled if each in self._special)

    def _marker_ids(self, marker: str) -> list[int]:
        token = self.style.marker_tokens.get(marker)
        return self.encode(marker) if token is None else [token]

    def prompt(self, message: Input, max_characters: int) -> list[int]:
        """Text over `max_characters` is refused without being tokenized, which could take seconds."""
        field = message.WhichOneof("input") or "input"
        limit = TextLimit(field, max_characters, max_characters // self.longest_token, self._count)
        if isinstance(message, pb.GenerateStreamRequest) and field == "tokens":
            tokens = list(message.tokens.ids)
        elif field == "chat":
            tokens = self._encode_chat(message.chat, limit)
            tokens = self._with_special_tokens(tokens) if message.add_special_tokens else tokens
        else:
            limit.check(text := message.prompt)
            tokens = self.encode(
                text, special_tokens=message.add_special_tokens or not message.HasField("add_special_tokens")
            )
        if tokens:
            return tokens
        if self.defaults.bos is None:
            raise invalid_argument(field, "must not be empty: this model has no BOS token")
        return [self.defaults.bos]

    def _with_special_tokens(self, tokens: list[int]) -> list[int]:
        """Adds what the tokenizer puts around a text, such as BOS."""
        (inner, *rest), whole = self.encode("a"), self.encode("a", special_tokens=True)
        start = whole.index(inner)
        return whole[:start] + tokens + whole[start + 1 + len(rest) :]

    def _count(self, text: str) -> int:
        return len(self.encode(text))

    def _encode_chat(self, message: pb.Chat, limit: TextLimit) -> list[int]:
        if not self.has_chat_template:
            raise invalid_argument(
                "chat",
                "needs a chat template, and this model has none: use prompt, or serve with --chat-template",
            )
        limit.check_unrendered(size := message.ByteSize())
        size += _BYTES_PER_MESSAGE * len(message.messages)
        rendered = run_by_size(size, partial(self._render, message, limit))
        if self._trusts_messages:
            return self.encode(rendered.text)
        return run_by_size(len(rendered.text.encode()), partial(self._chat_encoder.encode, rendered))

    def _render(self, message: pb.Chat, limit: TextLimit) -> Rendered:
        def render(conversation: Conversation) -> str:
            text = self._renderer.render(conversation, self.style.dialect or FALLBACK)
            limit.check_characters(text)
            return text

        conversation = read_chat(message, self._variables)
        limit.check(text := render(conversation))
        if self._trusts_messages:
            return Rendered(text, masked=text)
        rendered = mask_typed_tokens(conversation, text, render, self._controls)
        if rendered.text != text:
            limit.check(rendered.text)
        return rendered
