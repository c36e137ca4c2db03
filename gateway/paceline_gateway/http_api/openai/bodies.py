"""The bodies of OpenAI's completions and chat completions, and of vLLM's tokenizer routes."""

from typing import ClassVar, Literal

from pydantic import ConfigDict, Field

from paceline_gateway.http_api.body.common import CommonOptions
from paceline_gateway.http_api.body.model import Body, Entries, Int32, Items, JsonObject, TokenId, optional


class Part(Body):
    type: str = Field(description="text, or refusal. Images, audio and files are refused.")
    text: str | None = optional("Of a text part.")
    refusal: str | None = optional("Of a refusal part.")


class FunctionCall(Body):
    name: str = Field(description="The tool that was called.")
    arguments: str | JsonObject | None = optional("As JSON text, or as an object.")


class PastToolCall(Body):
    ignored = frozenset({"index"})

    id: str | None = optional("Pairs the call with its result.")
    type: Literal["function"] | None = optional("It has no effect.")
    function: FunctionCall = Field(description="What was called.")


class Message(Body):
    refused: ClassVar = {"audio": (), "function_call": ()}
    ignored = frozenset({"annotations", "parsed"})

    role: str = Field(description="system, developer (the same as system), user, assistant or tool.")
    content: str | Items[Part] | None = optional("Parts are joined with newlines.")
    name: str | None = optional("The speaker's, for templates that use one.")
    refusal: str | None = optional("Stands for content, if there is none.")
    tool_calls: Items[PastToolCall] | None = optional("In an assistant's message, the calls that it made.")
    tool_call_id: str | None = optional("In a tool's message, the call that it answers.")
    reasoning: str | None = optional("In an assistant's message, for templates that keep it.")
    reasoning_content: str | None = optional("The same as reasoning.")


class Function(Body):
    name: str = Field(description="1 to 128 letters, digits and characters of _-.")
    description: str | None = optional("What it does, for the model to read.")
    parameters: JsonObject | None = optional("The JSON Schema of the arguments.")
    strict: bool | None = optional("If true, the arguments always fit the schema.")


class Tool(Body):
    type: Literal["function"] = Field("function", description="No other kind is supported.")
    function: Function = Field(description="Its name and arguments.")


class FunctionName(Body):
    name: str = Field(description="The tool that must be called.")


class NamedTool(Body):
    type: Literal["function"] = Field("function", description="No other kind is supported.")
    function: FunctionName = Field(description="Names the tool.")


class NamedSchema(Body):
    ignored = frozenset({"name", "description", "strict"})

    definition: JsonObject | None = Field(
        None, alias="schema", description="The answer is JSON that fits it."
    )


class ResponseFormat(Body):
    refused: ClassVar = {"schema": ()}

    type: Literal["text", "json_object", "json_schema"] = Field(description="The form of the answer.")
    json_schema: NamedSchema | None = optional("Needed for the type json_schema.")


