"""From a request body to paceline.v1 messages."""

import re
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.http_api.body.common import as_json, template_variables
from paceline_gateway.http_api.body.model import Body
from paceline_gateway.http_api.errors import bad_request, missing, too_large, unsupported
from paceline_gateway.http_api.openai import bodies
from paceline_services.network.transport import MAX_MESSAGE_BYTES

# For a list of prompts: its length times n.
MAX_CHOICES = 2048
# For a list of prompts: its length times the items of the options, which every prompt gets a copy of.
MAX_REPEATED_ITEMS = 1 << 20
_COMPLETION_MAX_TOKENS = 16
_SAME_IN_SAMPLING = {"ignore_eos", "min_tokens", "n", "skip_special_tokens", "stop_token_ids"}
_SAME_IN_CHAT = {
    "add_generation_prompt",
    "continue_final_message",
    "parallel_tool_calls",
    "thinking_token_budget",
}
TOOL_CHOICES = {
    "auto": pb.TOOL_CHOICE_AUTO,
    "none": pb.TOOL_CHOICE_NONE,
    "required": pb.TOOL_CHOICE_REQUIRED,
}


@dataclass(frozen=True)
class Generation:
    """The request for one prompt."""

    request: pb.GenerateStreamRequest
    # For error messages: field paths to the body's parameter names, where those vary by request.
    parameters: dict[str, str]
    # For a list of prompts: their common options, copied only when a prompt runs. `request` lacks them.
    shared: pb.GenerateStreamRequest | None = None

    def in_full(self) -> pb.GenerateStreamRequest:
        if self.shared is None:
            return self.request
        request = pb.GenerateStreamRequest()
        request.CopyFrom(self.shared)
        request.MergeFrom(self.request)
        return request


def for_answering(
    body: bodies.ChatBody | bodies.CompletionBody,
) -> tuple[bodies.GenerationBody, list[Generation]]:
    """The request for each prompt, and the options that shape the answer, without the bulk of the body."""
    prompts = [from_chat(body)] if isinstance(body, bodies.ChatBody) else from_completion(body)
    options: dict[str, Any] = _numbers_and_flags(body)
    if body.stream_options:
        options["stream_options"] = _numbers_and_flags(body.stream_options)
    return bodies.GenerationBody.model_validate(options), prompts


def _numbers_and_flags(body: Body) -> dict[str, float]:
    return {name: value for name, value in vars(body).items() if isinstance(value, int | float)}


def from_completion(body: bodies.CompletionBody) -> list[Generation]:
    shared = _shared(body)
    sampling = shared.request.sampling
    if not sampling.HasField("max_tokens"):
        sampling.max_tokens = _COMPLETION_MAX_TOKENS
    if body.echo:
        sampling.echo = True
    if body.logprobs is not None:
        sampling.logprobs = body.logprobs
        if body.echo:
            sampling.prompt_logprobs = body.logprobs
    if body.prompt == []:
        raise bad_request("prompt", "must not be an empty list")
    listed = not isinstance(body.prompt, str) and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if listed else [body.prompt]
    if len(prompts) > 1 and len(prompts) * max(sampling.n, 1) > MAX_CHOICES:
        raise bad_request(
            "prompt", f"has {len(prompts)} prompts; prompts times n may be at most {MAX_CHOICES}"
        )
    _check_repetition(shared.request, len(prompts))
    options = shared.request if len(prompts) > 1 else None
    generations = []
    for index, prompt in enumerate(prompts):
        request = shared.request if options is None else pb.GenerateStreamRequest()
        if isinstance(prompt, str):
            request.prompt = prompt
        else:
            request.tokens.SetInParent()
            request.tokens.ids.extend(prompt)
        place = dict.fromkeys(("prompt", "tokens", "tokens.ids"), f"prompt[{index}]") if listed else {}
        generations.append(Generation(request, shared.parameters | place, options))
    return generations


def _check_repetition(options: pb.GenerateStreamRequest, prompts: int) -> None:
    if prompts * options.ByteSize() > MAX_MESSAGE_BYTES:
        raise too_large("the request, with its options repeated for each prompt,")
    sampling, texts = options.sampling, options.structured_output.choice.texts
    lists: tuple[Sized, ...] = (
        sampling.stop,
        sampling.stop_token_ids,
        sampling.logit_bias,
        texts,
        options.speculation.drafts,
    )
    if prompts > 1 and prompts * (items := sum(map(len, lists))) > MAX_REPEATED_ITEMS:
        problem = (
            f"has {prompts:,} prompts, each with {items:,} stops, biases, guided choices and drafts; "
            f"the product may be at most {MAX_REPEATED_ITEMS:,}"
        )
        raise bad_request("prompt", problem)


def from_chat(body: bodies.ChatBody) -> Generation:
    generation = _shared(body)
    generation.request.chat.CopyFrom(_chat(body, body.messages))
    if body.logprobs:
        generation.request.sampling.logprobs = body.top_logprobs or 0
    elif body.top_logprobs:
        raise bad_request("top_logprobs", "needs logprobs to be true")
    generation.parameters["sampling.logprobs"] = "top_logprobs"
    return generation


def from_tokenize(body: bodies.TokenizeBody) -> pb.TokenizeRequest:
    if (body.prompt is None) == (body.messages is None):
        raise bad_request("prompt", "or messages is required, and not both")
    request = pb.TokenizeRequest(
        model=body.model or "", prompt=body.prompt or "", add_special_tokens=body.add_special_tokens
    )
    if body.messages is not None:
        request.chat.CopyFrom(_chat(body, body.messages))
    return request


