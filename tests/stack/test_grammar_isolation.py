"""Grammars that crash llguidance, or keep it running or allocating. They must cost only their own request."""

import asyncio
import json
import re
from contextlib import suppress

import grpc
import jsonschema
import psutil
import pytest
import pytest_asyncio

from paceline.internal.v1.verifier_pb2 import GenerateRequest
from paceline.internal.v1.verifier_pb2_grpc import VerifierServiceStub
from paceline.v1 import generation_pb2 as pb
from paceline_engine.grammar import compiler, masks
from paceline_engine.grammar.protocol import CompilerBusy
from paceline_services.errors import read_error
from paceline_services.network.transport import open_channel
from paceline_verifier.core import committing
from tests.services.eventually import eventually
from tests.stack.harness import failure, fixed_drafting, request
from tests.stack.prompts import TOKENIZER, prompt_of, reference

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT = prompt_of(13)
LINKS = {f"d{at}": {"type": "array", "items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(1500)}
DEEP = {"json_schema": json.dumps({"$ref": "#/$defs/d0", "$defs": LINKS | {"d1500": {"type": "integer"}}})}
ENDLESS = "a?" * 50_000
LETTERS = {"structured_output": {"regex": "[a-z]{300}"}, "max_tokens": 300, "temperature": 1, "seed": 0}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack(tiny):
    # With real step costs: the time that a step waits for a mask follows from them.
    async with fixed_drafting(tiny(), tiny()) as stack:
        stack.grammars = stack.verifier.service.api.loaded.grammars
        (drafter,) = stack.proposer.service.worker.drafters.values()
        stack.draft_grammars = drafter.grammars
        yield stack


def root_of(grammars):
    return psutil.Process(grammars.compiler._root[1].pid)


def working(grammars):
    """The processes that compile, or belong to a request."""
    kept = [*grammars.compiler._idle, *(each.worker for each in grammars.compiler._templates.values())]
    pids = {each._process.pid for each in kept if each}
    return [each for each in root_of(grammars).children(recursive=True) if each.pid not in pids]


@pytest.fixture(params=["light", "with a template"])
def either_way(request, stack, monkeypatch):
    """A request's worker has been used before, or is a fork of its grammar's template."""
    monkeypatch.setattr(compiler, "_LIGHT_SECONDS", 20 if request.param == "light" else 0)
    for grammars in (stack.grammars, stack.draft_grammars):
        while grammars.compiler._templates:
            grammars.compiler._templates.popitem()[1].close()


async def frozen_worker(stack, grammars):
    """Starts a constrained request, and stops its worker at the first token, as an endless mask would."""
    await eventually(lambda: not working(grammars))
    frozen, lease = [], grammars.compiler.lease

    async def lease_and_freeze(*arguments):
        del grammars.compiler.lease
        worker = await lease(*arguments)
        frozen.append(worker._process)
        worker._process.suspend()
        return worker

    grammars.compiler.lease = lease_and_freeze
    call = asyncio.create_task(stack.generate(PROMPT, **LETTERS))
    await eventually(lambda: frozen)
    return call, frozen[0]


async def others_are_served(stack, tiny):
    assert (await stack.generate(PROMPT)).tokens == reference(tiny(), PROMPT)
    assert (await stack.generate(PROMPT, structured_output={"choice": {"texts": ["yes"]}})).text == "yes"


async def test_a_schema_that_overflows_the_stack_is_refused(stack, tiny):
    error = await failure(stack.generate(PROMPT, structured_output=DEEP))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert error.details().startswith(
        "structured_output.json_schema cannot be enforced: it is too large or too"
    )
    await others_are_served(stack, tiny)


async def test_work_ends_with_its_refusal(stack, monkeypatch):
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 0.2)
    error = await failure(stack.generate(PROMPT, structured_output={"regex": ENDLESS}))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "within 0.2 s and 512 MiB" in error.details()
    await eventually(lambda: not working(stack.grammars))


async def test_long_compilations_hold_up_no_short_one_and_end_when_their_clients_leave(
    stack, tiny, monkeypatch
):
    monkeypatch.setattr(compiler, "_LONGEST_WAIT", 0.5)
    long_tries, attempt = [], stack.grammars.compiler._try

    async def endless(source, seconds):
        if seconds == compiler.COMPILE_SECONDS:
            long_tries.append(source)
        return await attempt(source, seconds)

    monkeypatch.setattr(stack.grammars.compiler, "_try", endless)
    calls = [
        asyncio.create_task(stack.generate(PROMPT, structured_output={"regex": ENDLESS + end}))
        for end in "bc"
    ]
    await eventually(lambda: len(long_tries) == len(working(stack.grammars)) == 2)
    await asyncio.sleep(0.1)  # for their first messages
    for each in working(stack.grammars):
        each.suspend()
    await others_are_served(stack, tiny)
    third = await failure(stack.generate(PROMPT, structured_output={"regex": ENDLESS}))
    assert third.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    for call in calls:
        call.cancel()
    await eventually(lambda: not working(stack.grammars))


async def test_workers_have_a_memory_limit(stack):
    root = root_of(stack.grammars)
    soft, hard = root.rlimit(psutil.RLIMIT_AS)
    assert soft == hard
    assert soft - root.memory_info().vms == pytest.approx(512 << 20, rel=0.05)


@pytest.mark.usefixtures("either_way")
async def test_a_slow_mask_holds_up_only_its_request_and_changes_no_token(stack, tiny):
    expected = await stack.plain(PROMPT, **LETTERS)
    call, worker = await frozen_worker(stack, stack.grammars)
    await others_are_served(stack, tiny)
    assert (await stack.generate(PROMPT, **LETTERS)).output == expected.output
    assert not call.done()
    worker.resume()
    assert (await call).output == expected.output
    await eventually(lambda: not working(stack.grammars))


async def test_tokens_are_the_same_when_every_mask_is_late(stack, monkeypatch):
    options = LETTERS | {"structured_output": {"regex": "( one| two|[a-c]x){20}"}}
    expected = await stack.plain(PROMPT, **options)
    monkeypatch.setattr(committing, "_MASK_WAIT_ALONE", 0)
    assert (await stack.generate(PROMPT, **options)).output == expected.output
    assert re.fullmatch(options["structured_output"]["regex"], expected.text)


@pytest.mark.usefixtures("either_way")
async def test_a_crash_in_a_mask_ends_only_its_request(stack, tiny):
    call, worker = await frozen_worker(stack, stack.grammars)
    worker.kill()
    error = await failure(call)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "cannot be followed further: it needs more than 2 s for a token" in error.details()
    await others_are_served(stack, tiny)


async def test_a_verifier_that_cannot_start_a_worker_asks_for_a_retry(stack, monkeypatch):
    async def no_process(*_):
        raise CompilerBusy("no process")

    monkeypatch.setattr(stack.grammars.compiler, "lease", no_process)
    async with open_channel(stack.verifier.address) as channel:
        call = VerifierServiceStub(channel).Generate(
            GenerateRequest(request=request(PROMPT, pb.GenerateStreamRequest, **LETTERS))
        )

        async def replies():
            return [each async for each in call]

        error = read_error(await failure(replies()))
    assert (error.status, error.retry_after) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1)


