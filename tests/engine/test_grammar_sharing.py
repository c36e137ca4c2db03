"""What grammars of different requests and tenants share: the cache, and a total of memory."""

import asyncio

import psutil
import pytest

from paceline_engine.grammar import compiler, masks
from paceline_engine.grammar.masks import running_grammars
from tests.services.eventually import eventually
from tests.tiny import byte_tokenizer


@pytest.fixture
async def grammars(monkeypatch):
    monkeypatch.setattr(compiler, "_LIGHT_SECONDS", 0)  # so that each has a template
    tokenizer = byte_tokenizer()
    async with running_grammars(tokenizer, len(tokenizer)) as grammars:
        yield grammars


@pytest.mark.parametrize(
    ("requests", "ended"),
    [
        pytest.param([("a", 0.3, "")] * 3 + [("b", 0.5, ""), ("c", 0.4, "")], 3, id="each counts once"),
        pytest.param([("a", 0.45, "x"), ("b", 0.35, "y"), ("c", 0.3, "y")], 1, id="the largest tenant pays"),
    ],
)
async def test_templates_in_use_count_toward_the_total_even_out_of_the_cache(
    grammars, monkeypatch, requests, ended
):
    monkeypatch.setattr(compiler, "_GRAMMARS_KEPT", 1)

    async def follow(text, share, tenant):
        template = await grammars.compiler.compile(source := f'start: "{text}"')
        monkeypatch.setattr(template.worker, "memory", lambda: int(share * masks._TOTAL_BYTES))
        await (grammar := grammars.open(source, object(), tenant)).fetch()
        return grammar

    outputs = [await follow(*each) for each in requests]
    await eventually(lambda: len(grammars._groups) < len(outputs))
    for each in outputs:
        await each.fetch()
    assert {at: each.error for at, each in enumerate(outputs) if each.error} == {ended: masks._OVER_TOTAL}
    for each in outputs:
        each.close()


async def test_a_tenant_does_not_wait_for_a_grammar_that_is_in_the_queue_of_another(grammars):
    source, slots = 'start: "yes"', grammars.compiler._quick
    async with slots.hold("busy"), slots.hold("busy"):
        queued = asyncio.create_task(grammars.compiler.compile(source, "busy"))
        await asyncio.sleep(0)
        template = await asyncio.wait_for(grammars.compiler.compile(source, "other"), 20)
        assert not queued.done()
    assert await queued is template
    await eventually(lambda: len(psutil.Process(grammars.compiler._root[1].pid).children()) == 1)
