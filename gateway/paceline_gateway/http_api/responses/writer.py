"""An answer as a response object, or as the events that build one."""

import time
from collections.abc import Iterator
from itertools import count

from paceline.v1 import generation_pb2 as pb
from paceline_gateway.http_api.blocks import Block, Json, Transcript
from paceline_gateway.http_api.errors import ApiError

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED_AS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter:
    """A `BlockWriter`."""

    def __init__(self, request_id: str, echoed: Json) -> None:
        self._id, self._echoed = request_id, echoed
        self._created = int(time.time())
        self._numbers = count()

    def began(self, transcript: Transcript) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response(transcript, "in_progress"))

    def opened(self, block: Block) -> Iterator[Json]:
        yield self._event(
            "output_item.added", output_index=block.index, item=self._item(block, "in_progress")
        )
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def grew(self, block: Block, piece: str) -> Iterator[Json]:
        yield self._text_event(block, "delta", delta=piece)

    def closed(self, block: Block, *, cut: bool) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done", arguments=block.text, name=block.name)
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **self._place(block), part=_part(block))
        item = self._item(block, "incomplete" if cut else "completed")
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ended(self, transcript: Transcript) -> Iterator[Json]:
        response = self.whole(transcript)
        yield self._event(response["status"], response=response)

    def failed(self, error: ApiError) -> Json:
        """The specification has the fields at the top, and OpenAI's library looks for them in `error`."""
        body = error.body()
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}

    def whole(self, transcript: Transcript) -> Json:
        cut, usage = transcript.ending.finish_reason == pb.FINISH_REASON_LENGTH, transcript.last.usage
        status, (*earlier, last) = "incomplete" if cut else "completed", transcript.blocks
        return self._response(transcript, status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [*(self._item(block, "completed") for block in earlier), self._item(last, status)],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "speculation": transcript.speculation,
        }

    def _response(self, transcript: Transcript, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": transcript.last.model,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            "store": False,
            "truncation": "disabled",
            **self._echoed,
        }

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        content = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str, **fields: object) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{_STREAMED_AS[block.kind]}.{stage}", **self._place(block), **fields, **logprobs)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