@pytest.mark.usefixtures("either_way")
async def test_a_client_that_leaves_takes_its_worker_and_its_pages_along(stack):
    call, _ = await frozen_worker(stack, stack.grammars)
    await eventually(lambda: stack.verifier.service.api.loaded.loop._committer.pending)
    call.cancel()
    await eventually(lambda: not working(stack.grammars) and not stack.metric("kv_cache_usage_perc"))


async def test_past_the_total_for_all_workers_the_largest_ends(stack, monkeypatch):
    call, _ = await frozen_worker(stack, stack.grammars)
    (group,) = stack.grammars._groups.values()
    await eventually(lambda: group.worker)
    monkeypatch.setattr(group.worker, "memory", lambda: masks._TOTAL_BYTES + 1)
    assert "memory for grammars has run out" in (await failure(call)).details()


@pytest.mark.parametrize("fault", ["frozen", "killed"])
async def test_a_proposer_drafts_on_without_a_grammar_that_hangs_or_crashes(stack, fault):
    expected = await stack.plain(PROMPT, **LETTERS)
    call, worker = await frozen_worker(stack, stack.draft_grammars)
    if fault == "killed":
        worker.kill()
    answer = await call
    assert answer.output == expected.output
    assert answer.speculation.drafted_tokens > answer.speculation.rounds > 30
    await eventually(lambda: not working(stack.draft_grammars))


