"""How far one generation has come: all that another verifier needs to continue it."""

from collections import defaultdict

from paceline.internal.v1 import verifier_pb2
from paceline.v1 import generation_pb2 as pb


class Progress:
    """Each attempt starts with `request_for`, and passes every message of its verifier to `take`."""

    def __init__(self, request: verifier_pb2.GenerateRequest, *, whole: bool) -> None:
        """With `whole`, the client sees nothing before the end, and `parts` keeps the answer until then."""
        self._request = request
        self._whole = whole
        self.parts: list[pb.GenerateStreamResponse] = []
        self._admitted = verifier_pb2.Admitted()
        self._choices: defaultdict[int, verifier_pb2.Delivered] = defaultdict(verifier_pb2.Delivered)
        self._prompt_logprobs: list[pb.TokenLogprob] = []
        self._cached_tokens = self._tokens = self._furthest = 0
        self._resumed = False
        self.was_admitted = False
        self.complete = False
        # Of the current attempt: whether it got further than any before, and whether its verifier was
        # working on the request when it last spoke.
        self.advanced = self.in_hand = False

    @property
    def tenant(self) -> str:
        return self._request.tenant

    def continues_on(self, fingerprint: str) -> bool:
        """Only a begun answer is continued, and only by a verifier that says it computes the same."""
        return bool(self._choices and fingerprint) and fingerprint == self._admitted.fingerprint

    @property
    def can_start_over(self) -> bool:
        return self._whole or not self._choices

    def request_for(self, fingerprint: str) -> verifier_pb2.GenerateRequest:
        self.advanced = self.in_hand = False
        if not (self._choices or self.was_admitted):
            return self._request
        request = verifier_pb2.GenerateRequest(moved=self.was_admitted)
        request.MergeFrom(self._request)
        self._resumed = self.continues_on(fingerprint)
        if self._resumed:
            indices = range(self._request.request.sampling.n or 1)
            request.resume.admitted.CopyFrom(self._admitted)
            request.resume.choices.extend(
                self._choices.get(each, verifier_pb2.Delivered()) for each in indices
            )
            request.resume.cached_tokens = self._cached_tokens
        else:
            assert self.can_start_over
            self.parts, self._prompt_logprobs, self._tokens = [], [], 0
            self._admitted = verifier_pb2.Admitted()
            self._choices.clear()
        return request

    def take(self, reply: verifier_pb2.GenerateResponse) -> pb.GenerateStreamResponse | None:
        """Returns what the client gets of this message, which from now on counts as delivered."""
        self.in_hand = not reply.queued
        if reply.HasField("admitted") and not self._choices:
            self._admitted, self.was_admitted = reply.admitted, True
        if not reply.HasField("response"):
            return None
        part = reply.response
        part.id, part.model = self._request.request_id, self._request.request.model
        for choice in part.choices:
            self._note(choice, reply.choice_speculation)
        self._cached_tokens = reply.cached_tokens
        if self._tokens > self._furthest:
            self._furthest, self.advanced = self._tokens, True
        self.complete = part.HasField("usage")
        if self._whole:
            self.parts.append(part)
        return part

    def _note(self, choice: pb.Choice, speculation: pb.SpeculationStats) -> None:
        if choice.index not in self._choices:
            # A verifier that continues does not score the prompt again.
            if choice.prompt_logprobs:
                self._prompt_logprobs = list(choice.prompt_logprobs)
            elif self._resumed:
                choice.prompt_logprobs.extend(self._prompt_logprobs)
        delivered = self._choices[choice.index]
        delivered.token_ids.extend(choice.token_ids)
        delivered.characters += len(choice.text) + len(choice.reasoning)
        delivered.tool_calls += len(choice.tool_calls)
        delivered.finished = bool(choice.finish_reason)
        delivered.speculation.CopyFrom(speculation)
        self._tokens += len(choice.token_ids) or delivered.finished  # a choice may ask for no token
