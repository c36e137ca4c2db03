"""A generated grammar is followed or refused in our words. It harms no other, and leaves no process.

With FUZZ_CASES set, sizes go up to the API's limits, and `pytest -s` shows what became of each kind.
"""

import asyncio
import json
import os
import random
import re
from collections import Counter
from contextlib import ExitStack

import jsonschema
import numpy as np
import psutil
import pytest

from paceline.internal.v1 import verifier_pb2
from paceline_engine.grammar import compiler
from paceline_engine.grammar.masks import running_grammars
from paceline_engine.grammar.protocol import GrammarError
from paceline_services.errors import RequestError
from paceline_services.protocol.validation import validate_generate
from paceline_verifier.dialects.dialect import AnswerFormat
from paceline_verifier.inputs.grammars.compiling import compile_grammar
from paceline_verifier.inputs.style import ModelStyle
from tests.fuzz import grammars as generate
from tests.fuzz.mutation import CASES
from tests.services.eventually import eventually
from tests.stack.prompts import TOKENIZER, VOCABULARY

LONG_RUN = "FUZZ_CASES" in os.environ
LARGEST = 50_000 if LONG_RUN else 300
TOKENS = 60
ORDINARY_TOKENS = VOCABULARY - 2
CLOSERS = TOKENIZER.encode('"]}')
LIBRARY_WORDS = re.compile(r"lexe|fuel|recursive|parser|limits\.|non-verbose|panic|\.rs\b", re.IGNORECASE)
WORKER_LOST = re.compile("too large or too deep|for a token")


async def follow(grammars, form, dice):
    """A whole text that the form allows, or None if the walk does not reach one."""
    call = verifier_pb2.GenerateRequest(request={"prompt": "", "structured_output": form})
    validate_generate(call.request)
    with ExitStack() as cleanup:
        compiled = await compile_grammar(
            grammars, call, ModelStyle(), AnswerFormat(), cleanup, asyncio.to_thread
        )
        (grammar,), tokens = compiled.grammars, []
        while len(tokens) < TOKENS:
            mask, accepting = grammar.allowed()
            allowed = np.flatnonzero(mask[:ORDINARY_TOKENS]).tolist()
            if accepting and (not allowed or dice.random() < 0.2):
                return TOKENIZER.decode(tokens)
            closers = [each for each in CLOSERS if mask[each]]
            tokens.append(dice.choice(closers if closers and dice.random() < 0.4 else allowed))
            grammar.push(tokens[-1:])
            await grammar.fetch()
    return None


async def attempt(grammars, dice):
    size, schema = generate.any_size(dice, LARGEST), None
    if dice.random() < 0.5:
        kind, regex = generate.regex(dice, size)
    else:
        kind, schema = generate.schema(dice, min(size, 8000))
    try:
        text = await follow(
            grammars, {"json_schema": json.dumps(schema)} if schema else {"regex": regex}, dice
        )
    except (RequestError, GrammarError) as error:
        assert not LIBRARY_WORDS.search(str(error)[:300])  # noqa: PT017
        stage = "refused" if isinstance(error, RequestError) else "cut short"
        return kind, f"{stage}, worker lost" if WORKER_LOST.search(str(error)) else stage
    # Python's own matchers would run away on the rest: on cycles, on patterns, and on anything large.
    if text is not None and schema and size < 12 and kind != "cyclic_schema" and "pattern" not in schema:
        jsonschema.validate(json.loads(text), schema)
        return kind, "valid"
    return kind, "followed"


@pytest.mark.timeout(0 if LONG_RUN else 300)
async def test_schemas_and_regexes(monkeypatch):
    if not LONG_RUN:
        monkeypatch.setattr(compiler, "COMPILE_SECONDS", 0.2)
    outcomes = Counter()
    async with running_grammars(TOKENIZER, VOCABULARY) as grammars:
        root = psutil.Process(grammars.compiler._root[1].pid)
        for seed in range(CASES if LONG_RUN else CASES // 4):
            try:
                outcomes[await attempt(grammars, random.Random(seed))] += 1
                assert await follow(grammars, {"regex": "yes"}, random.Random(0)) == "yes"
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
        kept = [
            *grammars.compiler._idle,
            *(each for each in grammars.compiler._templates.values() if each.worker),
        ]
        await eventually(lambda: len(root.children(recursive=True)) == len(kept))
        assert root.status() != psutil.STATUS_ZOMBIE
    print(*(f"{kind}: {outcome}: {count}" for (kind, outcome), count in sorted(outcomes.items())), sep="\n")
    assert len({kind for kind, _ in outcomes}) == 9
    assert {outcome for _, outcome in outcomes} >= {"valid", "followed", "refused"}
