import json
import random

import pytest

from paceline_verifier.dialects.answer import Call
from paceline_verifier.dialects.families.hermes import REASONING
from paceline_verifier.dialects.registry import MARKERS, REASONINGS
from paceline_verifier.dialects.scanner import Scanner
from tests.verifier.dialects.samples import read

TOOLS = {"add", "now"}
ADD = '{"name": "add", "arguments": {"a": 1e999, "b": "} \\" </tool_call>"}}'
ADDED = Call("add", '{"a": 1e999, "b": "} \\" </tool_call>"}')
NOW = Call("now", "{}")


def parsed(pieces, tools=TOOLS, reasoning=False):
    return read(pieces, tools={name: {} for name in tools}, open_reasoning=REASONING if reasoning else None)


@pytest.mark.parametrize(
    ("answer", "text", "calls"),
    [
        (
            f'Sure.<tool_call>\n{ADD}\n</tool_call>\n<tool_call>{{"name":"now"}}</tool_call>',
            "Sure.",
            [ADDED, NOW],
        ),
        (
            f'<tool_call>[{ADD}, {{"arguments": {{}}, "name": "now"}}]</tool_call> Done.',
            "Done.",
            [ADDED, NOW],
        ),
        (f"[TOOL_CALLS] [{ADD}]", "", [ADDED]),
        (f"<|tool_call|>[{ADD}]", "", [ADDED]),
        ('<|python_tag|>{"name": "now", "parameters": {}}', "", [NOW]),
        (f' {ADD}; {{"name": "now", "parameters": {{}}}}', "", [ADDED, NOW]),
    ],
    ids=["Hermes", "a list", "Mistral", "Granite", "Llama", "bare"],
)
def test_calls_are_read_as_each_family_writes_them(answer, text, calls):
    assert parsed([answer]) == parsed(answer) == (text, "", calls)


@pytest.mark.parametrize(
    "answer",
    [
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "add", "arguments": 3}</tool_call>',
        '<tool_call>{"name": "add", "arguments": {"a": NaN}}',
        '<tool_call>{"name": "add", "argu',
        '{"name": 1}',
        '{"name": "add", "a": 1}',
        "  [1, 2] <tool_ca",
        f"As in {ADD}, and <think>so</think>",
        '{"a":' * 5000 + "1" + "}" * 5000,
    ],
    ids=lambda answer: answer[:40],
)
def test_what_is_no_call_stays_text(answer):
    assert parsed([answer]) == parsed(answer) == (answer, "", [])


def test_without_tools_a_call_is_text():
    assert parsed(f"<tool_call>{ADD}", tools=()) == (f"<tool_call>{ADD}", "", [])


def test_reasoning_comes_apart_and_calls_nothing():
    assert parsed(f"\n<think>Maybe <tool_call>{ADD}</think>\n\nNo.") == ("No.", f"Maybe <tool_call>{ADD}", [])
    assert parsed(f"Hm.</think>{ADD}", reasoning=True) == ("", "Hm.", [ADDED])
    assert parsed("<think>Cut </thi") == ("", "Cut </thi", [])


def test_how_a_text_is_cut_changes_nothing():
    pieces = [*MARKERS, ADD, '{"name": "now"}', *'{}[]",;:\\ \n<x', '"name"', "<tool", "[TOOL"]
    found = 0
    for seed in range(4000):
        dice = random.Random(seed)
        answer = "".join(dice.choices(pieces, k=dice.randint(0, 9)))
        cuts = sorted(dice.choices(range(len(answer) + 1), k=4))
        whole = parsed([answer])
        assert parsed(answer) == whole, answer
        assert parsed([answer[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == whole, answer
        assert all(isinstance(json.loads(call.arguments), dict) for call in whole[2])
        if not whole[2] and not any(each.opener in answer for each in REASONINGS):
            assert whole[0] == answer
        found += len(whole[2])
    assert found > 100


@pytest.mark.parametrize("lead", ["[TOOL_CALLS] [", "<tool_call>{", "<function=add><parameter="])
def test_a_long_lead_to_a_call_is_not_read_again_for_each_token(monkeypatch, lead):
    moves = []

    def counting(scanner, name, value):
        if name == "at":
            moves.append(max(0, value - vars(scanner).get("at", 0)))
        vars(scanner)[name] = value

    monkeypatch.setattr(Scanner, "__setattr__", counting)
    answer = lead * 200 + ADD
    assert parsed(answer) == (("", "", [ADDED]) if lead.endswith("[") else (answer, "", []))
    assert sum(moves) < 3 * len(answer)
