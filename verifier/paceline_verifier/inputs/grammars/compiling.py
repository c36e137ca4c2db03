"""From a request's structured output or tool choice to a grammar for each of its choices."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from paceline.internal.v1 import verifier_pb2
from paceline_engine.grammar.compiler import Template
from paceline_engine.grammar.masks import Grammar, Grammars
from paceline_engine.grammar.protocol import CompilerBusy, GrammarError, TooCostly
from paceline_services.errors import invalid_argument, overloaded
from paceline_verifier.dialects.dialect import AnswerFormat
from paceline_verifier.dialects.schemas import SchemaError
from paceline_verifier.inputs.grammars.structure import (
    callable_tools,
    constraining_field,
    grammar_of,
    grammar_of_arguments,
)
from paceline_verifier.inputs.style import ModelStyle

# Proposers get only cheap grammars: each compiles it again, and older ones block their steps to do so.
_DRAFT_SECONDS, _DRAFT_CHARACTERS = 0.05, 32 * 1024
_INLINE_BYTES = 16 * 1024  # above this, or with tools, the grammar's source is built in a thread

Write = Callable[[], str]


@dataclass(frozen=True)
class Compiled:
    grammars: list[Grammar]  # one for each choice, in its initial state
    for_drafts: str  # the source, if proposers can afford to compile it


async def compile_grammar(
    grammars: Grammars,
    call: verifier_pb2.GenerateRequest,
    style: ModelStyle,
    expected: AnswerFormat,
    cleanup: ExitStack,
    in_thread: Callable[[Write], Awaitable[str]],
) -> Compiled | None:
    """None if the output is unconstrained. `cleanup` will close the grammars. Raises RequestError."""
    message = call.request
    if not (field := constraining_field(message)):
        return None
    inline = message.structured_output.ByteSize() < _INLINE_BYTES and not message.chat.tools

    async def compiled(write: Write) -> tuple[str, Template]:
        try:
            source = write() if inline else await in_thread(write)
            return source, await grammars.compiler.compile(source, call.tenant)
        except CompilerBusy as error:
            raise overloaded(str(error)) from None
        except SchemaError as error:
            raise GrammarError(str(error)) from None

    async def unenforceable_tools() -> set[str]:
        """Their arguments are left free, unless one is strict."""
        names = set()
        for tool in callable_tools(message.chat):
            try:
                await compiled(partial(grammar_of_arguments, tool, style))
            except TooCostly:
                raise
            except GrammarError as error:
                if tool.strict:
                    place = f"chat.tools[{list(message.chat.tools).index(tool)}].parameters"
                    problem = f"of the strict tool {tool.name} cannot be enforced: {error}"
                    raise invalid_argument(place, problem) from None
                names.add(tool.name)
        return names

    write = partial(grammar_of, message, style, expected)
    try:
        try:
            source, template = await compiled(write)
        except GrammarError as error:
            if isinstance(error, TooCostly) or not (relaxed := await unenforceable_tools()):
                raise
            source, template = await compiled(partial(write, relaxed))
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
