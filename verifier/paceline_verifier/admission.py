"""From a client's message to a Request: everything that needs the model's tokenizer or limits."""

import secrets
from collections.abc import Collection
from typing import Any

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_engine.checkpoint import Checkpoint
from paceline_engine.noise import noise_key
from paceline_engine.sampling import Sampling
from paceline_services.errors import invalid_argument
from paceline_verifier.defaults import read_chat_template, read_defaults
from paceline_verifier.request import LOOKUP, PREDICTION, Request
from paceline_verifier.settings import VerifierSettings


class Prompter:
    """Text to tokens and back. It is made before the weights load, so that a bad flag fails early."""

    def __init__(self, checkpoint: Checkpoint, settings: VerifierSettings) -> None:
        self._tokenizer: Any = checkpoint.tokenizer
        self._template = read_chat_template(settings.chat_template) if settings.chat_template else None
        self.has_chat_template = bool(self._template or self._tokenizer.chat_template)
        self.defaults = read_defaults(checkpoint, settings.generation_config)

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False))

    def decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def prompt(self, message: pb.GenerateStreamRequest | pb.TokenizeRequest) -> list[int]:
        if message.HasField("chat"):
            tokens = self.encode(self._render(message.chat))
        elif isinstance(message, pb.GenerateStreamRequest) and message.HasField("tokens"):
            tokens = list(message.tokens.ids)
        else:
            tokens = self.encode(message.prompt, special_tokens=True)
        if tokens:
            return tokens
        if self.defaults.bos is None:
            raise invalid_argument(_input_field(message), "must not be empty: this model has no BOS token")
        return [self.defaults.bos]

    def _render(self, chat: pb.Chat) -> str:
        if not self.has_chat_template:
            raise invalid_argument(
                "chat",
                "needs a chat template, and this model has none: use prompt, or serve with --chat-template",
            )
        messages = [{"role": message.role, "content": message.content} for message in chat.messages]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, chat_template=self._template, add_generation_prompt=True, tokenize=False
                )
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise invalid_argument("chat.messages", f"were refused by the chat template: {error}") from error


class Admission:
    def __init__(
        self, prompter: Prompter, vocabulary_size: int, max_model_len: int, settings: VerifierSettings
    ) -> None:
        self.prompter = prompter
        self._vocabulary_size = vocabulary_size
        self._max_model_len = max_model_len
        self._settings = settings

    def admit(self, call: verifier_pb2.GenerateRequest, drafts: Collection[str]) -> Request:
        """Raises RequestError. `drafts` are the draft models that a request may name."""
        message, options, defaults = call.request, call.request.sampling, self.prompter.defaults
        prompt = self.prompter.prompt(message)
        self._check_prompt(prompt, _input_field(message))
        seeded = options.HasField("seed")
        sampling = Sampling(
            temperature=options.temperature if options.HasField("temperature") else defaults.temperature,
            top_k=max(0, options.top_k) if options.HasField("top_k") else defaults.top_k,
            top_p=options.top_p if options.HasField("top_p") else defaults.top_p,
            key=noise_key(options.seed if seeded else secrets.randbits(63), 0, prompt),
        )
        room = self._max_model_len - len(prompt)
        speculation, ceiling = message.speculation, self._settings.num_speculative_tokens
        if speculation.HasField("enabled") and not speculation.enabled:
            ceiling = 0
        sources = {*drafts, PREDICTION, *([LOOKUP] if self._settings.prompt_lookup else [])}
        if unknown := [name for name in speculation.drafts if name not in sources]:
            raise invalid_argument(
                "speculation.drafts",
                f"names {unknown[0][:200]!r}; the sources are: {', '.join(sorted(sources))}",
            )
        prediction = (
            self.prompter.encode(message.prediction.content) if ceiling and message.prediction.content else []
        )
        return Request(
            id=call.request_id,
            prompt=tuple(prompt),
            sampling=sampling,
            max_tokens=min(options.max_tokens or room, room),
            stop=tuple(options.stop),
            eos=defaults.eos,
            cache_salt=message.cache_salt,
            max_depth=min(speculation.max_depth, ceiling) if speculation.HasField("max_depth") else ceiling,
            sources=frozenset(speculation.drafts),
            prediction=tuple(token for token in prediction if token < self._vocabulary_size)[
                : 2 * self._max_model_len
            ],
            rejection=(
                self._settings.acceptance == "rejection"
                and (call.seed_is_random or not seeded)
                and not sampling.greedy
            ),
        )

    def _check_prompt(self, prompt: list[int], field: str) -> None:
        if len(prompt) >= self._max_model_len:
            raise invalid_argument(
                field,
                f"has {len(prompt)} tokens; the context is {self._max_model_len} tokens, "
                f"so a prompt may have at most {self._max_model_len - 1}",
            )
        for index, token in enumerate(prompt):
            if token >= self._vocabulary_size:
                limit = f"must be below the vocabulary size {self._vocabulary_size}"
                if field == "tokens":
                    raise invalid_argument(f"tokens.ids[{index}]", f"{limit}, got {token}")
                raise invalid_argument(field, f"holds the token {token}, which the model lacks: ids {limit}")


def _input_field(message: pb.GenerateStreamRequest | pb.TokenizeRequest) -> str:
    return message.WhichOneof("input") or "input"
