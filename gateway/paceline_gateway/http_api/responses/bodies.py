"""The body of /v1/responses, and its translation to paceline.v1."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.http_api.body.common import CommonOptions, as_json, joined, template_variables
from paceline_gateway.http_api.body.model import Body, Entries, Int32, Items, JsonObject, optional
from paceline_gateway.http_api.errors import bad_request, missing, unsupported
from paceline_gateway.http_api.openai.translation import TOOL_CHOICES

# For errors: the names that this API has for the fields of paceline.v1.
PARAMETERS = {
    "chat": "input",
    "chat.messages": "input",
    "sampling.max_tokens": "max_output_tokens",
    "structured_output": "text.format.schema",
    "function": "",
}
_STATELESS = "Paceline stores no responses, so send the whole conversation in input"
_MAX_METADATA = 16 * (64 + 512)  # what OpenAI allows
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


class InputPart(Body):
    ignored = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: str = Field(description="input_text, output_text or reasoning_text. Images and files are refused.")
    text: str | None = optional("The part's text.")
    refusal: str | None = optional("The text of a part of the type refusal.")


class InputItem(Body):
    ignored = frozenset({"id", "status", "phase", "encrypted_content", "parsed_arguments", "caller"})

    type: str | None = optional("message (the default), reasoning, function_call or function_call_output.")
    role: str | None = optional("Of a message: system, developer, user or assistant.")
    content: str | Items[InputPart] | None = optional("Of a message, or of reasoning.")
    summary: Items[InputPart] | None = optional("Stands for the content of reasoning that has none.")
    call_id: str | None = optional("Pairs a call with its output.")
    name: str | None = optional("The function that was called.")
    arguments: str | None = optional("Those of the call, as JSON.")
    output: str | Items[InputPart] | None = optional("What the function returned.")


class FunctionTool(Body):
    ignored = frozenset({"output_schema", "allowed_callers"})
    refused: ClassVar = {"defer_loading": (False,)}

    type: str = Field(description="Only function is supported.")
    name: str | None = optional("1 to 128 letters, digits and characters of _-.")
    description: str | None = optional("What it does, for the model to read.")
    parameters: JsonObject | None = optional("The JSON Schema of the arguments.")
    strict: bool | None = optional("If true, the arguments always fit the schema.")


class ChosenTool(Body):
    type: Literal["function"] = Field(description="No other kind of choice is supported.")
    name: str = Field(description="The tool that must be called.")


class TextFormat(Body):
    ignored = frozenset({"description", "strict"})

    type: Literal["text", "json_object", "json_schema"] = Field(description="The form of the answer.")
    name: str | None = optional("It has no effect.")
    definition: JsonObject | None = Field(None, alias="schema", description="Needed for json_schema.")


class TextOptions(Body):
    ignored = frozenset({"verbosity"})  # only OpenAI's own models know it, and agents send it by default

    format: TextFormat | None = optional("A form that the answer must have.")


class ReasoningOptions(Body):
    ignored = frozenset({"summary", "generate_summary", "context"})  # the reasoning comes whole

    effort: str | None = optional("none turns reasoning off. Other values go to the chat template.")


class ResponsesBody(CommonOptions):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"input": "Name a colour.", "max_output_tokens": 16}]}
    )
    refused: ClassVar = {
        "background": (False,),
        "context_management": ([],),
        "moderation": (),
        "prompt": (),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    ignored = frozenset(
        {
            *("store", "stream_options", "max_tool_calls", "service_tier", "safety_identifier", "user"),
            *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        }
    )

    input: str | Items[InputItem] = Field(description="A user's text, or the whole conversation.")
    instructions: str | None = optional("A system message, put first.")
    max_output_tokens: Int32 | None = optional("It counts reasoning too. Unset means no limit.")
    tools: Items[FunctionTool] | None = optional("Functions that the model may call.")
    tool_choice: Literal["auto", "none", "required"] | ChosenTool | None = optional("Unset means auto.")
    parallel_tool_calls: bool | None = optional("false allows at most one call.")
    text: TextOptions | None = optional("Holds the format of structured output.")
    reasoning: ReasoningOptions | None = optional("Holds the effort.")
    thinking_token_budget: Int32 | None = optional("After this many tokens of reasoning, the answer begins.")
    chat_template_kwargs: JsonObject | None = optional("Further variables for the chat template.")
    metadata: Entries[str] | None = optional("Comes back in the response.")
    include: Items[str] | None = optional("It has no effect, but logprobs are refused.")
    previous_response_id: str | None = optional(f"Refused: {_STATELESS}.")
    conversation: str | JsonObject | None = optional("Refused, for the same reason.")


@dataclass(frozen=True)
class Translated:
    request: pb.GenerateStreamRequest
    stream: bool
    echoed: dict[str, Any]  # the request's fields that a response repeats


def from_responses(body: ResponsesBody) -> Translated:
    for name in ("previous_response_id", "conversation"):
        if getattr(body, name):
            raise unsupported(name, _STATELESS)
    if "message.output_text.logprobs" in (body.include or ()):
        raise unsupported("include", "for logprobs, use /v1/chat/completions")
    request = body.request()
    request.chat.CopyFrom(_chat(body))
    if body.max_output_tokens is not None:
        request.sampling.max_tokens = body.max_output_tokens
    form = body.text.format if body.text else None
    if form and form.type == "json_object":
        request.structured_output.json_object = True
    elif form and form.type == "json_schema":
        if form.definition is None:
            raise missing("text.format.schema")
        request.structured_output.json_schema = as_json(form.definition, "text.format.schema")
    return Translated(request, bool(body.stream), _echoed(body))


def _chat(body: ResponsesBody) -> pb.Chat:
    effort = body.reasoning.effort if body.reasoning else None
    chat = pb.Chat(
        parallel_tool_calls=body.parallel_tool_calls,
        chat_template_kwargs=template_variables(body.chat_template_kwargs, effort),
        thinking_token_budget=body.thinking_token_budget,
        stream_tool_calls=True,
    )
    chat.messages.extend(map(joined, _runs(_messages(body))))
    for index, tool in enumerate(body.tools or ()):
        if tool.type != "function":
            raise unsupported(
                f"tools[{index}]", f"its type is {tool.type[:40]!r}, and only functions are served"
            )
        schema = as_json(tool.parameters or "", f"tools[{index}].parameters")
        chat.tools.add(name=tool.name, description=tool.description, parameters=schema, strict=tool.strict)
    if isinstance(body.tool_choice, ChosenTool):
        chat.tool_choice, chat.tool_name = pb.TOOL_CHOICE_NAMED, body.tool_choice.name
    elif body.tool_choice:
        chat.tool_choice = TOOL_CHOICES[body.tool_choice]
    return chat


def _runs(messages: Iterator[pb.ChatMessage]) -> list[list[pb.ChatMessage]]:
    """The reasoning, text and calls of one answer are separate items, and become one message."""
    runs: list[list[pb.ChatMessage]] = []
    last, has_calls = pb.ChatMessage(), False
    for message in messages:
        starts_answer = not has_calls and (message.reasoning or (last.content and message.content))
        joins = message.role == "system" or (message.role == "assistant" and not starts_answer)
        if not (joins and message.role == last.role):
            runs.append([])
            has_calls = False
        runs[-1].append(last := message)
        has_calls |= bool(message.tool_calls)
    return runs


def _messages(body: ResponsesBody) -> Iterator[pb.ChatMessage]:
    if body.instructions:
        yield pb.ChatMessage(role="system", content=body.instructions)
    if isinstance(body.input, str):
        yield pb.ChatMessage(role="user", content=body.input)
    else:
        yield from (_message(item, f"input[{index}]") for index, item in enumerate(body.input))


def _message(item: InputItem, path: str) -> pb.ChatMessage:
    match item.type or "message":
        case "message":
            if not item.role:
                raise missing(f"{path}.role")
            role = "system" if item.role == "developer" else item.role
            return pb.ChatMessage(role=role, content=_text(item.content, f"{path}.content"))
        case "reasoning":
            text = _text(item.content, f"{path}.content") or _text(item.summary, f"{path}.summary")
            return pb.ChatMessage(role="assistant", reasoning=text)
        case "function_call":
            if not item.name:
                raise missing(f"{path}.name")
            call = pb.ToolCall(id=item.call_id or "", name=item.name, arguments=item.arguments or "{}")
            return pb.ChatMessage(role="assistant", tool_calls=[call])
        case "function_call_output":
            output = _text(item.output, f"{path}.output")
            return pb.ChatMessage(role="tool", tool_call_id=item.call_id or "", content=output)
        case "item_reference":
            raise unsupported(path, _STATELESS)
        case other:
            raise unsupported(
                path,
                f"its type is {other[:40]!r}; "
                "the types are message, reasoning, function_call and function_call_output",
            )


def _text(content: str | list[InputPart] | None, path: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for index, part in enumerate(content):
        if part.type not in _TEXT_PARTS:
            raise unsupported(f"{path}[{index}]", f"its type is {part.type[:40]!r}, and only text is served")
        if part.text is None and part.refusal is None:
            raise missing(f"{path}[{index}].text")
    return "\n".join(part.text or part.refusal or "" for part in content)


def _echoed(body: ResponsesBody) -> dict[str, Any]:
    plain = {"instructions", "max_output_tokens", "temperature", "top_p"}
    given = body.model_dump(
        include={"tools", "tool_choice", "text", "reasoning"}, by_alias=True, exclude_none=True
    )
    as_json(given, "the body")  # an ignored field may hold a number that cannot be written again
    if sum(len(key) + len(value) for key, value in (body.metadata or {}).items()) > _MAX_METADATA:
        raise bad_request("metadata", f"must hold at most {_MAX_METADATA:,} characters")
    return {
        **body.model_dump(include=plain),
        **(
            {"tools": [], "tool_choice": "auto", "text": {"format": {"type": "text"}}, "reasoning": None}
            | given
        ),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "metadata": body.metadata or {},
    }
