"""The request bodies. Only types are checked here; `validate_generate` checks ranges for HTTP and gRPC."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")


def _whole(value: object) -> object:
    """JSON has one kind of number, so 40.0 is an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


TokenId: TypeAlias = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int32: TypeAlias = Annotated[TokenId, BeforeValidator(_whole)]
Int64: TypeAlias = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_whole)]
# Without fail_fast, a long list of wrong items would cost an error for each.
Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
Entries: TypeAlias = Annotated[dict[str, T], Field(fail_fast=True)]
JsonObject: TypeAlias = dict[str, Any]


def _optional(description: str) -> Any:
    return Field(None, description=description)


class Body(BaseModel):
    # null is the same as leaving a field out.
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False, defer_build=True)

    # Unsupported fields that would change the answer. Each gets a 400, unless it has a value listed here.
    refused: ClassVar[dict[str, tuple[object, ...]]] = {}
    # Fields that are accepted and ignored, because they cannot change an answer.
    ignored: ClassVar[frozenset[str]] = frozenset()


class Part(Body):
    type: str = Field(description="text, or refusal. Images, audio and files are refused.")
    text: str | None = None
    refusal: str | None = None


class FunctionCall(Body):
    name: str
    arguments: str | JsonObject | None = None


class PastToolCall(Body):
    ignored = frozenset({"index"})

    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class Message(Body):
    refused: ClassVar = {"audio": (), "function_call": ()}
    ignored = frozenset({"annotations", "parsed"})

    role: str = Field(description="system, developer (the same as system), user, assistant or tool.")
    content: str | Items[Part] | None = _optional("Parts are joined with newlines.")
    name: str | None = None
    refusal: str | None = None
    tool_calls: Items[PastToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = _optional("The same as reasoning.")


class Function(Body):
    name: str
    description: str | None = None
    parameters: JsonObject | None = _optional("The JSON Schema of the arguments.")
    strict: bool | None = _optional("Arguments fit their schema when tool_choice is required or named.")


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class NamedSchema(Body):
    ignored = frozenset({"name", "description", "strict"})

    definition: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(Body):
    refused: ClassVar = {"schema": ()}

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    """One of these."""

    refused: ClassVar = {
        "grammar": (),
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_schema: str | JsonObject | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None


class Prediction(Body):
    type: Literal["content"] | None = None
    content: str | Items[Part]


class Speculation(Body):
    enabled: bool | None = _optional("false turns all drafting off.")
    max_depth: Int32 | None = _optional("The most draft tokens in a row in one round.")
    drafts: Items[str] | None = _optional("Sources: draft models by name, lookup, prediction, grammar.")
    return_spans: bool | None = _optional("Adds choices[].spans: the text, by the source that drafted it.")


class StreamOptions(Body):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool | None = _optional("Adds a last chunk with the usage and no choices.")
    continuous_usage_stats: bool | None = _optional("Puts the usage so far in every chunk.")


class GenerationBody(Body):
    refused: ClassVar = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "early_stopping": (False,),
        "guided_grammar": (),
        "guided_whitespace_pattern": (),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "mirostat": (0,),
        "mirostat_mode": (0,),
        "no_repeat_ngram_size": (0,),
        "priority": (0,),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "return_tokens_as_token_ids": (False,),
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True,),
        "store": (False,),
        "structural_tag": (),
        "tfs": (1,),
        "top_a": (0,),
        "truncate_prompt_tokens": (),
        "typical_p": (1,),
        "use_beam_search": (False,),
    }
    ignored = frozenset(
        {
            "guided_decoding_backend",
            "metadata",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "user",
        }
    )

    model: str | None = _optional("May be left out while one model is served.")
    stream: bool | None = _optional("Answers with server-sent events, which end with [DONE].")
    stream_options: StreamOptions | None = None
    max_tokens: Int32 | None = _optional("Unset means 16 in a completion, and no limit in a chat.")
    max_completion_tokens: Int32 | None = _optional("The same as max_tokens, which it overrides.")
    temperature: float | None = _optional("0 is greedy. Unset options come from generation_config.json.")
    top_p: float | None = None
    top_k: Int32 | None = _optional("0 and -1 keep every token.")
    min_p: float | None = None
    seed: Int64 | None = _optional("The same seed gives the same answer, with speculation and without.")
    n: Int32 | None = _optional("Choices for each prompt.")
    best_of: Int32 | None = _optional("Only n is supported.")
    stop: str | Items[str] | None = None
    stop_token_ids: Items[TokenId] | None = None
    min_tokens: Int32 | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Entries[float] | None = _optional("From token ids to -100 to 100.")
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | JsonObject | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    prediction: Prediction | None = _optional("Text that much of the answer is expected to repeat.")
    speculation: Speculation | None = None
    cache_salt: str | None = _optional("Cached prompts are shared only under the same salt.")
    return_token_ids: bool | None = _optional("Adds choices[].token_ids.")


class CompletionBody(GenerationBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is"}]})
    refused: ClassVar = GenerationBody.refused | {"add_special_tokens": (True,), "suffix": ("",)}

    prompt: str | Items[str] | Items[TokenId] | Items[Items[TokenId]] = Field(
        description="Text, token ids, or a list of either."
    )
    echo: bool | None = _optional("The text and the logprobs start with the prompt's.")
    logprobs: Int32 | None = _optional("Adds each token's logprob, and this many alternatives.")


class Conversation(Body):
    refused: ClassVar = {
        "add_generation_prompt": (True,),
        "chat_template": (),
        "continue_final_message": (False,),
        "documents": ([],),
        "function_call": ("none",),
        "functions": ([],),
    }

    tools: Items[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: JsonObject | None = _optional("Further variables for the chat template.")
    reasoning_effort: str | None = _optional("Becomes the chat template's variable of this name.")


class ChatBody(Conversation, GenerationBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 16}]
        }
    )
    refused: ClassVar = {
        **GenerationBody.refused,
        **Conversation.refused,
        "add_special_tokens": (False,),
        "audio": (),
        "echo": (False,),
        "include_reasoning": (True,),
        "modalities": (["text"],),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    ignored = GenerationBody.ignored

    messages: Items[Message]
    logprobs: bool | None = None
    top_logprobs: Int32 | None = _optional("Alternatives for each token. Needs logprobs.")


class TokenizeBody(Conversation):
    """One of prompt and messages."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello there"}]})
    refused: ClassVar = Conversation.refused | {"return_token_strs": (False,)}

    model: str | None = None
    prompt: str | None = None
    messages: Items[Message] | None = None
    add_special_tokens: bool | None = _optional("Only true for a prompt, and false for messages.")
