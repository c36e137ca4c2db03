"""The bodies of /v1/messages and its count_tokens, and their translation to paceline.v1."""

from collections.abc import Iterator
from itertools import groupby
from typing import ClassVar, Literal

from pydantic import ConfigDict, Field

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.http_api.body.common import CommonOptions, as_json, joined, template_variables
from paceline_gateway.http_api.body.model import Body, Int32, Items, JsonObject, optional
from paceline_gateway.http_api.errors import missing, unsupported
from paceline_services.protocol.thinking import THINKING_SWITCHES

# For errors: the names that this API has for the fields of paceline.v1.
PARAMETERS = {
    "sampling.stop": "stop_sequences",
    "chat.thinking_token_budget": "thinking.budget_tokens",
    "structured_output": "output_config.format.schema",
    "function": "",
    "parameters": "input_schema",
}
_TOOL_CHOICES = {
    "auto": pb.TOOL_CHOICE_AUTO,
    "none": pb.TOOL_CHOICE_NONE,
    "any": pb.TOOL_CHOICE_REQUIRED,
    "tool": pb.TOOL_CHOICE_NAMED,
}
# Claude Code starts its system prompt with this line. It differs in each request, and defeats the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_EXAMPLE: JsonObject = {"messages": [{"role": "user", "content": "Name a colour."}]}


class TextBlock(Body):
    ignored = frozenset({"cache_control", "citations", "parsed_output"})

    type: str = Field(description="Images and documents are refused.")
    text: str | None = optional("Of a block of the type text.")


class ContentBlock(TextBlock):
    """text, thinking, redacted_thinking, tool_use or tool_result."""

    ignored = TextBlock.ignored | {"signature", "data", "caller"}

    thinking: str | None = optional("Of a thinking block.")
    id: str | None = optional("Of a tool_use block.")
    name: str | None = optional("The tool that was called.")
    input: JsonObject | None = optional("The call's arguments.")
    tool_use_id: str | None = optional("Of a tool_result block: the call that it answers.")
    content: str | Items[TextBlock] | None = optional("What the tool returned.")
    is_error: bool | None = optional('If true, the model sees the result after "Error: ".')


class Turn(Body):
    role: Literal["user", "assistant", "system"] = Field(
        description="A last turn of the assistant's is continued."
    )
    content: str | Items[ContentBlock] = Field(description="Text blocks are joined with newlines.")


class ClientTool(Body):
    ignored = frozenset({"cache_control", "eager_input_streaming", "allowed_callers"})
    refused: ClassVar = {"defer_loading": (False,), "input_examples": ([],)}

    type: str | None = optional("Only custom, the default, is supported.")
    name: str = Field(description="1 to 128 letters, digits and characters of _-.")
    description: str | None = optional("What it does, for the model to read.")
    input_schema: JsonObject | None = optional("The JSON Schema of the arguments.")
    strict: bool | None = optional("If true, the arguments always fit the schema.")


class ToolUse(Body):
    type: Literal["auto", "none", "any", "tool"] = Field(description="any requires a call.")
    name: str | None = optional("With the type tool, the one that must be called.")
    disable_parallel_tool_use: bool | None = optional("true allows at most one call.")


class Thinking(Body):
    ignored = frozenset({"display"})  # the reasoning comes whole

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = Field(
        description="adaptive has no budget."
    )
    budget_tokens: Int32 | None = optional("After this many tokens of reasoning, the answer begins.")


class OutputFormat(Body):
    type: Literal["json_schema"] = Field(description="No other format is defined.")
    definition: JsonObject = Field(alias="schema", description="The answer is JSON that fits it.")


class OutputConfig(Body):
    format: OutputFormat | None = optional("A form that the answer must have.")
    effort: str | None = optional("With thinking, the chat template's variable reasoning_effort.")


class CountTokensBody(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})
    refused: ClassVar = {"container": (), "mcp_servers": ([],)}
    # context_management only allows a server to shorten the history.
    ignored = frozenset({"cache_control", "context_management", "inference_geo", "metadata", "service_tier"})

    model: str | None = optional("May be left out while one model is served.")
    messages: Items[Turn] = Field(description="The conversation, oldest first.")
    system: str | Items[TextBlock] | None = optional("A system message, put first.")
    tools: Items[ClientTool] | None = optional("Functions that the model may call.")
    tool_choice: ToolUse | None = optional("Unset means auto.")
    thinking: Thinking | None = optional("Unset means that the model does not think.")
    output_config: OutputConfig | None = optional("Holds the format of structured output.")
    output_format: OutputFormat | None = optional("The older name of output_config.format.")
    chat_template_kwargs: JsonObject | None = optional("Further variables for the chat template.")


