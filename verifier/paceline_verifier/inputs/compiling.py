"""From a request's structured output or tool choice to a grammar for each of its choices."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from paceline.internal.v1 import verifier_pb2
from paceline_engine.grammar.masks import Grammar, Grammars
from paceline_engine.grammar.protocol import CompilerBusy, GrammarError
from paceline_services.errors import invalid_argument, overloaded
from paceline_verifier.inputs.structure import grammar_of

# Proposers get only cheap grammars: each compiles it again, and older ones block their steps to do so.
_DRAFT_SECONDS, _DRAFT_CHARACTERS = 0.05, 32 * 1024
_INLINE_BYTES = 16 * 1024  # above this, the grammar's source is built in a thread


@dataclass(frozen=True)
class Compiled:
    grammars: list[Grammar]  # one for each choice, in its initial state
    for_drafts: str  # the source, if proposers can afford to compile it


async def compile_grammar(
    grammars: Grammars,
    call: verifier_pb2.GenerateRequest,
    cleanup: ExitStack,
    in_thread: Callable[[Callable[[], tuple[str, str]]], Awaitable[tuple[str, str]]],
) -> Compiled | None:
    """None if the output is unconstrained. `cleanup` will close the grammars. Raises RequestError."""
    message = call.request
    size = message.structured_output.ByteSize() + sum(each.ByteSize() for each in message.chat.tools)
    write = partial(grammar_of, message)
    field, source = write() if size < _INLINE_BYTES else await in_thread(write)
    if not source:
        return None
    try:
        template = await grammars.compiler.compile(source, call.tenant)
    except CompilerBusy as error:
        raise overloaded(str(error)) from None
    except GrammarError as error:
        raise invalid_argument(field, f"cannot be enforced: {error}") from None
    if template.start.exhausted:
        raise invalid_argument(field, "must allow some text")
    group = object()
    choices = [
        grammars.open(source, group, call.tenant, template.start) for _ in range(message.sampling.n or 1)
    ]
    for grammar in choices:
        cleanup.callback(grammar.close)
    cheap = template.seconds < _DRAFT_SECONDS and len(source) < _DRAFT_CHARACTERS
    return Compiled(choices, source if cheap else "")
