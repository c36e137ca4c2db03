"""From a request's sequences to the messages of its stream."""

import asyncio
from collections.abc import Callable

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_verifier.heartbeats import Write, heartbeat_seconds
from paceline_verifier.logprobs import Logprob
from paceline_verifier.sequence import Sequence

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


class Responses:
    def __init__(
        self,
        sequences: list[Sequence],
        call: verifier_pb2.GenerateRequest,
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self._sequences = sequences
        self._token_bytes = token_bytes
        self._spans = call.request.speculation.return_spans
        self._heartbeat_seconds = heartbeat_seconds(call)
        # A choice that has finished by now did so on another verifier.
        self._open = {index: each for index, each in enumerate(sequences) if not each.finish_reason}
        self._begun: set[int] = set()

    async def send(self, write: Write, admitted: verifier_pb2.Admitted, *, queued: bool) -> None:
        """Writes the whole stream. Raises the RequestError of any choice that fails."""
        leader = self._sequences[0]
        try:
            if self._heartbeat_seconds:
                await self._beat(write, queued, admitted)
            while self._open:
                silent = await self._wait(leader.changed)
                if silent or not leader.announced.is_set():
                    await self._beat(write, True)
                for index, sequence in list(self._open.items()):
                    if sequence.error:
                        raise sequence.error
                    if not leader.scoring and (choice := self._choice(index, sequence)):
                        await write(self._message(choice, sequence))
        finally:
            leader.announced.set()

    async def _wait(self, changed: asyncio.Event) -> bool:
        """Returns whether a heartbeat is due."""
        try:
            if not changed.is_set():
                async with asyncio.timeout(self._heartbeat_seconds):
                    await changed.wait()
        except TimeoutError:
            return True
        changed.clear()
        return False

    async def _beat(
        self, write: Write, may_wait: bool, admitted: verifier_pb2.Admitted | None = None
    ) -> None:
        announced = self._sequences[0].announced
        if queued := may_wait and not any(each.started for each in self._sequences):
            announced.clear()
        await write(verifier_pb2.GenerateResponse(admitted=admitted, queued=queued))
        if not queued:
            announced.set()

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

    def _message(self, choice: pb.Choice, sequence: Sequence) -> verifier_pb2.GenerateResponse:
        sequences = self._sequences
        message = verifier_pb2.GenerateResponse(cached_tokens=sequences[0].cached_tokens or 0)
        _add_up(message.choice_speculation, [sequence])
        response = message.response
        response.choices.append(choice)
        if not self._open:
            response.usage.prompt_tokens = len(sequences[0].request.prompt)
            response.usage.completion_tokens = sum(each.produced for each in sequences)
            response.usage.cached_tokens = sequences[0].cached_tokens or 0
            _add_up(response.speculation, sequences)
        return message

    def _logprob(self, entry: Logprob) -> pb.TokenLogprob:
        data = self._token_bytes(entry.token)
        return pb.TokenLogprob(
            token_id=entry.token,
            token=data.decode(errors="replace"),
            token_bytes=data,
            logprob=entry.value,
            alternatives=map(self._logprob, entry.alternatives),
        )


def _add_up(stats: pb.SpeculationStats, sequences: list[Sequence]) -> None:
    for sequence in sequences:
        stats.rounds += sequence.rounds
        stats.drafted_tokens += sequence.drafted_tokens
        stats.accepted_tokens += sequence.accepted_tokens