async def test_a_draft_guesses_under_the_grammar(stack, punctual_masks):
    answer = await stack.generate(PROMPT, **LETTERS)
    assert answer.speculation.accepted_tokens > 0.7 * len(answer.tokens)


async def test_a_repeated_grammar_is_compiled_once_and_only_so_many_are_kept(stack, monkeypatch):
    compiled, compile_anew = [], stack.grammars.compiler._compile
    monkeypatch.setattr(compiler, "_GRAMMARS_KEPT", 2)
    monkeypatch.setattr(compiler, "_LIGHT_SECONDS", 0)
    monkeypatch.setattr(
        stack.grammars.compiler, "_compile", lambda *given: compiled.append(given) or compile_anew(*given)
    )
    await stack.together([PROMPT] * 5, structured_output={"regex": "once"})
    assert len(compiled) == 1
    for text in ("two", "three", "once"):
        assert (await stack.generate(PROMPT, structured_output={"regex": text})).text == text
    assert len(compiled) == 4
    await eventually(
        lambda: len(root_of(stack.grammars).children()) == 2 + len(stack.grammars.compiler._idle)
    )


async def test_light_grammars_share_a_worker_in_turn_unless_it_has_grown(stack, monkeypatch):
    monkeypatch.setattr(compiler, "_LIGHT_SECONDS", 20)
    monkeypatch.setattr(masks, "_FREE_SECONDS", 20)
    workers, lease = [], stack.grammars.compiler.lease

    async def noting(*arguments):
        workers.append(await lease(*arguments))
        return workers[-1]

    monkeypatch.setattr(stack.grammars.compiler, "lease", noting)
    for text in ("red", "green", "red"):
        assert (await stack.generate(PROMPT, structured_output={"regex": text})).text == text
        await eventually(lambda: not stack.grammars._groups)
    assert workers == workers[:1] * 3
    monkeypatch.setattr(workers[0], "memory", lambda: compiler._IDLE_BYTES)
    assert (await stack.generate(PROMPT, structured_output={"regex": "red"})).text == "red"
    await eventually(lambda: not workers[0]._process.is_running())


@pytest.mark.usefixtures("either_way")
async def test_workers_that_were_killed_are_replaced(stack, tiny):
    await others_are_served(stack, tiny)
    root = root_of(stack.grammars)
    for each in (*root.children(), root):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    await eventually(lambda: root.status() == psutil.STATUS_ZOMBIE)
    await others_are_served(stack, tiny)


async def test_an_object_with_500_optional_properties_is_served(stack):
    properties = {f"p{at}": {"type": "boolean"} for at in range(500)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    options = {"max_tokens": 400, "temperature": 1, "seed": 0, "logit_bias": {TOKENIZER.encode("}")[0]: -9}}
    answer = await stack.generate(PROMPT, structured_output={"json_schema": json.dumps(schema)}, **options)
    jsonschema.validate(value := json.loads(answer.text), schema)
    assert len(value) > 1


@pytest.mark.parametrize("regex", ["(" * 300 + "a" + ")" * 300, "(((a{99}){99}){99}){99}"], ids=len)
async def test_a_limit_of_llguidance_is_told_in_our_words(stack, regex):
    error = await failure(stack.generate(PROMPT, structured_output={"regex": regex}))
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert error.details().endswith("; simplify it")
