"""The fields that all the HTTP APIs share, and their translation."""

import json
from collections.abc import Sequence
from typing import Any

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.http_api.body.model import Body, Int32, Int64, Items, JsonObject, optional
from paceline_gateway.http_api.errors import bad_request
from paceline_services.protocol.thinking import THINKING_SWITCHES


class Speculation(Body):
    enabled: bool | None = optional("false turns all drafting off.")
    max_depth: Int32 | None = optional("The most draft tokens in a row in one round.")
    drafts: Items[str] | None = optional("Drafts by name, mtp, lookup, history, prediction, grammar.")
    return_spans: bool | None = optional("Adds choices[].spans: the text, by the source that drafted it.")

    def options(self) -> pb.SpeculationOptions:
        return pb.SpeculationOptions(
            **self.model_dump(include=set(Speculation.model_fields), exclude_none=True)
        )


class CommonOptions(Body):
    """What every API that generates takes."""

    model: str | None = optional("May be left out while one model is served.")
    stream: bool | None = optional("Answers with server-sent events.")
    temperature: float | None = optional("0 is greedy. Unset options come from generation_config.json.")
    top_p: float | None = optional("Keeps the likeliest tokens whose probabilities sum to this.")
    top_k: Int32 | None = optional("Keeps this many of the likeliest tokens. 0 and -1 keep them all.")
    min_p: float | None = optional("Drops tokens below this part of the likeliest one's probability.")
    seed: Int64 | None = optional("The same seed gives the same answer, with speculation and without.")
    repetition_penalty: float | None = optional("Above 1, tokens of the prompt and the answer get rarer.")
    presence_penalty: float | None = optional("Taken from the logit of each token that is in the answer.")
    frequency_penalty: float | None = optional("The same, for each time that the token is in it.")
    speculation: Speculation | None = optional("How drafts are used. It never changes the answer.")
    cache_salt: str | None = optional("Cached prompts are shared only under the same salt.")

    def request(self) -> pb.GenerateStreamRequest:
        sampling = CommonOptions.model_fields.keys() & pb.SamplingOptions.DESCRIPTOR.fields_by_name.keys()
        return pb.GenerateStreamRequest(
            model=self.model or "",
            sampling=pb.SamplingOptions(**self.model_dump(include=sampling, exclude_none=True)),
            speculation=self.speculation.options() if self.speculation else None,
            cache_salt=self.cache_salt or "",
        )


def as_json(value: str | dict[str, Any], param: str) -> str:
    """A string is JSON already. The order of keys stays: it is the order in which the model writes them."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise bad_request(param, "holds a number that is too large") from None


def template_variables(given: JsonObject | None, effort: str | None) -> str:
    """The effort goes among the variables, where verifiers of every version find it."""
    variables: JsonObject = ({"reasoning_effort": effort} if effort else {}) | (given or {})
    if effort == "none" and not variables.keys() & THINKING_SWITCHES:
        variables |= dict.fromkeys(THINKING_SWITCHES, False)
    return as_json(variables or "", "chat_template_kwargs")


def joined(messages: Sequence[pb.ChatMessage]) -> pb.ChatMessage:
    """Messages of one role, as one. Appending to a protobuf string instead would take quadratic memory."""
    separator = "\n\n" if messages[0].role == "system" else "\n"
    return pb.ChatMessage(
        role=messages[0].role,
        content=separator.join(each.content for each in messages if each.content),
        reasoning="".join(each.reasoning for each in messages),
        tool_calls=[call for each in messages for call in each.tool_calls],
        tool_call_id=messages[0].tool_call_id,
    )
