"""Whatever a model writes, and however it is cut, the parser gives the same text and only sound calls."""

import json

from paceline_verifier.dialects.registry import MARKERS
from tests.fuzz.mutation import CASES, fuzz, mutated_text
from tests.verifier.outputs.test_markup import ADD, TOOLS, parsed

CALLS = [ADD, '{"name":"now"}', '{"parameters" : {"name": [{}]}, "name": "now", "name": "add"}']


def test_tool_calls():
    def attempt(dice):
        pieces = [
            dice.choice(dice.choice([MARKERS, CALLS, CALLS, "[],; \n"])) for _ in range(dice.randint(1, 6))
        ]
        text = "".join(mutated_text(dice, each) if dice.random() < 0.4 else each for each in pieces)
        cuts = sorted(dice.choices(range(len(text) + 1), k=dice.randint(1, 30)))
        reasoning = dice.random() < 0.1
        answer, thoughts, calls = whole = parsed([text], reasoning=reasoning)
        parts = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parsed(parts, reasoning=reasoning) == whole
        assert len(answer) + len(thoughts) <= len(text)
        for call in calls:
            assert call.name in TOOLS
            assert isinstance(json.loads(call.arguments, parse_int=str), dict)
        return bool(calls)

    outcomes = fuzz(attempt)
    assert min(outcomes[True], outcomes[False]) > CASES / 10
