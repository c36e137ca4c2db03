"""Grammars for calls in every dialect, followed by llguidance itself."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLTokenizer

from paceline.v1 import generation_pb2 as pb
from paceline_engine.grammar.compiler import _describe
from paceline_engine.grammar.matching import compile_matcher, state_after
from paceline_verifier.dialects.registry import BY_NAME
from paceline_verifier.dialects.schemas import SchemaError
from paceline_verifier.inputs.chat.template import Literals
from paceline_verifier.inputs.expecting import answer_format
from paceline_verifier.inputs.grammars.structure import grammar_of
from paceline_verifier.inputs.style import style_of
from tests.verifier.dialects.samples import TOOLS, WRITTEN, decoded, read, thought_in, tokenizer_for

REQUIRED = {"tool_choice": pb.TOOL_CHOICE_REQUIRED}
every_dialect = pytest.mark.parametrize("name", WRITTEN)
both_spellings = pytest.mark.parametrize("special", [True, False], ids=["tokens", "text"])


class Follower:
    def __init__(self, name, special=True, tools=TOOLS, strict=True, prompt_end="", output=None, **chat):
        self.tokenizer = tokenizer_for(name, special=special)
        style = style_of(self.tokenizer, BY_NAME[name], Literals.of([thought_in(name)]), None)
        offered = [
            pb.Tool(name=x, parameters=json.dumps(schema), strict=strict) for x, schema in tools.items()
        ]
        message = pb.GenerateStreamRequest(chat=pb.Chat(tools=offered, **chat), structured_output=output)
        self.expected = answer_format(message, prompt_end, style)
        definition, size, end = _describe(self.tokenizer, len(self.tokenizer))
        self._tokens = LLTokenizer(definition, n_vocab=size + 1, eos_token=end)
        self._start = compile_matcher(self._tokens, grammar_of(message, style, self.expected))
        assert not self._start.is_error(), self._start.get_error()

    def _next(self, matcher):
        state = state_after(matcher, self._tokens)
        assert not state.error
        mask = np.unpackbits(np.frombuffer(state.mask, np.uint8), bitorder="little")
        return np.flatnonzero(mask[: len(self.tokenizer)]).tolist(), state.accepting

    def allows(self, text):
        matcher = self._start.deep_copy()
        tokens = self.tokenizer.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def wander(self, dice, start=""):
        """A random answer after `start`, or None if it has grown too long."""
        matcher, tokens = self._start.deep_copy(), self.tokenizer.encode(start)
        assert matcher.consume_tokens(tokens)
        for _ in range(900):
            allowed, whole = self._next(matcher)
            if whole and (not allowed or dice.random() < 0.6):
                return self.tokenizer.decode(tokens)
            tokens.append(dice.choice(allowed))
            assert matcher.consume_token(tokens[-1])
        return None


@every_dialect
@both_spellings
@pytest.mark.parametrize("choice", [REQUIRED, {}], ids=["required", "auto"])
def test_calls_are_allowed_as_the_family_writes_them_and_wrong_ones_are_not(name, special, choice):
    follower, calls = Follower(name, special, **choice), WRITTEN[name]
    assert follower.allows(calls)
    assert follower.allows(thought_in(name) + calls)
    for right, wrong in (("12", "120"), ("count", "amount"), ("삼", "far too long"), ("x", "y")):
        assert not follower.allows(calls.replace(right, wrong, 1))
    text = f"{BY_NAME[name].text_header}Just text, with <b> and {{braces}}."
    assert follower.allows(text) == (not choice)
    if not choice and BY_NAME[name].opener and name != "openai":
        assert follower.allows(f"Sure.\n\n{calls}")


@every_dialect
@both_spellings
def test_whatever_the_grammar_allows_is_read_as_calls_that_fit_their_schemas(name, special):
    follower = Follower(name, special, **REQUIRED, thinking_token_budget=0)
    answers = [each for seed in range(8) if (each := follower.wander(random.Random(seed)))]
    assert len(answers) > 4
    for answer in answers:
        text, _, calls = read([answer], **vars(follower.expected))
        assert (text, bool(calls)) == ("", True), answer
        for tool, arguments in decoded(calls):
            jsonschema.validate(arguments, TOOLS[tool])


def test_under_auto_a_bare_call_is_held_to_its_schema_and_other_json_is_free():
    follower = Follower("hermes")
    assert follower.allows('{"name": "now", "arguments": {}}')
    assert not follower.allows('{"name": "now", "arguments": {"a": 1}}')
    assert follower.allows('{"name": "Bo"}')


@pytest.mark.parametrize("name", ["hermes", "gemma4", "openai"])
def test_a_schema_leaves_room_for_reasoning_unless_it_is_off(name):
    options = {"tools": {}, "output": {"json_schema": '{"const": 7}'}}
    answer, (opener, rest) = f"{BY_NAME[name].text_header}7", thought_in(name).split("Hm")
    assert Follower(name, **options).allows(thought_in(name) + answer)
    assert Follower(name, **options).allows(answer)
    assert Follower(name, prompt_end=opener, **options).allows(f"Hm{rest}{answer}")
    assert not Follower(name, prompt_end=opener, **options).allows(answer)
    assert not Follower(name, reasoning_effort="none", **options).allows(thought_in(name) + answer)


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "lfm2"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "^a\\d+$"}, "a12", "a1b"),
        ({"type": "string", "pattern": "b"}, "abc", "ac"),
        ({"type": "string", "format": "date"}, "2027-01-31", "2027-13-01"),
        ({"type": "string", "format": "duration"}, "P1DT2H30M", "P1H"),
        ({"type": "string", "format": "email"}, "a.b+c@example.org", "a@b@example.org"),
        ({"type": "string", "format": "hostname"}, "a-1.example", "a-.example"),
        ({"type": "string", "format": "ipv4"}, "192.0.2.255", "192.0.2.256"),
        ({"type": "string", "format": "ipv6"}, "2001:db8::1", "2001::db8::1"),
        (
            {"type": "object", "properties": {}, "additionalProperties": {"type": "string"}},
            {"X-Id": "a"},
            {"k": 1},
        ),
        ({"enum": ["a", "ab", 1]}, "ab", "abc"),
        ({"type": "array", "items": {"type": "integer"}, "minItems": 2}, [1, 2, 3], [1]),
        ({"type": "object", "additionalProperties": {"type": "boolean"}}, {"k": False}, {"k": 1}),
        ({"anyOf": [{"type": "null"}, {"$ref": "#"}]}, {"a": {"a": None}}, {"a": 1}),
    ],
)
def test_a_schema_holds_in_a_syntax_that_is_not_json(name, schema, good, bad):
    tools = {"f": {"type": "object", "properties": {"a": schema}, "required": ["a"]}}
    follower = Follower(name, tools=tools, **REQUIRED)
    assert [follower.allows(BY_NAME[name].written([("f", {"a": x})])) for x in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    "schema", [{"type": "string", "format": "path"}, {"type": "array", "uniqueItems": True}]
)
def test_only_a_strict_tool_is_refused_for_what_its_dialect_cannot_enforce(schema):
    tools = {"f": {"type": "object", "properties": {"a": schema}}}
    assert Follower("gemma4", tools=tools, strict=False, **REQUIRED).allows(
        "<|tool_call>call:f{}<tool_call|>"
    )
    with pytest.raises(SchemaError, match=r"path|uniqueItems"):
        Follower("gemma4", tools=tools, **REQUIRED)


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "llama3_json"])
@pytest.mark.parametrize("start", ["", "\n", "<think>Hm.</think>\n\n"])
def test_no_bare_call_escapes_a_strict_tools_schema(name, start):
    assert not Follower(name).allows(start + '{"name": "now", "arguments": {"a": 1}}')


@pytest.mark.parametrize("name", WRITTEN)
def test_a_key_with_punctuation_is_enforced_and_read_back(name):
    tools = {"f": {"type": "object", "properties": {"dc:a[b]": {"type": "integer"}}, "required": ["dc:a[b]"]}}
    follower, call = Follower(name, tools=tools, **REQUIRED), ("f", {"dc:a[b]": 1})
    assert follower.allows(written := BY_NAME[name].written([call]))
    assert decoded(read([written], **vars(follower.expected))[2]) == [call]