class StructuredOutputs(Body):
    """One of these."""

    refused: ClassVar = {
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_schema: str | JsonObject | None = Field(
        None, alias="json", description="A JSON Schema that the answer fits."
    )
    json_object: bool | None = optional("true allows any JSON object.")
    regex: str | None = optional("The answer matches it in full.")
    choice: Items[str] | None = optional("The answer is one of these.")
    grammar: str | None = optional("A grammar in GBNF or Lark.")


class Prediction(Body):
    type: Literal["content"] | None = optional("It has no effect.")
    content: str | Items[Part] = Field(description="The expected text.")


class StreamOptions(Body):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool | None = optional("Adds a last chunk with the usage and no choices.")
    continuous_usage_stats: bool | None = optional("Puts the usage so far in every chunk.")


class GenerationBody(CommonOptions):
    refused: ClassVar = {
        "allowed_token_ids": (),
        "bad_words": ([],),
        "early_stopping": (False,),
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

    stream_options: StreamOptions | None = optional("What a stream says of usage.")
    max_tokens: Int32 | None = optional("Unset means 16 in a completion, and no limit in a chat.")
    max_completion_tokens: Int32 | None = optional("The same as max_tokens, which it overrides.")
    n: Int32 | None = optional("Choices for each prompt.")
    best_of: Int32 | None = optional("Only n is supported.")
    stop: str | Items[str] | None = optional("The answer ends before the first of these strings.")
    stop_token_ids: Items[TokenId] | None = optional("Tokens that end the answer, as EOS does.")
    min_tokens: Int32 | None = optional("Until there are this many, nothing stops the answer.")
    ignore_eos: bool | None = optional("true goes on past the model's EOS tokens.")
    logit_bias: Entries[float] | None = optional("From token ids to -100 to 100.")
    response_format: ResponseFormat | None = optional("A form that the answer must have.")
    structured_outputs: StructuredOutputs | None = optional("vLLM's way to give the answer a form.")
    guided_json: str | JsonObject | None = optional("The same as structured_outputs.json.")
    guided_regex: str | None = optional("The same as structured_outputs.regex.")
    guided_choice: Items[str] | None = optional("The same as structured_outputs.choice.")
    guided_grammar: str | None = optional("The same as structured_outputs.grammar.")
    grammar: str | None = optional("llama.cpp's name for structured_outputs.grammar.")
    json_schema: str | JsonObject | None = optional("llama.cpp's name for structured_outputs.json.")
    add_special_tokens: bool | None = optional("Adds BOS and the like. Unset means true for a prompt alone.")
    skip_special_tokens: bool | None = optional("false keeps special tokens in the text.")
    prediction: Prediction | None = optional("Text that much of the answer is expected to repeat.")
    return_token_ids: bool | None = optional("Adds choices[].token_ids.")


class CompletionBody(GenerationBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is"}]})
    refused: ClassVar = GenerationBody.refused | {"suffix": ("",)}

    prompt: str | Items[str] | Items[TokenId] | Items[Items[TokenId]] = Field(
        description="Text, token ids, or a list of either."
    )
    echo: bool | None = optional("The text and the logprobs start with the prompt's.")
    logprobs: Int32 | None = optional("Adds each token's logprob, and this many alternatives.")


class Conversation(Body):
    refused: ClassVar = {
        "chat_template": (),
        "documents": ([],),
        "function_call": ("none",),
        "functions": ([],),
    }

    tools: Items[Tool] | None = optional("Functions that the model may call.")
    tool_choice: Literal["auto", "none", "required"] | NamedTool | None = optional("Unset means auto.")
    parallel_tool_calls: bool | None = optional("false allows at most one call.")
    chat_template_kwargs: JsonObject | None = optional("Further variables for the chat template.")
    reasoning_effort: str | None = optional("none turns reasoning off. Other values go to the chat template.")
    thinking_token_budget: Int32 | None = optional("After this many tokens of reasoning, the answer begins.")
    continue_final_message: bool | None = optional("The answer is the rest of the last message.")
    add_generation_prompt: bool | None = optional("false leaves out the header of the assistant's message.")


class ChatBody(Conversation, GenerationBody):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 16}]
        }
    )
    refused: ClassVar = {
        **GenerationBody.refused,
        **Conversation.refused,
        "audio": (),
        "echo": (False,),
        "include_reasoning": (True,),
        "modalities": (["text"],),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }
    ignored = GenerationBody.ignored

    messages: Items[Message] = Field(description="The conversation, oldest first.")
    logprobs: bool | None = optional("Adds each token's logprob.")
    top_logprobs: Int32 | None = optional("Alternatives for each token. Needs logprobs.")


class TokenizeBody(Conversation):
    """One of prompt and messages."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello there"}]})
    refused: ClassVar = Conversation.refused | {"return_token_strs": (False,)}

    model: str | None = optional("May be left out while one model is served.")
    prompt: str | None = optional("Plain text.")
    messages: Items[Message] | None = optional("A conversation, rendered with the chat template.")
    add_special_tokens: bool | None = optional("Adds BOS and the like. Unset means true for a prompt alone.")


class DetokenizeBody(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [100, 200]}]})

    model: str | None = optional("May be left out while one model is served.")
    tokens: Items[TokenId] = Field(description="Ids in the model's vocabulary.")
