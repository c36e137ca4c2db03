"""The JSON that the HTTP API answers with. These types are also its OpenAPI schemas."""

import json
from typing import Literal, NotRequired

from starlette.responses import JSONResponse
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from paceline.v1 import generation_pb2 as pb

FinishReason = Literal["stop", "length", "tool_calls"]

# ASCII only: some clients also split a stream's lines at U+0085 and U+2028, and terminals obey C1 controls.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return to_json(content).encode()


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(TypedDict):
    error: Error


class AnthropicError(TypedDict):
    type: str
    message: str


class AnthropicErrorResponse(TypedDict):
    type: Literal["error"]
    error: AnthropicError


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]
    completion_tokens_details: NotRequired[CompletionTokensDetails]


class SpeculationStats(TypedDict):
    """Steps that verified a draft, the draft tokens verified, and those that became output."""

    rounds: int
    drafted_tokens: int
    accepted_tokens: int


def speculation_stats(stats: pb.SpeculationStats) -> SpeculationStats:
    return {
        "rounds": stats.rounds,
        "drafted_tokens": stats.drafted_tokens,
        "accepted_tokens": stats.accepted_tokens,
    }


class Span(TypedDict):
    """A piece of the text, and the source that drafted it. The source is empty if none did."""

    text: str
    source: str


class CompletionLogprobs(TypedDict):
    """One entry a token in each list. A prompt's first token has null for its logprobs."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TokenLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChosenLogprob]
    refusal: None


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCall(TypedDict):
    """In a stream, only a call's first piece has its id, type and name."""

    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction
    index: NotRequired[int]


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[ToolCall]


class Choice(TypedDict):
    """A completion has `text`. A chat has `message`, or in a stream `delta`."""

    index: int
    text: NotRequired[str]
    message: NotRequired[AssistantMessage]
    delta: NotRequired[AssistantMessage]
    logprobs: CompletionLogprobs | ChatLogprobs | None
    finish_reason: FinishReason | None
    token_ids: NotRequired[list[int]]
    spans: NotRequired[list[Span]]


class Answer(TypedDict):
    """A whole answer, or one chunk of a stream. Only a stream's last chunk has `speculation`."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: NotRequired[Usage | None]
    speculation: NotRequired[SpeculationStats]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    has_chat_template: bool


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]


class Detokenized(TypedDict):
    prompt: str


class TokenCount(TypedDict):
    input_tokens: int


class Health(TypedDict):
    status: Literal["ready"]
