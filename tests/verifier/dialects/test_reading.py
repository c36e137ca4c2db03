import json
import random

import pytest

from paceline_verifier.dialects.answer import Call, PartialCall
from paceline_verifier.dialects.dialect import AnswerFormat
from paceline_verifier.dialects.registry import BY_NAME, DIALECTS, MARKERS
from paceline_verifier.outputs.markup import reader_for
from tests.verifier.dialects.samples import CALLS, TOOLS, WRITTEN, calls_in, decoded, read, thought_in

every_dialect = pytest.mark.parametrize("name", WRITTEN)


@every_dialect
@pytest.mark.parametrize("streams", [False, True])
def test_reasoning_and_calls_are_read_as_the_family_writes_them(name, streams):
    answer = thought_in(name) + WRITTEN[name]
    for texts in ([answer], answer):
        text, reasoning, calls = read(texts, name, streams_calls=streams)
        assert (text, reasoning, decoded(calls)) == ("", "Hm.", calls_in(name))


@pytest.mark.parametrize("name", sorted(WRITTEN.keys() - {"openai", "llama3_json"}))
def test_a_call_in_another_models_dialect_is_read_too_between_text(name):
    text, _, calls = read([f"Sure.{WRITTEN[name]} Done."], "hermes")
    assert (text, decoded(calls)) == ("Sure.Done.", CALLS)


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda each: each.opener)
def test_a_dialect_reads_what_it_writes(dialect):
    calls = CALLS[: 1 if dialect.separator is None else 2]
    assert decoded(read([dialect.written(calls)], dialect=dialect)[2]) == calls


@pytest.mark.parametrize(
    ("answer", "arguments"),
    [
        ('```json\n{\n  "name": "plan",\n  "arguments": {"count": 1}\n}\n```', {"count": 1}),
        ("<function=plan><parameter=zip>123</parameter></function>", {"zip": "123"}),
        ("<function=plan>\n<parameter=zip>\nNone\n</parameter>\n</function>", {"zip": None}),
        ("<function=plan><parameter=zip>\n\n a\n\n</parameter></function>", {"zip": "\n a\n"}),
        ("<function=plan><parameter=count>many</parameter></function>", {"count": "many"}),
        (
            "<function=plan><parameter=place>{'tags': [True]}</parameter></function>",
            {"place": {"tags": [True]}},
        ),
        (
            '<function=plan><parameter=place>{"tags": ["</parameter>"]}</parameter></function>',
            {"place": {"tags": ["</parameter>"]}},
        ),
        ('<tool_call>{"name": "plan", "arguments": {"zip": "a\n\\d\\\'"}}</tool_call>', {"zip": "a\n\\d'"}),
        ('[TOOL_CALLS]plan[ARGS]{"zip": "a\tb"}', {"zip": "a\tb"}),
        ('[TOOL_CALLS]plan[ARGS]{"zip": "C:\\users\\u00e9a"}', {"zip": "C:\\userséa"}),
        (
            "<function=plan><parameter=place>{a, b}</parameter><parameter=count>1</parameter></function>",
            {"place": "{a, b}", "count": 1},
        ),
        ('<function=plan><parameter=place>{"tags": []}}</parameter></function>', {"place": {"tags": []}}),
        *(
            (f"<function=plan><parameter=place>{each}</parameter></function>", {"place": each})
            for each in ("[\n a,\n b\n]", "[{a, b}]")
        ),
        (
            '<function=plan><parameter=place>{ "tags": ["C:\\users\\xyz"]}}</parameter></function>',
            {"place": {"tags": ["C:\\users\\xyz"]}},
        ),
        ('<|tool_call_start|>[plan(zip="C:\\users\\x41b\\x4", z=1)]', {"zip": "C:\\usersAb\\x4", "z": 1}),
        ("[TOOL_CALLS]plan[CALL_ID]abcdefgh1[ARGS]{}", {}),
        ("<|tool_call_start|>[plan(zip='it\\'s\n\\xe9', z=None,)]", {"zip": "it's\né", "z": None}),
    ],
)
def test_values_are_typed_by_the_schema_and_loose_spellings_are_read(answer, arguments):
    assert read([answer]) == read(answer) == read(answer, streams_calls=True)
    assert (read([answer])[0], decoded(read([answer])[2])) == ("", [("plan", arguments)])


