"""Which requests need a newer verifier than the first release, which would ignore their newer fields."""

from paceline.v1 import generation_pb2 as pb

REQUEST_VERSION = 1


def newer_field(request: pb.GenerateStreamRequest | pb.TokenizeRequest) -> str:
    """A field that needs REQUEST_VERSION, or "" if any verifier will do.

    `strict` is not among them: the first release accepted it without effect, and clients send it by default.
    """
    chat, is_chat = request.chat, request.HasField("chat")
    used = {
        "add_special_tokens": request.HasField("add_special_tokens")
        and request.add_special_tokens == is_chat,
        "chat.continue_final_message": chat.continue_final_message,
        "chat.add_generation_prompt": chat.HasField("add_generation_prompt")
        and not chat.add_generation_prompt,
        "chat.reasoning_effort": bool(chat.reasoning_effort),
        "chat.thinking_token_budget": chat.HasField("thinking_token_budget"),
    }
    if isinstance(request, pb.GenerateStreamRequest):
        sampling = request.sampling
        used["structured_output.grammar"] = request.structured_output.HasField("grammar")
        used["sampling.skip_special_tokens"] = (
            sampling.HasField("skip_special_tokens") and not sampling.skip_special_tokens
        )
    return next((field for field, is_used in used.items() if is_used), "")
