"""From a client's message to Requests: everything that needs the model's tokenizer or limits."""

import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_engine.sampling.noise import noise_key
from paceline_engine.sampling.processors import Penalties
from paceline_engine.sampling.sampler import Sampling
from paceline_services.errors import CONTEXT_LENGTH_EXCEEDED, invalid_argument
from paceline_services.protocol import limits
from paceline_services.telemetry.request_records import current_traceparent
from paceline_verifier.dialects.dialect import AnswerFormat
from paceline_verifier.inputs.chat.conversation import allows_parallel_calls, thinking_budget
from paceline_verifier.inputs.expecting import answer_format
from paceline_verifier.inputs.grammars.compiling import Compiled
from paceline_verifier.inputs.grammars.structure import constraining_field, drops_first_space
from paceline_verifier.inputs.prompter import Input, Prompter
from paceline_verifier.inputs.style import ModelStyle
from paceline_verifier.request import HISTORY, Request
from paceline_verifier.settings import VerifierSettings

_UNREAD_ENTRIES = 250_000  # tokens and logprobs of one request
_PREDICTION_PIECE = 1 << 15  # characters
_TOKENIZE_CHARACTERS = 1 << 20  # Tokenize accepts at least this, so that clients can measure a long text
_PROMPT_END = 16  # tokens: enough for any marker


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    answer: AnswerFormat
    style: ModelStyle


