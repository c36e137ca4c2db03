"""The checks on a request that need no model. Both the gateway and the verifier run them."""

import math

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument


def validate_generate(request: pb.GenerateStreamRequest) -> None:
    """Raise RequestError for the first field that no model could accept."""
    match request.WhichOneof("input"):
        case None:
            raise invalid_argument("input", "is required: set one of prompt, tokens and chat")
        case "tokens":
            _validate_tokens(request.tokens)
        case "chat":
            _validate_chat(request.chat)
    _validate_sampling(request.sampling)
    if (depth := request.speculation.max_depth) < 0:
        raise invalid_argument("speculation.max_depth", f"must be at least 0, got {depth}")


def validate_tokenize(request: pb.TokenizeRequest) -> None:
    match request.WhichOneof("input"):
        case None:
            raise invalid_argument("input", "is required: set one of prompt and chat")
        case "chat":
            _validate_chat(request.chat)


def _validate_tokens(tokens: pb.TokenIds) -> None:
    for index, token in enumerate(tokens.ids):
        if token < 0:
            raise invalid_argument(f"tokens.ids[{index}]", f"must be at least 0, got {token}")


def _validate_chat(chat: pb.Chat) -> None:
    if not chat.messages:
        raise invalid_argument("chat.messages", "must hold at least 1 message")
    for index, message in enumerate(chat.messages):
        if not message.role:
            raise invalid_argument(
                f"chat.messages[{index}].role",
                "must not be empty; usual roles are system, user and assistant",
            )


def _validate_sampling(sampling: pb.SamplingOptions) -> None:
    if sampling.HasField("max_tokens") and sampling.max_tokens < 1:
        raise invalid_argument("sampling.max_tokens", f"must be at least 1, got {sampling.max_tokens}")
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
    for index, stop in enumerate(sampling.stop):
        if not stop:
            raise invalid_argument(f"sampling.stop[{index}]", "must hold at least 1 character")
