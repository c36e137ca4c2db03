"""The HTTP routes and their handlers."""

from dataclasses import dataclass
from pathlib import Path

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.access.byte_budget import Charge
from paceline_gateway.call import Call
from paceline_gateway.http_api import shapes
from paceline_gateway.http_api.anthropic import bodies as anthropic
from paceline_gateway.http_api.anthropic.writer import MessageWriter
from paceline_gateway.http_api.blocks import BlockAnswering
from paceline_gateway.http_api.body.parsing import BodyReader
from paceline_gateway.http_api.cancellable_responses import EventStream, WholeResponse
from paceline_gateway.http_api.errors import ApiError, in_openai_terms
from paceline_gateway.http_api.openai.answers import Answering
from paceline_gateway.http_api.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from paceline_gateway.http_api.openai.translation import for_answering, from_detokenize, from_tokenize
from paceline_gateway.http_api.openapi_spec import (
    ANSWER_OR_STREAM,
    ANTHROPIC_FAILURE,
    FAILURE,
    DescribedApp,
    request_body,
)
from paceline_gateway.http_api.responses import bodies as responses
from paceline_gateway.http_api.responses.writer import ResponseWriter
from paceline_gateway.service import FAULT, GatewayService

_STATIC = Path(__file__).with_name("static")


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a handler needs. The routes hold no state, so one app serves every gateway of a process."""

    service: GatewayService
    reader: BodyReader
    started: int
    call: Call
    charge_body: Charge
    charge_copies: Charge  # for the copy of the options that each running prompt of a list gets

    @staticmethod
    def of(request: Request) -> "Context":
        context: Context = request.state.context
        return context


app = DescribedApp(
    docs_url=None,  # FastAPI's pages load their scripts from other sites
    redoc_url=None,
    redirect_slashes=False,
    default_response_class=shapes.JsonResponse,
    responses={"default": FAILURE},
    generate_unique_id_function=lambda route: route.name,
)


@app.post(
    "/v1/chat/completions",
    response_model=shapes.Answer,
    responses=ANSWER_OR_STREAM,
    openapi_extra=request_body(ChatBody),
)
async def create_chat_completion(request: Request) -> Response:
    """Adds the assistant's next message to a conversation."""
    return await _generate(request, ChatBody)


@app.post(
    "/v1/completions",
    response_model=shapes.Answer,
    responses=ANSWER_OR_STREAM,
    openapi_extra=request_body(CompletionBody),
)
async def create_completion(request: Request) -> Response:
    """Continues a prompt, or each of a list."""
    return await _generate(request, CompletionBody)


async def _generate(request: Request, kind: type[ChatBody | CompletionBody]) -> Response:
    context = Context.of(request)
    body, prompts = await context.reader.translate(request, kind, for_answering, context.charge_body)
    answering = Answering(context.service, context.call, body, prompts)
    with in_openai_terms():
        context.charge_copies(answering.copied_bytes)
    return EventStream(answering.stream) if body.stream else WholeResponse(answering.whole)


@app.post("/v1/responses", responses=ANSWER_OR_STREAM, openapi_extra=request_body(responses.ResponsesBody))
async def create_response(request: Request) -> Response:
    """OpenAI's Responses API. Nothing is stored, so each request carries its whole conversation."""
    context = Context.of(request)
    asked = await context.reader.translate(
        request, responses.ResponsesBody, responses.from_responses, context.charge_body
    )
    writer = ResponseWriter(context.call.request_id, asked.echoed)
    answering = BlockAnswering(context.service, context.call, asked.request, responses.PARAMETERS, writer)
    return EventStream(answering.stream, writer.failed) if asked.stream else WholeResponse(answering.whole)


@app.post(
    "/v1/messages",
    responses=ANSWER_OR_STREAM | ANTHROPIC_FAILURE,
    openapi_extra=request_body(anthropic.MessagesBody),
)
async def create_message(request: Request) -> Response:
    """Anthropic's Messages API."""
    context = Context.of(request)
    asked, stream = await context.reader.translate(
        request, anthropic.MessagesBody, anthropic.from_messages, context.charge_body
    )
    writer = MessageWriter(context.call.request_id, context.service.context_lengths)
    answering = BlockAnswering(context.service, context.call, asked, anthropic.PARAMETERS, writer)
    return (
        EventStream(answering.stream, ApiError.anthropic_body) if stream else WholeResponse(answering.whole)
    )