def test_a_fenced_block_that_is_no_call_keeps_its_fences():
    blocks = ('{"name": "Bo"}', '{"name": "now", "description": "Tells the time.", "parameters": {}}')
    example = 'As in:\n```json\n{"name": "now", "arguments": {}}\n```'
    for answer in (*(f"```json\n{each}\n```\nok" for each in blocks), example, "```python\nx\n```"):
        assert read([answer]) == (answer, "", [])
        assert read([f"{WRITTEN['hermes']}\n{answer}"])[0] == answer


@every_dialect
def test_a_strings_characters_stream_as_they_are_written(name):
    answer = WRITTEN[name].partition("삼")[0] + "삼"
    reader = reader_for(AnswerFormat(dialect=BY_NAME[name], tools=TOOLS, streams_calls=True))
    so_far = "".join(piece.arguments for piece in reader.push(answer) if isinstance(piece, PartialCall))
    assert json.loads(so_far + '"}') == CALLS[0][1]


@every_dialect
def test_an_array_streams_as_it_is_written(name):
    tools = {"f": {"properties": {"a": {"type": "array"}}}}
    answer = BY_NAME[name].written([("f", {"a": ["first", "second"]})]).partition("ond")[0]
    reader = reader_for(AnswerFormat(dialect=BY_NAME[name], tools=tools, streams_calls=True))
    so_far = "".join(piece.arguments for piece in reader.push(answer) if isinstance(piece, PartialCall))
    assert so_far == '{"a": ["first", "sec'


@pytest.mark.parametrize("name", sorted(WRITTEN.keys() - {"openai"}))
def test_a_call_that_is_cut_short_is_text_unless_it_has_begun_to_stream(name):
    answer = WRITTEN[name].partition("삼")[0]
    assert read([answer], name) == (answer, "", [])
    text, _, (call,) = read([answer], name, streams_calls=True)
    assert (text, call.name, json.loads(call.arguments + '삼"}')) == ("", *CALLS[0])


def test_gpt_oss_has_its_text_in_the_final_channel_and_its_recipient_in_either_place():
    start, final = thought_in("openai"), "<|channel|>final<|message|>"
    assert read(f"{start}{final}Hi <think>", "openai") == ("Hi <think>", "Hm.", [])
    addressed = " to=functions.now<|channel|>commentary json<|message|>{}"
    assert read(start + addressed, "openai") == ("", "Hm.", [Call("now", "{}")])
    assert read(f"{start}<|channel|>fin", "openai") == ("", "Hm.", [])
    assert read("no header at all", "openai") == ("no header at all", "", [])
    assert read(" more", "openai", continues=True) == (" more", "", [])


@every_dialect
@pytest.mark.parametrize("streams", [False, True])
def test_however_a_damaged_answer_is_cut_it_reads_the_same(name, streams):
    for seed in range(60):
        dice, answer = random.Random(seed), thought_in(name) + WRITTEN[name]
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(answer))
            junk = dice.choice([*MARKERS, *"{}[]\"'\\,: \n<", "", answer[dice.randrange(len(answer)) :][:30]])
            answer = answer[:at] + junk + answer[at + dice.choice([0, 1, 5, 999]) :] or "x"
        cuts = sorted(dice.choices(range(len(answer) + 1), k=6))
        parts = [answer[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = read([answer], name, streams_calls=streams)
        assert read(answer, name, streams_calls=streams) == read(parts, name, streams_calls=streams) == whole
        assert streams or all(isinstance(json.loads(call.arguments), dict) for call in whole[2]), answer


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"properties": {"a": {"type": ["string", "integer"]}}}, "1.10"),
        ({"anyOf": [{"properties": {"b": {}}}, {"properties": {"a": {"type": "string"}}}]}, "12345"),
    ],
)
def test_a_value_that_fits_only_as_a_string_stays_one(schema, value):
    answer = f"<function=f><parameter=a>{value}</parameter></function>"
    assert decoded(read([answer], tools={"f": schema})[2]) == [("f", {"a": value})]
