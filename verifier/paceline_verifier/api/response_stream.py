"""From a request's sequences to the messages of its stream."""

import asyncio
from collections.abc import Callable

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_engine.sampling.logprobs import Logprob
from paceline_services.protocol.slices import tokens_in_slice
from paceline_verifier.api.failures import as_error
from paceline_verifier.api.heartbeats import Write, heartbeat_seconds
from paceline_verifier.sequence import Sequence

_FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}
_SENT = Logprob(0, None)  # takes the place of a prompt's logprob that has been sent, to free its memory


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
        self._prompt_logprobs_apart = call.prompt_logprobs_apart
        self._prompt_logprobs_sent = 0
        self._prompt_slices: list[bytes] = []  # serialised Choices, for a gateway that wants them in each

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
                if leader.request.prompt_logprobs is not None and leader.started:
                    await self._send_prompt_logprobs(write, leader)
                for index, sequence in list(self._open.items()):
                    if sequence.failure:
                        raise as_error(sequence.failure)
                    if not self._prompt_logprobs_due and (sequence.output.unread or sequence.finish_reason):
                        await write(await self._message(index, sequence))
                        if sequence.output.unread:
                            leader.changed.set()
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

    @property
    def _prompt_logprobs_due(self) -> bool:
        request = self._sequences[0].request
        return request.prompt_logprobs is not None and self._prompt_logprobs_sent < len(request.prompt)

    async def _send_prompt_logprobs(self, write: Write, leader: Sequence) -> None:
        """Those that have been computed so far, a slice at a time."""
        step = tokens_in_slice(leader.request.prompt_logprobs or 0)
        while (start := self._prompt_logprobs_sent) < len(leader.prompt_logprobs):
            entries = leader.prompt_logprobs[start : start + step]
            self._prompt_logprobs_sent = end = start + len(entries)
            leader.prompt_logprobs[start:end] = [_SENT] * len(entries)
            logprobs = map(self._logprob, entries)
            if self._prompt_logprobs_apart:
                await write(verifier_pb2.GenerateResponse(prompt_logprobs=logprobs))
            else:
                self._prompt_slices.append(pb.Choice(prompt_logprobs=logprobs).SerializeToString())
                await asyncio.sleep(0)

    def _choice(self, index: int, sequence: Sequence) -> pb.Choice:
        delta = sequence.output.read_slice()
        choice = pb.Choice(
            index=index,
            text="".join(text for text, _ in delta.spans),
            token_ids=delta.tokens,
            logprobs=map(self._logprob, delta.logprobs),
            reasoning=delta.reasoning,
            tool_calls=(
                pb.ToolCall(id=id, name=x.name, arguments=x.arguments) for id, x in delta.calls.items()
            ),
            partial_call=pb.PartialCall(**vars(delta.partial)) if delta.partial else None,
            spans=(pb.TextSpan(text=text, source=source) for text, source in delta.spans if self._spans),
        )
        if sequence.finish_reason and not sequence.output.unread:
            choice.finish_reason = _FINISH_REASONS[sequence.finish_reason]
            choice.stop_string = sequence.output.stop_string
            del self._open[index]
        return choice

    async def _message(self, index: int, sequence: Sequence) -> verifier_pb2.GenerateResponse:
        sequences = self._sequences
        message = verifier_pb2.GenerateResponse(cached_tokens=sequences[0].cached_tokens or 0)
        _add_up(message.choice_speculation, [sequence])
        response = message.response
        response.choices.append(self._choice(index, sequence))
        if not self._open:
            response.usage.prompt_tokens = len(sequences[0].request.prompt)
            response.usage.completion_tokens = sum(each.produced for each in sequences)
            response.usage.cached_tokens = sequences[0].cached_tokens or 0
            response.usage.reasoning_tokens = sum(each.output.reasoning_tokens for each in sequences)
            _add_up(response.speculation, sequences)
        if index not in self._begun:
            self._begun.add(index)
            for piece in self._prompt_slices:
                response.choices[0].MergeFromString(piece)
                await asyncio.sleep(0)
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
