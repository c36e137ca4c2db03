"""What the client returns, and how the protocol's messages become it."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from paceline.v1 import generation_pb2 as pb

_FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]
_FINISH_REASONS: dict[int, _FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


@dataclass(frozen=True, kw_only=True)
class Model:
    """A served model. `max_model_len` is its context in tokens, prompt and output together."""

    id: str
    max_model_len: int
    has_chat_template: bool


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Token counts for one request. `cached_tokens` are the prompt tokens found in the prefix cache."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class SpeculationStats:
    """What speculation did for one request."""

    rounds: int
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True, kw_only=True)
class TokenLogprob:
    """A token, and how likely the model found it. A prompt's first token has no `logprob`."""

    token_id: int
    token: str
    token_bytes: bytes
    logprob: float | None
    alternatives: list["TokenLogprob"]


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model has made. `arguments` is JSON text."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, kw_only=True)
class PartialCall:
    """The arguments, from the code point `offset` on, of a call that the model is still writing."""

    id: str
    name: str
    offset: int
    arguments: str


@dataclass(frozen=True, kw_only=True)
class TextSpan:
    """The text that one token added. `source` names the draft source that guessed it, or is empty."""

    text: str
    source: str


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One continuation, or in a stream its next part. `finish_reason` is None until it has ended."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: _FinishReason | None
    logprobs: list[TokenLogprob]
    prompt_logprobs: list[TokenLogprob]
    tool_calls: list[ToolCall]
    reasoning: str
    spans: list[TextSpan]
    partial_call: PartialCall | None = None
    stop_string: str = ""

    @property
    def message(self) -> dict[str, Any]:
        """The choice as an assistant's message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": each.id,
                    "type": "function",
                    "function": {"name": each.name, "arguments": each.arguments},
                }
                for each in self.tool_calls
            ]
        return message


@dataclass(frozen=True, kw_only=True)
class Response:
    """A whole answer, or the next part of a stream. `usage` and `speculation` are zeros until the last."""

    id: str
    model: str
    choices: list[Choice]
    usage: Usage
    speculation: SpeculationStats

    @property
    def text(self) -> str:
        """The text of choice 0. Empty for a streamed part that has only other choices."""
        return "".join(choice.text for choice in self.choices if choice.index == 0)


def read_response(message: pb.GenerateResponse | pb.GenerateStreamResponse) -> Response:
    usage, speculation = message.usage, message.speculation
    return Response(
        id=message.id,
        model=message.model,
        choices=[_choice(choice) for choice in message.choices],
        usage=Usage(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cached_tokens=usage.cached_tokens,
            reasoning_tokens=usage.reasoning_tokens,
        ),
        speculation=SpeculationStats(
            rounds=speculation.rounds,
            drafted_tokens=speculation.drafted_tokens,
            accepted_tokens=speculation.accepted_tokens,
        ),
    )


def read_models(message: pb.ListModelsResponse) -> list[Model]:
    return [
        Model(id=each.id, max_model_len=each.max_model_len, has_chat_template=each.has_chat_template)
        for each in message.models
    ]


def _choice(choice: pb.Choice) -> Choice:
    return Choice(
        index=choice.index,
        text=choice.text,
        token_ids=list(choice.token_ids),
        finish_reason=_FINISH_REASONS.get(choice.finish_reason),
        logprobs=[_logprob(each) for each in choice.logprobs],
        prompt_logprobs=[_logprob(each) for each in choice.prompt_logprobs],
        tool_calls=[
            ToolCall(id=each.id, name=each.name, arguments=each.arguments) for each in choice.tool_calls
        ],
        reasoning=choice.reasoning,
        spans=[TextSpan(text=each.text, source=each.source) for each in choice.spans],
        partial_call=_partial_call(choice.partial_call) if choice.HasField("partial_call") else None,
        stop_string=choice.stop_string,
    )


def _partial_call(call: pb.PartialCall) -> PartialCall:
    return PartialCall(id=call.id, name=call.name, offset=call.offset, arguments=call.arguments)


def _logprob(entry: pb.TokenLogprob) -> TokenLogprob:
    return TokenLogprob(
        token_id=entry.token_id,
        token=entry.token,
        token_bytes=entry.token_bytes,
        logprob=entry.logprob if entry.HasField("logprob") else None,
        alternatives=[_logprob(each) for each in entry.alternatives],
    )
