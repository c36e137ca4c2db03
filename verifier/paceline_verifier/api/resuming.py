"""Continuing an answer that another verifier began."""

import asyncio

from paceline.internal.v1 import verifier_pb2
from paceline_services.errors import RequestError, unavailable
from paceline_services.protocol.versions import REQUEST_VERSION
from paceline_verifier.request import Request
from paceline_verifier.sequence import Sequence


def cannot_continue(cause: str) -> RequestError:
    """UNAVAILABLE, because the request is not at fault and another verifier may do."""
    return unavailable(f"this verifier cannot continue the answer: {cause}")


def admitted(request: Request, fingerprint: str) -> verifier_pb2.Admitted:
    how = request.sampling
    return verifier_pb2.Admitted(
        fingerprint=fingerprint,
        prompt=request.prompt,
        temperature=how.temperature,
        top_k=how.top_k,
        top_p=how.top_p,
        min_p=how.min_p,
        repetition_penalty=request.penalties.repetition_penalty,
        max_tokens=request.max_tokens,
        end_tokens=request.end_tokens,
        rejection=request.rejection,
        request_version=REQUEST_VERSION,
    )


async def replay_grammars(sequences: list[Sequence], resume: verifier_pb2.Resume) -> None:
    """Comes before `replay`. Raises RequestError if a grammar does not allow the delivered tokens."""
    for sequence, delivered in zip(sequences, resume.choices, strict=False):
        if (grammar := sequence.request.grammar) and delivered.token_ids:
            if min(delivered.token_ids) < 0:
                raise cannot_continue("it could not have written these tokens")
            grammar.push([each for each in delivered.token_ids if each not in sequence.request.end_tokens])
            await asyncio.wait([grammar.fetch()])
            if grammar.error and not delivered.finished:
                raise cannot_continue(f"its grammar fails: {grammar.error}")


def replay(sequences: list[Sequence], resume: verifier_pb2.Resume, vocabulary_size: int) -> None:
    """Commits the delivered tokens again, and drops their text. Raises RequestError if it is not the same."""
    if len(resume.choices) != len(sequences) or all(each.finished for each in resume.choices):
        raise cannot_continue("the request has other choices")
    for sequence, delivered in zip(sequences, resume.choices, strict=True):
        for token in delivered.token_ids:
            if sequence.finish_reason or not 0 <= token < vocabulary_size:
                raise cannot_continue("it could not have written these tokens")
            sequence.commit(token)
        if delivered.finished and not sequence.request.max_tokens:
            sequence.finish("length")
        if delivered.token_ids or delivered.finished:  # or else an echo of the prompt is still due
            delta = sequence.output.read()
            characters = len(delta.reasoning) + sum(len(text) for text, _ in delta.spans)
            here = characters, len(delta.calls), bool(sequence.finish_reason)
            if here != (delivered.characters, delivered.tool_calls, delivered.finished):
                raise cannot_continue("it reads the delivered tokens as another text")
        stats = delivered.speculation
        sequence.rounds = stats.rounds
        sequence.drafted_tokens, sequence.accepted_tokens = stats.drafted_tokens, stats.accepted_tokens
        sequence.cached_tokens = resume.cached_tokens
