"""From a request's sequences to the messages of its stream."""

from collections.abc import AsyncIterator, Callable

from paceline.v1 import generation_pb2 as pb
from paceline_verifier.logprobs import Logprob
from paceline_verifier.sequence import Sequence

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


class Responses:
    def __init__(
        self, sequences: list[Sequence], token_bytes: Callable[[int], bytes], *, spans: bool
    ) -> None:
        self._sequences = sequences
        self._token_bytes = token_bytes
        self._spans = spans
        self._open = dict(enumerate(sequences))
        self._begun: set[int] = set()

    async def __aiter__(self) -> AsyncIterator[pb.GenerateStreamResponse]:
        """Raises the RequestError of any choice that fails."""
        leader = self._sequences[0]
        while self._open:
            await leader.changed.wait()
            leader.changed.clear()
            for index, sequence in list(self._open.items()):
                if sequence.error:
                    raise sequence.error
                if not leader.scoring and (choice := self._choice(index, sequence)):
                    yield self._response(choice)

    def _choice(self, index: int, sequence: Sequence) -> pb.Choice | None:
        if not (sequence.answer.unread or sequence.finish_reason):
            return None
        news, leader = sequence.answer.read(), self._sequences[0]
        choice = pb.Choice(
            index=index,
            text="".join(text for text, _ in news.spans),
            token_ids=news.tokens,
            logprobs=map(self._logprob, news.logprobs),
            reasoning=news.reasoning,
            tool_calls=(pb.ToolCall(id=id, **vars(call)) for id, call in news.calls.items()),
            spans=(pb.TextSpan(text=text, source=source) for text, source in news.spans if self._spans),
        )
        if index not in self._begun and leader.request.prompt_logprobs is not None:
            choice.prompt_logprobs.extend(map(self._logprob, leader.prompt_logprobs))
        self._begun.add(index)
        if sequence.finish_reason:
            choice.finish_reason = _FINISH_REASONS[sequence.finish_reason]
            del self._open[index]
        return choice

    def _response(self, choice: pb.Choice) -> pb.GenerateStreamResponse:
        response, sequences = pb.GenerateStreamResponse(choices=[choice]), self._sequences
        if not self._open:
            response.usage.prompt_tokens = len(sequences[0].request.prompt)
            response.usage.completion_tokens = sum(each.produced for each in sequences)
            response.usage.cached_tokens = sequences[0].cached_tokens or 0
            response.speculation.rounds = sum(each.rounds for each in sequences)
            response.speculation.drafted_tokens = sum(each.drafted_tokens for each in sequences)
            response.speculation.accepted_tokens = sum(each.accepted_tokens for each in sequences)
        return response

    def _logprob(self, entry: Logprob) -> pb.TokenLogprob:
        data = self._token_bytes(entry.token)
        return pb.TokenLogprob(
            token_id=entry.token,
            token=data.decode(errors="replace"),
            token_bytes=data,
            logprob=entry.value,
            alternatives=map(self._logprob, entry.alternatives),
        )
