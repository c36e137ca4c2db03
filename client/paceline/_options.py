"""What a caller can ask for. generation.proto gives each option's meaning and range."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

# Text to continue, token ids, or chat messages in OpenAI's form.
Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]


class SpeculationOptions(TypedDict, total=False):
    """How a request uses drafts."""

    enabled: bool | None
    max_depth: int | None
    drafts: Sequence[str] | None
    return_spans: bool | None


class ChatOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    reasoning_effort: str | None
    thinking_token_budget: int | None
    stream_tool_calls: bool | None


class TokenizeOptions(ChatOptions, total=False):
    model: str | None
    add_special_tokens: bool | None
    timeout: float | None


class Options(TokenizeOptions, total=False):
    """The keyword arguments of `generate` and `stream`. None leaves an option unset."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    min_tokens: int | None
    ignore_eos: bool | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    n: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    echo: bool | None
    skip_special_tokens: bool | None

    # At most one of these five.
    json_object: bool | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None

    speculation: bool | SpeculationOptions | None
    prediction: str | None
    cache_salt: str | None
    request_id: str | None
