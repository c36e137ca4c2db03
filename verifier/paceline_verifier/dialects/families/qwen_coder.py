"""Qwen3-Coder, Qwen3.5 and Nemotron 3: <function=name><parameter=key>value</parameter></function>."""

from dataclasses import replace

from paceline_verifier.dialects.calls import NamedCall
from paceline_verifier.dialects.families.hermes import HERMES
from paceline_verifier.dialects.tagged import TaggedArguments

_ARGUMENTS = TaggedArguments(
    before_key="<parameter=", after_key=">\n", after_value="\n</parameter>", between="\n", end="</function>"
)
DIALECTS = [
    replace(
        HERMES,
        names=("qwen3_coder", "qwen3_xml"),
        call=NamedCall("<function=", ">\n", _ARGUMENTS),
        opener_is_optional=True,
    )
]
