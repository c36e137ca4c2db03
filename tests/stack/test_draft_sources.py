"""A draft source is one file, and a broken one costs only speed."""

import re
import sys
from pathlib import Path

import pytest

from paceline_verifier.speculation import sources
from tests.stack.harness import drafting

MANUAL = (Path(__file__).parents[2] / "docs/contributing.md").read_text()
EXAMPLE = re.search(r"## A draft source.*?```python\n(.*?)```", MANUAL, re.DOTALL)[1]
OPTIONS = {"logit_bias": {7: 100}}  # so the last token does repeat


@pytest.fixture
def add_source(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "__path__", [*sources.__path__, str(tmp_path)])
    yield (tmp_path / "repeat.py").write_text
    del sys.modules[f"{sources.__name__}.repeat"]


async def test_the_manuals_example_drafts_under_its_own_name(tiny, add_source):
    add_source(EXAMPLE)
    async with drafting(tiny()) as stack:
        answer = await stack.generate([1, 2], speculation={"drafts": ["repeat"]}, **OPTIONS)
        assert answer.tokens == [7] * 24
        assert stack.metric("spec_decode_source_accepted_tokens_total", source="repeat") == 11


@pytest.mark.parametrize(
    "fault",
    [
        "Repeat.tree = lambda self: 1 / 0",
        "Repeat.tree = lambda self: Tree.chain([10**6], [1])",
        "Repeat.on_commit = lambda *_: 1 / 0",
    ],
)
async def test_a_source_that_fails_is_dropped_and_the_answer_is_unchanged(tiny, add_source, caplog, fault):
    add_source(f"{EXAMPLE}\n{fault}\n")
    async with drafting(tiny()) as stack:
        assert (await stack.generate([1, 2], **OPTIONS)).tokens == [7] * 24
    assert caplog.text.count("goes on without the draft source repeat") == 1
