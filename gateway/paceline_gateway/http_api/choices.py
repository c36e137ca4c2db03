"""From a paceline.v1 choice, whole or in parts, to OpenAI's."""

import codecs
from collections.abc import Iterable, Sequence

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.http_api import shapes

_FINISH_REASONS: dict[int, shapes.FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class ChoiceWriter:
    """One choice of an answer. It remembers what its earlier parts held."""

    def __init__(self, index: int, request: pb.GenerateStreamRequest, with_token_ids: bool) -> None:
        self._index = index
        self._chat = request.HasField("chat")
        self._with_logprobs = request.sampling.HasField("logprobs")
        self._with_spans = request.speculation.return_spans
        self._with_token_ids = with_token_ids
        self._calls = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def whole(self, choice: pb.Choice) -> shapes.Choice:
        result = self._common(choice)
        if self._chat:
            message: shapes.AssistantMessage = {
                "role": "assistant",
                "content": None if choice.tool_calls and not choice.text else choice.text,
                "refusal": None,
                "reasoning": choice.reasoning or None,
                "reasoning_content": choice.reasoning or None,
            }
            if choice.tool_calls:
                message["tool_calls"] = [_tool_call(call) for call in choice.tool_calls]
            result["message"] = message
        return result

    def opening(self) -> shapes.Choice:
        """A chat's first chunk."""
        result = self._common(pb.Choice())
        result["logprobs"] = None
        result["delta"] = {"role": "assistant", "content": ""}
        return result

    def part(self, choice: pb.Choice) -> shapes.Choice:
        result = self._common(choice)
        if self._chat:
            delta: shapes.AssistantMessage = {"content": choice.text} if choice.text else {}
            if choice.reasoning:
                delta["reasoning"] = delta["reasoning_content"] = choice.reasoning
            for call in choice.tool_calls:
                delta.setdefault("tool_calls", []).append({**_tool_call(call), "index": self._calls})
                self._calls += 1
            result["delta"] = delta
        return result

    def _common(self, choice: pb.Choice) -> shapes.Choice:
        reason = _FINISH_REASONS.get(choice.finish_reason)
        result: shapes.Choice = {"index": self._index, "logprobs": None, "finish_reason": reason}
        if not self._chat:
            result["text"] = choice.text
        if self._with_logprobs:
            result["logprobs"] = _chat_logprobs(choice) if self._chat else self._completion_logprobs(choice)
        if self._with_token_ids:
            result["token_ids"] = list(choice.token_ids)
        if self._with_spans:
            result["spans"] = [{"text": span.text, "source": span.source} for span in choice.spans]
        return result

    def _completion_logprobs(self, choice: pb.Choice) -> shapes.CompletionLogprobs:
        tokens = [*choice.prompt_logprobs, *choice.logprobs]
        pieces = [*_echoed(choice.prompt_logprobs, choice.text), *(t.token_bytes for t in choice.logprobs)]
        offsets = []
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(piece))
        return {
            "tokens": [_spelling(token) for token in tokens],
            "token_logprobs": [token.logprob if token.HasField("logprob") else None for token in tokens],
            "top_logprobs": [_top(token) if token.HasField("logprob") else None for token in tokens],
            "text_offset": offsets,
        }


def _echoed(prompt: Sequence[pb.TokenLogprob], text: str) -> Iterable[bytes]:
    """Each token's bytes in the echo, which lacks a BOS token or a space that the tokenizer put in front."""
    echo, position = text.encode() if prompt else b"", 0
    for token in prompt:
        spellings = (token.token_bytes, token.token_bytes.removeprefix(b" "), b"")
        piece = next(each for each in spellings if echo.startswith(each, position))
        position += len(piece)
        yield piece


def _spelling(token: pb.TokenLogprob) -> str:
    """Parts of characters are written as OpenAI does, which keeps them apart as keys."""
    try:
        token.token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token_bytes)
    return token.token


def _top(token: pb.TokenLogprob) -> dict[str, float]:
    """The alternatives and the token itself. Of two with one spelling, the likelier stays."""
    top: dict[str, float] = {}
    for each in (*token.alternatives, token):
        top.setdefault(_spelling(each), each.logprob)
    return top


def _chat_logprobs(choice: pb.Choice) -> shapes.ChatLogprobs:
    content: list[shapes.ChosenLogprob] = [
        {**_logprob(token), "top_logprobs": [_logprob(each) for each in token.alternatives]}
        for token in choice.logprobs
    ]
    return {"content": content, "refusal": None}


def _logprob(token: pb.TokenLogprob) -> shapes.TokenLogprob:
    return {"token": token.token, "logprob": token.logprob, "bytes": list(token.token_bytes)}


def _tool_call(call: pb.ToolCall) -> shapes.ToolCall:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