class MessagesBody(CountTokensBody, CommonOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE | {"max_tokens": 16}]})

    max_tokens: Int32 = Field(description="It counts thinking too.")
    stop_sequences: Items[str] | None = optional("The answer ends before the first of these.")


def from_messages(body: MessagesBody) -> tuple[pb.GenerateStreamRequest, bool]:
    """The request, and whether to stream."""
    request = body.request()
    request.chat.CopyFrom(_chat(body))
    request.sampling.max_tokens = body.max_tokens
    request.sampling.stop.extend(body.stop_sequences or ())
    if form := (body.output_config and body.output_config.format) or body.output_format:
        request.structured_output.json_schema = as_json(form.definition, "output_config.format.schema")
    return request, bool(body.stream)


def from_count_tokens(body: CountTokensBody) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(model=body.model or "", chat=_chat(body))


def _chat(body: CountTokensBody) -> pb.Chat:
    chat, thinking, variables = (
        pb.Chat(stream_tool_calls=True),
        body.thinking,
        body.chat_template_kwargs or {},
    )
    effort = body.output_config.effort if body.output_config else None
    if thinking and thinking.type != "disabled":
        variables = dict.fromkeys(THINKING_SWITCHES, True) | variables
        if thinking.budget_tokens is not None:
            chat.thinking_token_budget = thinking.budget_tokens
    elif not any(map(variables.get, THINKING_SWITCHES)):
        effort = "none"
    chat.chat_template_kwargs = template_variables(variables, effort)
    for role, group in groupby(_messages(body), lambda message: message.role):
        run = list(group)
        chat.messages.extend(run if role == "tool" else [joined(run)])  # such turns count as one
    if chat.messages and (last := chat.messages[-1]).role == "assistant" and not last.tool_calls:
        chat.continue_final_message = bool(last.content)
        if not last.content:
            del chat.messages[-1]
    for index, tool in enumerate(body.tools or ()):
        if tool.type not in (None, "custom"):
            raise unsupported(
                f"tools[{index}]", f"its type is {str(tool.type)[:40]!r}, and only custom tools are served"
            )
        schema = as_json(tool.input_schema or "", f"tools[{index}].input_schema")
        chat.tools.add(name=tool.name, description=tool.description, parameters=schema, strict=tool.strict)
    if choice := body.tool_choice:
        chat.tool_choice = _TOOL_CHOICES[choice.type]
        chat.tool_name = (choice.type == "tool" and choice.name) or ""
        chat.parallel_tool_calls = not choice.disable_parallel_tool_use
    return chat


def _messages(body: CountTokensBody) -> Iterator[pb.ChatMessage]:
    system = _text(body.system or "", "system")
    if system.startswith(_BILLING_HEADER):
        system = system.partition("\n")[2]
    if system:
        yield pb.ChatMessage(role="system", content=system)
    for index, turn in enumerate(body.messages):
        if isinstance(turn.content, str):
            yield pb.ChatMessage(role=turn.role, content=turn.content)
        else:
            yield from _messages_of_blocks(turn.role, turn.content, f"messages[{index}].content")


def _messages_of_blocks(role: str, blocks: list[ContentBlock], path: str) -> Iterator[pb.ChatMessage]:
    """Each tool result becomes a message of its own, before the rest of its turn."""
    texts, thoughts, calls, has_results = [], [], [], False
    for index, block in enumerate(blocks):
        place = f"{path}[{index}]"
        if block.type == "thinking":
            thoughts.append(block.thinking or "")
        elif block.type == "tool_use":
            if not block.name:
                raise missing(f"{place}.name")
            arguments = as_json(block.input or {}, f"{place}.input")
            calls.append(pb.ToolCall(id=block.id or "", name=block.name, arguments=arguments))
        elif block.type == "tool_result":
            text = "Error: " * bool(block.is_error) + _text(block.content or "", f"{place}.content")
            yield pb.ChatMessage(role="tool", tool_call_id=block.tool_use_id or "", content=text)
            has_results = True
        elif block.type != "redacted_thinking":
            texts.append(_text_of(block, place))
    if texts or calls or not has_results:
        yield pb.ChatMessage(
            role=role, content="\n".join(texts), reasoning="".join(thoughts), tool_calls=calls
        )


def _text(content: str | list[TextBlock], path: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_text_of(block, f"{path}[{index}]") for index, block in enumerate(content))


def _text_of(block: TextBlock, path: str) -> str:
    if block.type != "text":
        raise unsupported(path, f"its type is {block.type[:40]!r}, and only text is served")
    if block.text is None:
        raise missing(f"{path}.text")
    return block.text