def from_detokenize(body: bodies.DetokenizeBody) -> pb.DetokenizeRequest:
    return pb.DetokenizeRequest(model=body.model or "", token_ids=body.tokens)


def _shared(body: bodies.GenerationBody) -> Generation:
    if body.best_of not in (None, 1, body.n):
        raise unsupported("best_of", "leave it out, or set it to n")
    request = body.request()
    request.sampling.MergeFrom(
        pb.SamplingOptions(**body.model_dump(include=_SAME_IN_SAMPLING, exclude_none=True))
    )
    if body.add_special_tokens is not None:
        request.add_special_tokens = body.add_special_tokens
    parameters = {}
    if body.max_completion_tokens is not None:
        request.sampling.max_tokens = body.max_completion_tokens
        parameters["sampling.max_tokens"] = "max_completion_tokens"
    elif body.max_tokens is not None:
        request.sampling.max_tokens = body.max_tokens
    if body.stop:
        request.sampling.stop.extend([body.stop] if isinstance(body.stop, str) else body.stop)
    for token, bias in (body.logit_bias or {}).items():
        if not re.fullmatch("[0-9]{1,9}", token):
            raise bad_request("logit_bias", f"must have token ids as keys, got {token[:40]!r}")
        request.sampling.logit_bias[int(token)] = bias
    if body.prediction:
        request.prediction.content = _text(body.prediction.content, "prediction.content", "")
    if forms := _forms(body):
        (param, form), *others = forms
        if others:
            raise bad_request(others[0][0], f"cannot be used with {param}: an answer has one form")
        request.structured_output.CopyFrom(form)
        parameters["structured_output"] = param
    return Generation(request, parameters)


def _forms(body: bodies.GenerationBody) -> list[tuple[str, pb.StructuredOutput]]:
    """Each structured output that the body asks for, with the name of the parameter that asks."""
    structured = body.structured_outputs or bodies.StructuredOutputs.model_construct()
    schemas = {
        "guided_json": body.guided_json,
        "structured_outputs.json": structured.json_schema,
        "json_schema": body.json_schema,
    }
    grammars = {
        "guided_grammar": body.guided_grammar,
        "structured_outputs.grammar": structured.grammar,
        "grammar": body.grammar or None,
    }  # llama.cpp's clients send "" for none
    regexes = {"guided_regex": body.guided_regex, "structured_outputs.regex": structured.regex}
    choices = {"guided_choice": body.guided_choice, "structured_outputs.choice": structured.choice}
    objects = {"structured_outputs.json_object": structured.json_object}
    if wanted := body.response_format:
        objects["response_format"] = wanted.type == "json_object"
        if wanted.type == "json_schema":
            param = "response_format.json_schema.schema"
            schemas[param] = wanted.json_schema.definition if wanted.json_schema else None
            if schemas[param] is None:
                raise missing(param)
    form = pb.StructuredOutput
    return [
        *((param, form(json_object=True)) for param, value in objects.items() if value),
        *(
            (param, form(json_schema=as_json(value, param)))
            for param, value in schemas.items()
            if value is not None
        ),
        *((param, form(grammar=value)) for param, value in grammars.items() if value is not None),
        *((param, form(regex=value)) for param, value in regexes.items() if value is not None),
        *(
            (param, form(choice=pb.Alternatives(texts=value)))
            for param, value in choices.items()
            if value is not None
        ),
    ]


def _chat(body: bodies.Conversation, messages: list[bodies.Message]) -> pb.Chat:
    chat = pb.Chat(
        messages=[_message(each, f"messages[{index}]") for index, each in enumerate(messages)],
        chat_template_kwargs=template_variables(body.chat_template_kwargs, body.reasoning_effort),
        stream_tool_calls=bool(body.tools),
        **body.model_dump(include=_SAME_IN_CHAT, exclude_none=True),
    )
    for index, tool in enumerate(body.tools or ()):
        function = tool.function
        schema = as_json(function.parameters or "", f"tools[{index}].function.parameters")
        chat.tools.add(
            name=function.name,
            description=function.description or "",
            parameters=schema,
            strict=function.strict,
        )
    if isinstance(body.tool_choice, bodies.NamedTool):
        chat.tool_choice, chat.tool_name = pb.TOOL_CHOICE_NAMED, body.tool_choice.function.name
    elif body.tool_choice:
        chat.tool_choice = TOOL_CHOICES[body.tool_choice]
    return chat


def _message(message: bodies.Message, path: str) -> pb.ChatMessage:
    result = pb.ChatMessage(
        # Few chat templates know OpenAI's newer name.
        role="system" if message.role == "developer" else message.role,
        content=_text(message.content or message.refusal or "", f"{path}.content", "\n"),
        name=message.name or "",
        tool_call_id=message.tool_call_id or "",
        reasoning=message.reasoning or message.reasoning_content or "",
    )
    for index, call in enumerate(message.tool_calls or ()):
        arguments = as_json(call.function.arguments or {}, f"{path}.tool_calls[{index}].function.arguments")
        result.tool_calls.add(id=call.id or "", name=call.function.name, arguments=arguments)
    return result


def _text(content: str | list[bodies.Part], path: str, separator: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        if part.type not in ("text", "refusal"):
            raise unsupported(f"{path}[{index}]", f"its type is {part.type[:40]!r}, and only text is served")
        if (text := part.text if part.type == "text" else part.refusal) is None:
            raise missing(f"{path}[{index}].{part.type}")
        texts.append(text)
    return separator.join(texts)
