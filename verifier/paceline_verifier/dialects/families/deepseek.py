"""DeepSeek: a name and JSON between special tokens in V3, R1 and V3.1, and DSML's tags from V3.2 on."""

from paceline_verifier.dialects.calls import NamedCall
from paceline_verifier.dialects.dialect import Dialect
from paceline_verifier.dialects.tagged import TaggedArguments


def _barred(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return bar + words.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}") + bar


_BEGIN, _SEPARATOR, _END = (f"<{_barred(each)}>" for each in ("tool call begin", "tool sep", "tool call end"))
_DSML = _barred("DSML")


def _with_json(name: str, call: NamedCall, separator: str) -> Dialect:
    return Dialect(
        names=(name,),
        opener=f"<{_barred('tool calls begin')}>",
        call=call,
        separator=separator,
        closer=f"<{_barred('tool calls end')}>",
        special_tokens=(_BEGIN, _SEPARATOR, _END),
    )


def _with_dsml(name: str, section: str) -> Dialect:
    arguments = TaggedArguments(
        before_key=f'<{_DSML}parameter name="',
        after_key='" string="true">',
        after_json_key='" string="false">',
        after_value=f"</{_DSML}parameter>",
        between="\n",
        end=f"</{_DSML}invoke>",
    )
    return Dialect(
        names=(name,),
        opener=f"<{_DSML}{section}>",
        before_calls="\n",
        call=NamedCall(f'<{_DSML}invoke name="', '">\n', arguments),
        separator="\n",
        after_calls="\n",
        closer=f"</{_DSML}{section}>",
        special_tokens=(_DSML,),
    )


DIALECTS = [
    _with_json("deepseek_v31", NamedCall(_BEGIN, _SEPARATOR, tail=_END), ""),
    _with_json(
        "deepseek_v3", NamedCall(f"{_BEGIN}function{_SEPARATOR}", "\n```json\n", tail=f"\n```{_END}"), "\n"
    ),
    _with_dsml("deepseek_v32", "function_calls"),
    _with_dsml("deepseek_v4", "tool_calls"),
]
