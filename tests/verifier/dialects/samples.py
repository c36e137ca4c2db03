"""One answer in every dialect, spelled as the families' published templates spell it."""

import json

from paceline_verifier.dialects.answer import Call, PartialCall, Text, Thought
from paceline_verifier.dialects.dialect import AnswerFormat
from paceline_verifier.dialects.registry import BY_NAME, MARKERS
from paceline_verifier.outputs.markup import reader_for
from tests.tiny import byte_tokenizer

PLAN = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "loud": {"type": "boolean"},
        "place": {"$ref": "#/$defs/place"},
        "zip": {"anyOf": [{"type": "string", "maxLength": 8}, {"type": "null"}]},
    },
    "required": ["count", "zip"],
    "additionalProperties": False,
    "$defs": {
        "place": {
            "type": "object",
            "properties": {"tags": {"type": "array", "items": {"enum": ["x", 2]}, "maxItems": 2}},
            "required": ["tags"],
            "additionalProperties": False,
        }
    },
}
TOOLS = {"plan": PLAN, "now": {"type": "object", "properties": {}, "additionalProperties": False}}
ARGUMENTS = {"count": 12, "loud": True, "place": {"tags": ["x", 2]}, "zip": '12"\n삼'}
CALLS = [("plan", ARGUMENTS), ("now", {})]

_JSON, _PLACE, _ZIP = json.dumps(ARGUMENTS, ensure_ascii=False), '{"tags": ["x", 2]}', ARGUMENTS["zip"]
_PLAN, _NOW = f'{{"name": "plan", "arguments": {_JSON}}}', '{"name": "now", "arguments": {}}'
_VALUES = {"count": "12", "loud": "true", "place": _PLACE, "zip": _ZIP}


def _each(pattern, **changes):
    return "".join(pattern.format(key, value) for key, value in (_VALUES | changes).items())


def _deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


def _dsml(section):
    values = "".join(
        f'<|DSML|parameter name="{key}" string="{str(key == "zip").lower()}">{value}</|DSML|parameter>\n'
        for key, value in _VALUES.items()
    )
    calls = f'<|DSML|invoke name="plan">\n{values}</|DSML|invoke>\n<|DSML|invoke name="now">\n</|DSML|invoke>'
    return _deepseek(f"<|DSML|{section}>\n{calls}\n</|DSML|{section}>")


# By --tool-call-parser's names. Llama and gpt-oss make one call at a time.
WRITTEN = {
    "hermes": f"<tool_call>\n{_PLAN}\n</tool_call>\n<tool_call>\n{_NOW}\n</tool_call>",
    "granite": f"<|tool_call|>[{_PLAN}, {_NOW}]",
    "nemotron_json": f"<TOOLCALL>[{_PLAN}, {_NOW}]</TOOLCALL>",
    "llama3_json": f'{{"name": "plan", "parameters": {_JSON}}}',
    "mistral": f"[TOOL_CALLS]plan[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    "qwen3_coder": "<tool_call>\n<function=plan>\n"
    + _each("<parameter={}>\n{}\n</parameter>\n", loud="True")
    + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm45": "<tool_call>plan\n"
    + _each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
    + "</tool_call>\n<tool_call>now\n</tool_call>",
    "glm47": "<tool_call>plan"
    + _each("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
    + "</tool_call><tool_call>now</tool_call>",
    "gemma4": f"<|tool_call>call:plan{{count:12,loud:true,"
    f'place:{{tags:[<|"|>x<|"|>,2]}},zip:<|"|>{_ZIP}<|"|>}}'
    "<tool_call|><|tool_call>call:now{}<tool_call|>",
    "lfm2": f'<|tool_call_start|>[plan(count=12, loud=True, place={_PLACE}, zip="12\\"\\n삼"), now()]'
    "<|tool_call_end|>",
    "deepseek_v31": _deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>plan<|tool~sep|>{_JSON}<|tool~call~end|>"
        "<|tool~call~begin|>now<|tool~sep|>{}<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek_v3": _deepseek(
        f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>plan\n```json\n{_JSON}\n```"
        "<|tool~call~end|>\n"
        "<|tool~call~begin|>function<|tool~sep|>now\n```json\n{}\n```<|tool~call~end|><|tool~calls~end|>"
    ),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "openai": f"<|channel|>commentary to=functions.plan <|constrain|>json<|message|>{_JSON}",
}
_THOUGHTS = {
    "mistral": "[THINK]Hm.[/THINK]",
    "gemma4": "<|channel>thought\nHm.<channel|>",
    "openai": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
}


def thought_in(name):
    return _THOUGHTS.get(name, "<think>Hm.</think>\n\n")


def calls_in(name):
    return CALLS[:1] if BY_NAME[name].separator is None else CALLS


def tokenizer_for(name, *, special=True):
    """With `special`, the markers of this dialect's sample are special tokens."""
    tokenizer, text = byte_tokenizer(), thought_in(name) + WRITTEN[name]
    markers = [each for each in (*MARKERS, *BY_NAME[name].special_tokens) if each in text and "`" not in each]
    if special:
        whole = [each for each in markers if not any(other != each and other in each for other in markers)]
        tokenizer.add_tokens(sorted(set(whole)), special_tokens=True)
    return tokenizer


def pieces_of(texts, name=None, **options):
    defaults = {"dialect": BY_NAME.get(name), "tools": TOOLS, "may_reason": True}
    reader = reader_for(AnswerFormat(**defaults | options))
    return [piece for text in texts for piece in reader.push(text)] + reader.push("", last=True)


def read(texts, name=None, **options):
    """The text, the reasoning and the calls. Streamed arguments must add up to their call's."""
    pieces, streamed = pieces_of(texts, name, **options), ""
    for piece in pieces:
        if isinstance(piece, PartialCall):
            streamed += piece.arguments
        elif isinstance(piece, Call):
            assert streamed == (piece.arguments if options.get("streams_calls") else "")
            streamed = ""
    assert not streamed
    text, reasoning = ("".join(x.text for x in pieces if isinstance(x, kind)) for kind in (Text, Thought))
    return text, reasoning, [piece for piece in pieces if isinstance(piece, Call)]


def decoded(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]
