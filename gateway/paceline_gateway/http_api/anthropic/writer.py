"""An answer as a message, or as the events that build one."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from pydantic_core import from_json

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.http_api.blocks import Block, Json, Transcript
from paceline_gateway.http_api.shapes import to_json

_STOP_REASONS: dict[int, str] = {
    pb.FINISH_REASON_LENGTH: "max_tokens",
    pb.FINISH_REASON_TOOL_CALLS: "tool_use",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    """A `BlockWriter`."""

    def __init__(self, request_id: str, context_lengths: Callable[[str], Collection[int]]) -> None:
        self._id, self._context_lengths = request_id, context_lengths

    def began(self, transcript: Transcript) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message(transcript)}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grew(self, block: Block, piece: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def closed(self, block: Block, *, cut: bool) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, transcript: Transcript) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(transcript), **_totals(transcript)}
        yield {"type": "message_stop"}

    def whole(self, transcript: Transcript) -> Json:
        content = {"content": list(map(_content, transcript.blocks))}
        return self._message(transcript) | content | self._ending(transcript) | _totals(transcript)

    def _ending(self, transcript: Transcript) -> Json:
        stop = transcript.ending.stop_string
        reason = _STOP_REASONS.get(transcript.ending.finish_reason, "stop_sequence" if stop else "end_turn")
        length = transcript.last.usage.prompt_tokens + transcript.last.usage.completion_tokens
        if reason == "max_tokens" and length in self._context_lengths(transcript.last.model):
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}

    def _message(self, transcript: Transcript) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": transcript.last.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": transcript.prompt_tokens, "output_tokens": 0},
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> object:
    """Of a call that broke off, the members that are whole, as Anthropic's library reads them in a stream."""
    with suppress(ValueError):
        value = from_json(arguments, allow_partial=True, allow_inf_nan=False)
        to_json(value)  # 1e999 has become infinite
        return value
    return {}


def _totals(transcript: Transcript) -> Json:
    usage = transcript.last.usage
    return {
        "usage": {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        },
        "speculation": transcript.speculation,
    }
