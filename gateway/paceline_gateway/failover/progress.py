"""How far one generation has come: all that another verifier needs to continue it."""

import asyncio
from collections import defaultdict

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb
from paceline_gateway.receiver import Receiver
from paceline_services.protocol.limits import tokens_in_slice


class Progress:
    """Each attempt starts with `request_for`, and passes every message of its verifier to `take`."""

    def __init__(self, request: verifier_pb2.GenerateRequest, receiver: Receiver) -> None:
        self._request = request
        self._receiver = receiver
        self._admitted = verifier_pb2.Admitted()
        self._choices: defaultdict[int, verifier_pb2.Delivered] = defaultdict(verifier_pb2.Delivered)
        self._cached_tokens = self._tokens = self._furthest = 0
        self.was_admitted = False
        self.complete = False
        # For the current attempt. `advanced`: it produced a token beyond those of all earlier attempts.
        # `being_processed`: the verifier's latest message showed the request as running, not queued.
        self.advanced = self.being_processed = False

    @property
    def tenant(self) -> str:
        return self._request.tenant

    @property
    def begun(self) -> bool:
        return bool(self._choices)

    def continues_on(self, fingerprint: str) -> bool:
        """Whether a verifier with this fingerprint can resume: output has begun, under the same one."""
        return bool(self._choices and fingerprint) and fingerprint == self._admitted.fingerprint

    @property
    def can_start_over(self) -> bool:
        return self._receiver.whole or not self._choices

    def request_for(self, fingerprint: str) -> verifier_pb2.GenerateRequest:
        self.advanced = self.being_processed = False
        if not (self._choices or self.was_admitted):
            return self._request
        request = verifier_pb2.GenerateRequest(moved=self.was_admitted)
        request.MergeFrom(self._request)
        if self.continues_on(fingerprint):
            indices = range(self._request.request.sampling.n or 1)
            request.resume.admitted.CopyFrom(self._admitted)
            request.resume.choices.extend(
                self._choices.get(each, verifier_pb2.Delivered()) for each in indices
            )
            request.resume.cached_tokens = self._cached_tokens
        else:
            assert self.can_start_over
            self._receiver.start_over()
            self._tokens = 0
            self._admitted = verifier_pb2.Admitted()
            self._choices.clear()
        return request

    async def take(self, reply: verifier_pb2.GenerateResponse) -> None:
        """Passes the message's output to the receiver, and records it as delivered."""
        self.being_processed = not reply.queued
        if reply.HasField("admitted") and not self._choices:
            self._admitted, self.was_admitted = reply.admitted, True
            self._receiver.check(len(reply.admitted.prompt))
        if not reply.HasField("response"):
            if reply.prompt_logprobs:
                await self._receiver.take_prompt_logprobs(reply.prompt_logprobs)
            return
        part = reply.response
        part.id, part.model = self._request.request_id, self._request.request.model
        for choice in part.choices:
            if choice.index not in self._choices:
                await self._set_prompt_logprobs_apart(choice)
            self._record_delivered(choice, reply.choice_speculation)
        self._cached_tokens = reply.cached_tokens
        if self._tokens > self._furthest:
            self._furthest, self.advanced = self._tokens, True
        self.complete = part.HasField("usage")
        await self._receiver.take(part)

    async def _set_prompt_logprobs_apart(self, choice: pb.Choice) -> None:
        """Handles an older verifier, which ignores `prompt_logprobs_apart` and puts them in every choice."""
        sampling = self._request.request.sampling
        if not sampling.HasField("prompt_logprobs"):
            return
        if not self._choices:
            step = tokens_in_slice(sampling.prompt_logprobs)
            for start in range(0, len(choice.prompt_logprobs), step):
                await self._receiver.take_prompt_logprobs(choice.prompt_logprobs[start : start + step])
                await asyncio.sleep(0)
        choice.ClearField("prompt_logprobs")

    def _record_delivered(self, choice: pb.Choice, speculation: pb.SpeculationStats) -> None:
        delivered = self._choices[choice.index]
        delivered.token_ids.extend(choice.token_ids)
        delivered.characters += len(choice.text) + len(choice.reasoning)
        delivered.tool_calls += len(choice.tool_calls)
        delivered.finished = bool(choice.finish_reason)
        delivered.speculation.CopyFrom(speculation)
        self._tokens += len(choice.token_ids) or delivered.finished  # max_tokens=0 counts as progress