@app.post(
    "/v1/messages/count_tokens",
    response_model=shapes.TokenCount,
    responses=ANTHROPIC_FAILURE,
    openapi_extra=request_body(anthropic.CountTokensBody),
)
async def count_message_tokens(request: Request) -> Response:
    """Counts the tokens of the prompt that a request to /v1/messages becomes."""
    context = Context.of(request)
    question = await context.reader.translate(
        request, anthropic.CountTokensBody, anthropic.from_count_tokens, context.charge_body
    )

    async def answer() -> shapes.TokenCount:
        with in_openai_terms(anthropic.PARAMETERS):
            return {"input_tokens": len((await context.service.tokenize(context.call, question)).token_ids)}

    return WholeResponse(answer)


@app.get("/v1/models")
async def list_models(request: Request) -> shapes.ModelList:
    """Lists the models that have a ready verifier."""
    context = Context.of(request)
    models = context.service.models(context.call.key)
    return {"object": "list", "data": [_card(model, context) for model in models]}


@app.get("/v1/models/{model:path}")
async def retrieve_model(request: Request, model: str) -> shapes.Model:
    """Describes one model."""
    context = Context.of(request)
    with in_openai_terms():
        return _card(context.service.model(model, context.call.key), context)


def _card(model: pb.Model, context: Context) -> shapes.Model:
    return {
        "id": model.id,
        "object": "model",
        "created": context.started,
        "owned_by": "paceline",
        "max_model_len": model.max_model_len,
        "has_chat_template": model.has_chat_template,
    }


@app.post("/tokenize", response_model=shapes.Tokenized, openapi_extra=request_body(TokenizeBody))
async def tokenize(request: Request) -> Response:
    """Returns the token ids that a prompt or a conversation becomes."""
    context = Context.of(request)
    question = await context.reader.translate(request, TokenizeBody, from_tokenize, context.charge_body)

    async def answer() -> shapes.Tokenized:
        with in_openai_terms():
            reply = await context.service.tokenize(context.call, question)
        tokens = list(reply.token_ids)
        return {"count": len(tokens), "max_model_len": reply.max_model_len, "tokens": tokens}

    return WholeResponse(answer)


@app.post("/detokenize", response_model=shapes.Detokenized, openapi_extra=request_body(DetokenizeBody))
async def detokenize(request: Request) -> Response:
    """Returns the text of token ids, special tokens included."""
    context = Context.of(request)
    question = await context.reader.translate(request, DetokenizeBody, from_detokenize, context.charge_body)

    async def answer() -> shapes.Detokenized:
        with in_openai_terms():
            return {"prompt": (await context.service.detokenize(context.call, question)).text}

    return WholeResponse(answer)


@app.get("/health")
async def health(request: Request) -> shapes.Health:
    """Answers 200 while a verifier is ready and the gateway is not shutting down, and otherwise 503."""
    if not Context.of(request).service.ready:
        raise ApiError(503, "the gateway is not ready; `paceline status` says why")
    return {"status": "ready"}


async def _playground(request: Request) -> Response:
    return FileResponse(_STATIC / "playground.html")


async def _reference(request: Request) -> Response:
    return FileResponse(_STATIC / "reference.html")


app.add_route("/", _playground, include_in_schema=False)
app.add_route("/docs", _reference, include_in_schema=False)
app.mount("/static", StaticFiles(directory=_STATIC))


@app.exception_handler(ApiError)
async def _refuse(request: Request, error: ApiError) -> Response:
    return error.response(request.scope)


@app.exception_handler(HTTPException)
async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}. /docs lists the routes"
    return ApiError(error.status_code, message, headers=error.headers).response(request.scope)


@app.exception_handler(ClientDisconnect)
async def _cut_short(request: Request, error: ClientDisconnect) -> Response:
    return ApiError(400, "the connection closed before the end of the body").response(request.scope)


@app.exception_handler(Exception)
async def _fail(request: Request, error: Exception) -> Response:
    """The error goes on to uvicorn, which logs it."""
    return ApiError(500, FAULT).response(request.scope)