class Admission:
    def __init__(
        self, prompter: Prompter, vocabulary_size: int, max_model_len: int, settings: VerifierSettings
    ) -> None:
        self._prompter = prompter
        self._vocabulary_size = vocabulary_size
        self._max_model_len = max_model_len
        self._max_characters = max_model_len * prompter.longest_token
        self._settings = settings

    def tokenize(self, message: Input) -> list[int]:
        return self._prompter.prompt(message, max(self._max_characters, _TOKENIZE_CHARACTERS))

    def detokenize(self, message: pb.DetokenizeRequest) -> str:
        self._check_ids(message.token_ids, "token_ids")
        return self._prompter.decode(list(message.token_ids), special_tokens=True)

    def prompt(self, call: verifier_pb2.GenerateRequest) -> Prompt:
        """Comes before the grammar, which depends on how the prompt ends. Raises RequestError."""
        message = call.request
        tokens = list(call.resume.admitted.prompt) if call.HasField("resume") else self.tokenize(message)
        self._check_prompt(tokens, message.WhichOneof("input") or "input")
        end = self._prompter.decode(tokens[-_PROMPT_END:], special_tokens=True)
        style = self._prompter.style
        if call.HasField("resume") and not call.resume.admitted.request_version:
            # The first release began the answer. It knew no model's style, and no reasoning under a grammar.
            style, end = (
                ModelStyle(marker_tokens=style.marker_tokens),
                "" if constraining_field(message) else end,
            )
        return Prompt(tokens, answer_format(message, end, style), style)

    def admit(
        self,
        call: verifier_pb2.GenerateRequest,
        given: Prompt,
        sources: Collection[str],
        compiled: Compiled | None = None,
    ) -> list[Request]:
        """One Request for each choice. Raises RequestError. It may name the draft `sources`."""
        message, options, resuming = call.request, call.request.sampling, call.HasField("resume")
        prompt = given.tokens
        limits.check_logprobs(options, len(prompt), whole=False)
        limits.check_stops(options, 1)
        request = self._with_sampling(call, prompt)
        request = self._with_output(request, message, given)
        known = {*sources, *message.speculation.drafts} if call.moved else sources
        request = self._with_speculation(request, message, known)
        if resuming:
            request = _as_admitted(request, call.resume.admitted)
        request = replace(request, max_unread=request.max_unread // max(1, call.prompts_at_once))
        seed = options.seed if options.HasField("seed") else secrets.randbits(63)
        ids = np.array(prompt, np.uint64)  # once, for all the choices' keys
        return [
            replace(
                request,
                sampling=replace(request.sampling, key=noise_key(seed, choice, ids)),
                grammar=compiled.grammars[choice] if compiled else None,
                draft_grammar=compiled.for_drafts if compiled else "",
                prompt_logprobs=None if choice else request.prompt_logprobs,
            )
            for choice in range(options.n or 1)
        ]

    def _with_sampling(self, call: verifier_pb2.GenerateRequest, prompt: list[int]) -> Request:
        options, defaults = call.request.sampling, self._prompter.defaults
        chosen = vars(defaults) | {field.name: value for field, value in options.ListFields()}
        self._check_ids(options.logit_bias, "sampling.logit_bias")
        self._check_ids(options.stop_token_ids, "sampling.stop_token_ids")
        sampling = Sampling(
            chosen["temperature"], max(0, chosen["top_k"]), chosen["top_p"], min_p=chosen["min_p"]
        )
        room = min(self._max_model_len - len(prompt), defaults.max_new_tokens)
        return Request(
            id=call.request_id,
            traceparent=current_traceparent(),
            moved=call.moved,
            tenant=call.tenant,
            prompt=tuple(prompt),
            cache_salt=call.request.cache_salt,
            sampling=sampling,
            penalties=Penalties(
                chosen["repetition_penalty"],
                options.presence_penalty,
                options.frequency_penalty,
                dict(options.logit_bias),
                options.min_tokens,
            ),
            max_tokens=min(chosen.get("max_tokens", room), room),
            stop=tuple(options.stop),
            end_tokens=frozenset(options.stop_token_ids).union(() if options.ignore_eos else defaults.eos),
            rejection=(
                self._settings.acceptance == "rejection"
                and (call.seed_is_random or not options.HasField("seed"))
                and not sampling.greedy
            ),
        )

    def _with_output(self, request: Request, message: pb.GenerateStreamRequest, given: Prompt) -> Request:
        options, chat, prompt = message.sampling, message.chat, list(request.prompt)
        echo = message.prompt
        if options.echo and message.HasField("tokens"):
            echo = self._prompter.decode(prompt, special_tokens=True)
        if options.echo:
            limits.check_echo(options, [len(echo.encode())])
        skips = options.skip_special_tokens or not options.HasField("skip_special_tokens")
        return replace(
            request,
            max_unread=_UNREAD_ENTRIES // ((options.n or 1) * (1 + options.logprobs)),
            echo=echo if options.echo else "",
            logprobs=options.logprobs if options.HasField("logprobs") else None,
            prompt_logprobs=options.prompt_logprobs if options.HasField("prompt_logprobs") else None,
            chat=message.HasField("chat"),
            shown_tokens=self._prompter.special_tokens_in(request.stop) if skips else None,
            answer=given.answer,
            drops_first_space=drops_first_space(message, given.style),
            thinking_budget=thinking_budget(chat),
            reasoning_ends=self._prompter.reasoning_ends,
            parallel_calls=allows_parallel_calls(chat),
        )

    def _with_speculation(
        self, request: Request, message: pb.GenerateStreamRequest, sources: Collection[str]
    ) -> Request:
        speculation, depth = message.speculation, self._settings.num_speculative_tokens
        if speculation.HasField("enabled") and not speculation.enabled:
            depth = 0
        if speculation.HasField("max_depth"):
            depth = min(depth, speculation.max_depth)
        if unknown := [name for name in speculation.drafts if name not in sources]:
            needs = ", which needs a verifier started with --draft-history" if unknown[0] == HISTORY else ""
            raise invalid_argument(
                "speculation.drafts",
                f"names {unknown[0][:200]!r}{needs}; the sources are: {', '.join(sorted(sources))}",
            )
        return replace(
            request,
            max_depth=depth,
            sources=frozenset(speculation.drafts),
            prediction=self._predicted(message.prediction.content) if depth else (),
        )

    def _predicted(self, text: str) -> tuple[int, ...]:
        """Tokenizes in pieces, up to twice the context length. A bad split costs only a rejected draft."""
        tokens: list[int] = []
        start, most = 0, 2 * self._max_model_len
        while start < min(len(text), self._max_characters) and len(tokens) < most:
            end = start + _PREDICTION_PIECE
            if end < len(text):  # split before a space, which is usually a token boundary
                end = max(text.rfind(" ", start, end), start + _PREDICTION_PIECE // 2)
            piece = self._prompter.encode(text[start:end])
            tokens += [token for token in piece if token < self._vocabulary_size]
            start = end
        return tuple(tokens[:most])

    def _check_ids(self, tokens: Iterable[int], field: str) -> None:
        if (token := max(tokens, default=0)) >= self._vocabulary_size:
            raise invalid_argument(
                field, f"must have ids below the vocabulary size {self._vocabulary_size}, got {token}"
            )

    def _check_prompt(self, prompt: list[int], field: str) -> None:
        if len(prompt) >= self._max_model_len:
            raise invalid_argument(
                field,
                f"has {len(prompt)} tokens; the context is {self._max_model_len} tokens, "
                f"so a prompt may have at most {self._max_model_len - 1}",
                CONTEXT_LENGTH_EXCEEDED,
            )
        for index, token in enumerate(prompt):
            if token >= self._vocabulary_size:
                limit = f"must be below the vocabulary size {self._vocabulary_size}"
                if field == "tokens":
                    raise invalid_argument(f"tokens.ids[{index}]", f"{limit}, got {token}")
                raise invalid_argument(field, f"holds the token {token}, which the model lacks: ids {limit}")


def _as_admitted(request: Request, first: verifier_pb2.Admitted) -> Request:
    """The first verifier's defaults hold, whatever this one's are. Only a shorter context overrides them."""
    return replace(
        request,
        sampling=Sampling(first.temperature, first.top_k, first.top_p, min_p=first.min_p),
        penalties=replace(request.penalties, repetition_penalty=first.repetition_penalty),
        max_tokens=min(first.max_tokens, request.max_tokens),
        end_tokens=frozenset(first.end_tokens),
        rejection=first.rejection and request.rejection,
        prompt_logprobs=None,  # the gateway has them
    )
