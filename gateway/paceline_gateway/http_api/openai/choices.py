"""From a paceline.v1 choice, whole or in parts, to OpenAI's."""

import asyncio
import codecs
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.http_api import shapes
from paceline_gateway.http_api.call_pieces import CallPiece, CallPieces
from paceline_gateway.http_api.encoded import Document, EncodedList, EncodedString
from paceline_services.protocol.slices import SLICE_LOGPROBS

_FINISH_REASONS: dict[int, shapes.FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class _Offsets:
    """Where each token starts in a text, in characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._next = 0

    def of(self, pieces: Iterable[bytes]) -> list[int]:
        offsets = []
        for piece in pieces:
            offsets.append(self._next)
            self._next += len(self._decoder.decode(piece))
        return offsets


class PromptLogprobs:
    """A prompt's entries in CompletionLogprobs, encoded once and shared by all of its choices."""

    def __init__(self) -> None:
        self.lists = {name: EncodedList() for name in shapes.CompletionLogprobs.__annotations__}
        self.offsets = _Offsets()
        self._unplaced: list[bytes] = []

    @property
    def size(self) -> int:
        return sum(each.size for each in self.lists.values())

    def extend(self, tokens: Sequence[pb.TokenLogprob]) -> None:
        _extend(self.lists, _completion_logprobs(tokens, []))
        self._unplaced += [token.token_bytes for token in tokens]

    async def place(self, first: pb.Choice) -> None:
        """Finds the tokens' offsets in the echo that a choice's first part starts with."""
        pieces, self._unplaced = _echoed(self._unplaced, first), []
        while offsets := self.offsets.of(islice(pieces, SLICE_LOGPROBS)):
            self.lists["text_offset"].extend(offsets)
            await asyncio.sleep(0)


class ChoiceWriter:
    """Translates one choice part by part, and carries its text offset and tool call index between parts."""

    def __init__(
        self,
        index: int,
        request: pb.GenerateStreamRequest,
        with_token_ids: bool,
        prompt: PromptLogprobs | None,
    ) -> None:
        self._index = index
        self.chat = request.HasField("chat")
        self._with_logprobs = request.sampling.HasField("logprobs")
        self._with_spans = request.speculation.return_spans
        self._with_token_ids = with_token_ids
        self._calls = CallPieces()
        self._offsets = deepcopy(prompt.offsets) if prompt else _Offsets()

    def opening(self) -> shapes.Choice:
        """A chat's first chunk."""
        result = self.common_fields(pb.Choice())
        result["logprobs"] = None
        result["delta"] = {"role": "assistant", "content": ""}
        return result

    def part(self, choice: pb.Choice) -> shapes.Choice:
        result = self.common_fields(choice)
        if self.chat:
            delta: shapes.AssistantMessage = {"content": choice.text} if choice.text else {}
            if choice.reasoning:
                delta["reasoning"] = delta["reasoning_content"] = choice.reasoning
            if pieces := list(map(_call_piece, self._calls.of(choice))):
                delta["tool_calls"] = pieces
            result["delta"] = delta
        return result

    def common_fields(self, choice: pb.Choice) -> shapes.Choice:
        """All but a chat's `delta` or `message`: the fields that streamed and whole answers share."""
        reason = _FINISH_REASONS.get(choice.finish_reason)
        result: shapes.Choice = {"index": self._index, "logprobs": None, "finish_reason": reason}
        if not self.chat:
            result["text"] = choice.text
        if self._with_logprobs:
            result["logprobs"] = self._logprobs(choice)
        if self._with_token_ids:
            result["token_ids"] = list(choice.token_ids)
        if self._with_spans:
            result["spans"] = [{"text": span.text, "source": span.source} for span in choice.spans]
        return result

    def _logprobs(self, choice: pb.Choice) -> shapes.ChatLogprobs | shapes.CompletionLogprobs:
        if self.chat:
            return _chat_logprobs(choice)
        tokens = list(choice.logprobs)
        return _completion_logprobs(tokens, self._offsets.of(token.token_bytes for token in tokens))


class WholeChoice:
    """One choice of a non-streamed answer. It joins a writer's parts, and keeps them as encoded JSON."""

    def __init__(self, writer: ChoiceWriter, prompt: PromptLogprobs | None) -> None:
        self._writer = writer
        self._text, self._reasoning, self._tool_calls = EncodedString(), EncodedString(), EncodedList()
        fields = writer.common_fields(pb.Choice())
        self._lists = {name: EncodedList() for name, value in fields.items() if isinstance(value, list)}
        self._logprobs: dict[str, EncodedList] = {}
        if fields["logprobs"]:
            self._logprobs = {"content": EncodedList()} if writer.chat else _copy(prompt or PromptLogprobs())
        self._finish_reason = pb.FINISH_REASON_UNSPECIFIED

    @property
    def size(self) -> int:
        lists = (self._tool_calls, *self._lists.values(), *self._logprobs.values())
        return self._text.size + 2 * self._reasoning.size + sum(each.size for each in lists)

    def add(self, choice: pb.Choice) -> None:
        self._finish_reason = choice.finish_reason
        self._text.extend(choice.text)
        if self._writer.chat:
            self._reasoning.extend(choice.reasoning)
            self._tool_calls.extend([_tool_call(call) for call in choice.tool_calls])
        fields = self._writer.common_fields(choice)
        _extend(self._lists, fields)
        _extend(self._logprobs, fields["logprobs"])

    def document(self) -> Document:
        """The encoded shapes.Choice."""
        fields = self._writer.common_fields(pb.Choice(finish_reason=self._finish_reason))
        result: dict[str, object] = {**fields, **self._lists}
        if logprobs := fields["logprobs"]:
            result["logprobs"] = Document.of_object({**logprobs, **self._logprobs})
        if not self._writer.chat:
            result["text"] = self._text
        else:
            reasoning = self._reasoning if self._reasoning.size else None
            message: dict[str, object] = {
                "role": "assistant",
                "content": None if self._tool_calls.size and not self._text.size else self._text,
                "refusal": None,
                "reasoning": reasoning,
                "reasoning_content": reasoning,
            }
            if self._tool_calls.size:
                message["tool_calls"] = self._tool_calls
            result["message"] = Document.of_object(message)
        return Document.of_object(result)


def with_prompt_logprobs(first: shapes.Choice, prompt: PromptLogprobs) -> Document:
    """The first part of a streamed choice, with the prompt's logprobs before its own."""
    lists = _copy(prompt)
    _extend(lists, first["logprobs"])
    return Document.of_object({**first, "logprobs": Document.of_object(lists)})


def _copy(prompt: PromptLogprobs) -> dict[str, EncodedList]:
    return {name: each.copy() for name, each in prompt.lists.items()}


def _extend(lists: dict[str, EncodedList], fields: Any) -> None:
    for name, each in lists.items():
        each.extend(fields[name])


def _completion_logprobs(tokens: Sequence[pb.TokenLogprob], offsets: list[int]) -> shapes.CompletionLogprobs:
    return {
        "tokens": [_spelling(token) for token in tokens],
        "token_logprobs": [token.logprob if token.HasField("logprob") else None for token in tokens],
        "top_logprobs": [_top(token) if token.HasField("logprob") else None for token in tokens],
        "text_offset": offsets,
    }


def _echoed(prompt: list[bytes], choice: pb.Choice) -> Iterator[bytes]:
    """Each token's bytes in the echo, which lacks a BOS token or a space that the tokenizer put in front."""
    echo, position = choice.text.encode() if prompt else b"", 0
    for token in prompt:
        piece = next(
            each for each in (token, token.removeprefix(b" "), b"") if echo.startswith(each, position)
        )
        position += len(piece)
        yield piece


def _spelling(token: pb.TokenLogprob) -> str:
    """A partial character is spelled "bytes:...", as OpenAI does, so that such keys stay distinct."""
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


def _call_piece(piece: CallPiece) -> shapes.ToolCall:
    if piece.first:
        return {**_tool_call(piece), "index": piece.index}
    return {"index": piece.index, "function": {"arguments": piece.arguments}}


def _tool_call(call: pb.ToolCall | CallPiece) -> shapes.ToolCall:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
