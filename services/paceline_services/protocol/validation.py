"""The checks on a request that need no model. Both the gateway and the verifier run them."""

import json
import math
import re
from array import array
from collections.abc import Sequence, Sized
from functools import lru_cache
from itertools import accumulate

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument

# docs/api.md lists these limits.
_RANGES = {
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "n": (1, 128),
    "logprobs": (0, 20),
    "prompt_logprobs": (0, 20),
}
_MAX_TOKENS = 1 << 22
_MAX_DETOKENIZED = 1 << 18
_MAX_MESSAGES = 16384
_MAX_STOPS, _MAX_STOP_CHARACTERS = 256, 4096
_MAX_TOKEN_LIST = 16384  # of logit_bias and stop_token_ids
_MAX_TOOLS = 512
_MAX_GRAMMAR_CHARACTERS = 512 * 1024
_MAX_JSON_DEPTH = 64
_MAX_NAMES, _MAX_NAME_CHARACTERS = 64, 1024  # of drafts, and of the cache salt
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")

_IDS_PER_SLICE = 4096
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1, as signed bytes
_NOT_BRACKETS = bytes(range(256)).translate(None, b"[{]}")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]..")
_SURROGATE_PAIR = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..")


def validate_generate(request: pb.GenerateStreamRequest) -> None:
    """Raise RequestError for the first field that no model could accept."""
    match request.WhichOneof("input"):
        case None:
            raise invalid_argument("input", "is required: set one of prompt, tokens and chat")
        case "tokens":
            _at_most("tokens.ids", request.tokens.ids, _MAX_TOKENS, "ids")
            _validate_ids("tokens.ids", request.tokens.ids)
        case "chat":
            _validate_chat(request.chat)
            if request.sampling.echo:
                raise invalid_argument("sampling.echo", "is for prompt and tokens, not for chat")
    _validate_sampling(request.sampling)
    _validate_stopping(request.sampling)
    _validate_structure(request.structured_output)
    if (depth := request.speculation.max_depth) < 0:
        raise invalid_argument("speculation.max_depth", f"must be at least 0, got {depth}")
    _at_most("speculation.drafts", request.speculation.drafts, _MAX_NAMES, "names")
    _at_most("cache_salt", request.cache_salt, _MAX_NAME_CHARACTERS, "characters")


def validate_tokenize(request: pb.TokenizeRequest) -> None:
    match request.WhichOneof("input"):
        case None:
            raise invalid_argument("input", "is required: set one of prompt and chat")
        case "chat":
            _validate_chat(request.chat)


def validate_detokenize(request: pb.DetokenizeRequest) -> None:
    _at_most("token_ids", request.token_ids, _MAX_DETOKENIZED, "ids")
    _validate_ids("token_ids", request.token_ids)


def _validate_ids(field: str, tokens: Sequence[int]) -> None:
    for start in range(0, len(tokens), _IDS_PER_SLICE):
        if min(part := tokens[start : start + _IDS_PER_SLICE]) < 0:
            index, token = next(each for each in enumerate(part, start) if each[1] < 0)
            raise invalid_argument(f"{field}[{index}]", f"must be at least 0, got {token}")


def _validate_chat(chat: pb.Chat) -> None:
    if not chat.messages:
        raise invalid_argument("chat.messages", "must hold at least 1 message")
    _at_most("chat.messages", chat.messages, _MAX_MESSAGES, "messages")
    for index, message in enumerate(chat.messages):
        if not message.role:
            raise invalid_argument(
                f"chat.messages[{index}].role",
                "must not be empty; usual roles are system, user and assistant",
            )
    if variables := chat.chat_template_kwargs:
        _validate_object("chat.chat_template_kwargs", variables)
    if chat.continue_final_message and chat.add_generation_prompt:
        raise invalid_argument("chat.continue_final_message", "needs chat.add_generation_prompt to be false")
    if (budget := chat.thinking_token_budget) < 0:
        raise invalid_argument("chat.thinking_token_budget", f"must be at least 0, got {budget}")
    _at_most("chat.reasoning_effort", chat.reasoning_effort, _MAX_NAME_CHARACTERS, "characters")
    _validate_tools(chat)


def _validate_tools(chat: pb.Chat) -> None:
    _at_most("chat.tools", chat.tools, _MAX_TOOLS, "tools")
    schemas = "".join(tool.parameters for tool in chat.tools)
    _at_most("chat.tools", schemas, _MAX_GRAMMAR_CHARACTERS, "characters of schemas")
    names: set[str] = set()
    for index, tool in enumerate(chat.tools):
        if not _TOOL_NAME.fullmatch(name := tool.name) or name in names:
            rule = 'must be unique, and 1 to 128 letters, digits and characters of "_-."'
            raise invalid_argument(f"chat.tools[{index}].name", f"{rule}, got {name[:200]!r}")
        names.add(name)
        if tool.parameters:
            _validate_object(f"chat.tools[{index}].parameters", tool.parameters)
    if chat.tool_choice not in pb.ToolChoice.values():
        raise invalid_argument("chat.tool_choice", f"must be a ToolChoice, got {chat.tool_choice}")
    if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and not names:
        raise invalid_argument("chat.tool_choice", "requires a call, so at least 1 tool must be given")
    chosen = chat.tool_name
    if chat.tool_choice == pb.TOOL_CHOICE_NAMED and chosen not in names:
        raise invalid_argument("chat.tool_name", f"must name one of the tools, got {chosen[:200]!r}")
    if chat.tool_choice != pb.TOOL_CHOICE_NAMED and chosen:
        raise invalid_argument("chat.tool_name", "needs the tool choice TOOL_CHOICE_NAMED")


