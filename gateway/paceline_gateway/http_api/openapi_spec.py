"""The OpenAPI description, which /openapi.json serves and /docs shows."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from paceline_gateway.http_api import shapes
from paceline_gateway.http_api.anthropic.bodies import CountTokensBody, MessagesBody
from paceline_gateway.http_api.body.model import Body
from paceline_gateway.http_api.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from paceline_gateway.http_api.responses.bodies import ResponsesBody

_SCHEMAS = "#/components/schemas/{model}"
_BODIES: list[type[Body]] = [
    CompletionBody,
    ChatBody,
    ResponsesBody,
    MessagesBody,
    CountTokensBody,
    TokenizeBody,
    DetokenizeBody,
]

FAILURE = {"model": shapes.ErrorResponse, "description": "A failure. `param` names the parameter at fault."}
ANTHROPIC_FAILURE: dict[int | str, dict[str, Any]] = {
    "default": {"model": shapes.AnthropicErrorResponse, "description": "A failure."}
}
ANSWER_OR_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"description": "The answer, or with `stream` its chunks.", "content": {"text/event-stream": {}}}
}


def request_body(body: type[Body]) -> dict[str, Any]:
    """Declares a route's body. Handlers parse it themselves, as FastAPI accepts NaN and lone surrogates."""
    schema = {"$ref": _SCHEMAS.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


class DescribedApp(FastAPI):
    """Adds what FastAPI cannot see: the bodies that `request_body` refers to, and the API key."""

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            description = get_openapi(
                title="Paceline",
                version=version("paceline"),
                description="OpenAI's and Anthropic's APIs, with speculation that changes no answer.",
                routes=self.routes,
            )
            _, schemas = models_json_schema([(body, "validation") for body in _BODIES], ref_template=_SCHEMAS)
            description["components"]["schemas"] |= schemas["$defs"]
            description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            description["security"] = [{}, {"key": []}]  # a gateway may have no keys
            self.openapi_schema = description
        return self.openapi_schema