def _validate_sampling(sampling: pb.SamplingOptions) -> None:
    if not 0 <= sampling.temperature < math.inf:
        raise invalid_argument(
            "sampling.temperature", f"must be a finite number of at least 0, got {sampling.temperature}"
        )
    if sampling.HasField("top_p") and not 0 < sampling.top_p <= 1:
        raise invalid_argument("sampling.top_p", f"must be above 0 and at most 1, got {sampling.top_p}")
    if sampling.top_k < -1:
        raise invalid_argument(
            "sampling.top_k", f"must be at least 1, or 0 or -1 to keep every token, got {sampling.top_k}"
        )
    for field, value in sampling.ListFields():
        if (bounds := _RANGES.get(field.name)) and not bounds[0] <= value <= bounds[1]:
            problem = f"must be at least {bounds[0]} and at most {bounds[1]}, got {value}"
            raise invalid_argument(f"sampling.{field.name}", problem)
    _at_most("sampling.logit_bias", sampling.logit_bias, _MAX_TOKEN_LIST, "entries")
    for token, bias in sampling.logit_bias.items():
        if token < 0 or not -100 <= bias <= 100:
            problem = f"must map ids of at least 0 to biases from -100 to 100, got {token}: {bias}"
            raise invalid_argument("sampling.logit_bias", problem)


def _validate_stopping(sampling: pb.SamplingOptions) -> None:
    if sampling.min_tokens < 0:
        raise invalid_argument("sampling.min_tokens", f"must be at least 0, got {sampling.min_tokens}")
    if sampling.HasField("max_tokens"):
        most, least = sampling.max_tokens, 0 if sampling.echo or sampling.HasField("prompt_logprobs") else 1
        if most < least:
            raise invalid_argument("sampling.max_tokens", f"must be at least {least}, got {most}")
        if sampling.min_tokens > most:
            problem = f"must be at most max_tokens, which is {most}, got {sampling.min_tokens}"
            raise invalid_argument("sampling.min_tokens", problem)
    _at_most("sampling.stop", sampling.stop, _MAX_STOPS, "strings")
    for index, stop in enumerate(sampling.stop):
        if not stop:
            raise invalid_argument(f"sampling.stop[{index}]", "must hold at least 1 character")
        _at_most(f"sampling.stop[{index}]", stop, _MAX_STOP_CHARACTERS, "characters")
    _at_most("sampling.stop_token_ids", sampling.stop_token_ids, _MAX_TOKEN_LIST, "ids")
    _validate_ids("sampling.stop_token_ids", sampling.stop_token_ids)


def _validate_structure(output: pb.StructuredOutput) -> None:
    match output.WhichOneof("form"):
        case "json_schema":
            _validate_schema(output.json_schema)
        case "regex" | "grammar" as form:
            if not (text := getattr(output, form)):
                raise invalid_argument(f"structured_output.{form}", "must hold at least 1 character")
            _at_most(f"structured_output.{form}", text, _MAX_GRAMMAR_CHARACTERS, "characters")
        case "choice":
            field = "structured_output.choice"
            _at_most(field, output.choice.texts, _MAX_GRAMMAR_CHARACTERS, "texts")
            if not ((texts := output.choice.texts[:]) and all(texts)):
                raise invalid_argument(field, "must hold at least 1 text, and no empty one")
            _at_most(field, "".join(texts), _MAX_GRAMMAR_CHARACTERS, "characters")


@lru_cache(maxsize=4)
def _validate_schema(text: str) -> None:
    """Cached, because every prompt of a list carries the same schema."""
    _validate_object("structured_output.json_schema", text)


def _validate_object(field: str, text: str) -> None:
    """Depth and escapes are checked in the text, which is several times faster than walking the value."""
    _at_most(field, text, _MAX_GRAMMAR_CHARACTERS, "characters")
    plain = text.replace("\\\\", "__").replace('\\"', "_")  # so every quote opens or closes a string
    steps = "".join(plain.split('"')[::2]).encode().translate(_DEPTH_STEPS, _NOT_BRACKETS)
    if max(accumulate(array("b", steps)), default=0) > _MAX_JSON_DEPTH:
        raise invalid_argument(field, f"must be nested at most {_MAX_JSON_DEPTH} deep")
    try:
        value = _DECODER.decode(text)
    except ValueError as error:
        raise invalid_argument(field, f"must be JSON: {error}") from error
    if half := _SURROGATE.search(_SURROGATE_PAIR.sub("", plain)):
        raise invalid_argument(field, f"must be JSON: {half[0]} is half of a character")
    if not isinstance(value, dict):
        raise invalid_argument(field, "must be a JSON object")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _at_most(field: str, value: Sized, limit: int, unit: str) -> None:
    if len(value) > limit:
        raise invalid_argument(field, f"must hold at most {limit:,} {unit}, got {len(value):,}")
